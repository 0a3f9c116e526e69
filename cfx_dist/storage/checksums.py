"""SHA-256 checksums, by which damage to a stored file is seen. Files of 0.1.0 and 0.2.0 have none.

A model or a JSON record holds its own checksum, so it is checked wherever it is copied. A finished folder lists those
of its results in `SHA256SUMS`, which `sha256sum -c` reads too.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from cfx_dist.errors import DamagedFileError
from cfx_dist.storage.location import Location

CHECKSUMS = "SHA256SUMS"
KEY = "checksum"
_MARK = b"cfx-sha256:"
_BLANK = b"0" * 64
PLACEHOLDER = (_MARK + _BLANK).decode()
"""Goes into a binary file's metadata, for `with_checksum` to fill in."""


def sha256(content: bytes | bytearray) -> str:
    return hashlib.sha256(content).hexdigest()


def with_checksum(content: bytes) -> bytes:
    """`content` with its own SHA-256 in the place of the zeros of its PLACEHOLDER."""
    return content.replace(_MARK + _BLANK, _MARK + sha256(content).encode(), 1)


def is_intact(content: bytes) -> bool:
    if (found := content.find(_MARK)) < 0:
        return True
    start, view = found + len(_MARK), memoryview(content)
    digest = hashlib.sha256(view[:start])
    digest.update(_BLANK)
    digest.update(view[start + len(_BLANK) :])
    return digest.hexdigest().encode() == content[start : start + len(_BLANK)]


def _of_values(record: Mapping[str, Any]) -> str:
    """It does not depend on the file's spaces or line ends."""
    return sha256(json.dumps(record, sort_keys=True).encode())


def write_record(file: Location, record: Mapping[str, Any], indent: int | None = 1) -> None:
    plain = json.loads(json.dumps(record))
    file.write(json.dumps(plain | {KEY: _of_values(plain)}, indent=indent))


def read_record(file: Location, fix: str, needs: Iterable[str] = ()) -> dict[str, Any]:
    """A JSON object with the keys `needs`. `fix` is the advice if it is damaged."""
    try:
        record = json.loads(file.read())
    except ValueError:
        record = None
    if not isinstance(record, dict) or record.pop(KEY, None) not in (None, _of_values(record)):
        raise DamagedFileError(file, fix)
    if not record.keys() >= set(needs):
        raise DamagedFileError(file, fix)
    return record


def write_checksums(folder: Location, names: Iterable[str]) -> None:
    (folder / CHECKSUMS).write("".join(f"{(folder / name).sha256()}  {name}\n" for name in names))


def read_checksums(folder: Location) -> dict[str, str] | None:
    """Each listed file's SHA-256. Damage to the list leaves a file unlisted, or with a wrong one."""
    if not (folder / CHECKSUMS).exists():
        return None
    lines = (folder / CHECKSUMS).read().decode(errors="replace").splitlines()
    return {line[66:]: line[:64] for line in lines}


def differing(folder: Location, expected: Mapping[str, str | None]) -> list[str]:
    """The files that are missing, or whose SHA-256 is another."""
    return [name for name, digest in expected.items() if not (folder / name).has_sha256(digest)]
