"""Where each member lies in a shard, in the form of DALI's index files."""

import tarfile
from typing import IO

VERSION = "v1.2"
_NAME, _SIZE = slice(0, 100), slice(124, 135)  # in a tar header


def index_lines(tar: IO[bytes]) -> list[str]:
    """A line for each sample: `extension offset size filename` of its image, and then of its labels."""
    entries, offset = [], 0
    while any(header := _block(tar, offset)):
        name, size = header[_NAME].rstrip(b"\0").decode(), int(header[_SIZE], 8)
        entries.append(f"{name.rpartition('.')[2]} {offset + tarfile.BLOCKSIZE} {size} {name}")
        offset += tarfile.BLOCKSIZE + size + -size % tarfile.BLOCKSIZE
    return [f"{image} {labels}" for image, labels in zip(entries[::2], entries[1::2], strict=True)]


def _block(tar: IO[bytes], offset: int) -> bytes:
    tar.seek(offset)
    return tar.read(tarfile.BLOCKSIZE)


def index_file(lines: list[str]) -> str:
    return "\n".join([f"{VERSION} {len(lines)}", *lines, ""])
