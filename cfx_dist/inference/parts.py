"""The record of each explained image: its content's hash, its rows of results, and its pictures' hashes."""

from collections.abc import Iterator
from typing import TypedDict

from cfx_dist.checksums import read_record, sha256, write_record
from cfx_dist.errors import DamagedFileError
from cfx_dist.storage import Location

PARTS = ".parts"
LONGEST_NAME = 200  # bytes, which leaves a file system's 255 room for extensions

Row = dict[str, str]


class Entry(TypedDict):
    content: str  # empty for an image that could not be read
    rows: list[Row]
    pictures: dict[str, str]


Part = dict[str, Entry]
"""By each image's key."""


def write_part(out: Location, part: Part, name: str | None = None) -> None:
    """It comes after the pictures, so it vouches for them. The same images give the same file."""
    write_record(
        out / PARTS / (name or f"{sha256(repr(list(part)).encode())[:16]}.json"), {"images": part}, indent=None
    )


def read_part(out: Location, name: str) -> Part:
    return read_record(out / PARTS / name, "Run the same command again, which restores it.", ["images"])["images"]


def whole_parts(out: Location) -> Iterator[tuple[str, Part]]:
    """A damaged part is deleted, so its images are explained again."""
    for name in (out / PARTS).files():
        try:
            yield name, read_part(out, name)
        except DamagedFileError:
            (out / PARTS / name).delete()


def picture_name(key: str) -> str:
    """`key` with each of its parts short and plain enough to name a file."""

    def usable(part: str) -> str:
        if len(part.encode()) <= LONGEST_NAME and "\\x" not in part:
            return part
        start = part.replace("\\", "").encode()[: LONGEST_NAME // 2].decode(errors="ignore")
        return f"{start}~{sha256(part.encode())[:12]}"

    return "/".join(map(usable, key.split("/")))
