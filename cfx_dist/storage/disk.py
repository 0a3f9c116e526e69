"""This machine's own disk: listing it, replacing a file whole, and hashing one."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

PARTIAL_SUFFIX = ".partial"
BROKEN_LINK = (0, 0)
_ESCAPE = re.compile(rb"\\x([89a-f][0-9a-f])")


def printable(name: str) -> str:
    """A file's name as valid text, which tables and messages need. A byte that is not UTF-8 becomes `\\xe9`."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def native(name: str) -> Path:
    """The path that `printable` made `name` from."""
    if "\\x" not in name or os.path.lexists(name):
        return Path(name if name.isascii() else os.fsdecode(name.encode()))
    return Path(os.fsdecode(_ESCAPE.sub(lambda escape: bytes.fromhex(escape[1].decode()), name.encode())))


def walk(folder: Path, recursive: bool, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each file's relative name, size and time. Links are followed, except those that lead back up.

    `above` holds the real paths of the folders on the way here, this one last.
    """
    above = above or (folder.resolve(),)
    with os.scandir(folder) as entries:
        for entry in list(entries):
            name = printable(entry.name)
            if entry.is_symlink() and not Path(entry).exists():
                yield name, BROKEN_LINK
            elif entry.is_file():
                try:
                    status = entry.stat()
                except FileNotFoundError:  # It was being written, and has its final name by now.
                    continue
                yield name, (status.st_size, status.st_mtime_ns)
            elif recursive and entry.is_dir():
                target = Path(entry).resolve() if entry.is_symlink() else above[-1] / entry.name
                if not entry.is_symlink() or not any(visited.is_relative_to(target) for visited in above):
                    below = walk(Path(entry), True, (*above, target))
                    yield from ((f"{name}/{inner}", stats) for inner, stats in below)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    folder = path.parent
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}"
    try:
        with partial.open("wb") as stream:
            yield stream
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def version(path: Path) -> tuple[Path, int, int, int]:
    """Something that changes whenever the file is written, for remembering what this process learned of it."""
    status = path.stat()
    return path, status.st_ino, status.st_size, status.st_ctime_ns


def sha256_of(path: Path) -> str:
    """The file is read once in each process, unless it changes."""
    return _sha256(*version(path))


@lru_cache(1 << 16)
def _sha256(path: Path, *_: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
