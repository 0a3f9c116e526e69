"""Finding the files that a table's paths mean."""

import os
import posixpath
import unicodedata
import zlib
from collections.abc import Callable

import pandas as pd

from cfx_dist.data.catalog import MISSING
from cfx_dist.data.images import is_image
from cfx_dist.errors import UserError
from cfx_dist.storage import Location


def image_stamps(folder: Location) -> dict[str, int]:
    """For each image below a folder, a number that changes when the file does."""
    return {name: stamp(stats) for name, stats in folder.stats().items() if is_image(folder, name)}


def stamp(stats: tuple[int, int]) -> int:
    return zlib.crc32(repr(stats).encode())


def locate(paths: pd.Series, base: Location) -> tuple[Location, list[str], list[int], int]:
    """The images' folder; each path's name in it and its stamp; and how many images there no path names.

    Only folders that every path starts with may be absent or elsewhere. Below them a path must match in full, so
    `a/1.png` is never taken for `b/1.png`.
    """
    paths = paths.str.replace("\\", "/", regex=False).str.replace(r"/(\.?/)+", "/", regex=True).str.removeprefix("./")
    shared = os.path.commonprefix([paths.min(), paths.max()]).rpartition("/")
    folder = _shared_folder(base, shared[0] + shared[1])
    stamps = image_stamps(folder)
    wanted = paths.str.slice(len(shared[0] + shared[1])).tolist()
    names = _match(wanted, stamps, folder) if stamps else wanted
    found = [stamps.get(name, MISSING) for name in names]
    unnamed = len(stamps.keys() - set(names))
    if folder.path.startswith(base.path.rstrip("/") + "/"):
        below = posixpath.relpath(folder.path, base.path)
        folder, names = base, [f"{below}/{name}" for name in names]
    return folder, names, found, unnamed


def _shared_folder(base: Location, prefix: str) -> Location:
    """The folder that `prefix` means: as it is written, or less some of its first parts."""
    parts = prefix.split("/")
    endings = ("/".join(parts[first:]) for first in range(len(parts)))
    return next((base / ending for ending in endings if ending and (base / ending).is_dir()), base)


def _match(wanted: list[str], stamps: dict[str, int], folder: Location) -> list[str]:
    """Each path's file: the exact name, else the one that differs only in case, accents' coding or extension."""

    def spelled(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    def stem(name: str) -> str:
        return posixpath.splitext(spelled(name))[0]

    keys: list[Callable[[str], str]] = [spelled, stem]
    if not any("/" in name for name in wanted):  # Bare names may be spread over sub-folders.
        keys += [lambda name: posixpath.basename(spelled(name)), lambda name: posixpath.basename(stem(name))]
    names = list(wanted)
    lost = [row for row, name in enumerate(wanted) if name not in stamps]
    for key in keys:
        if not lost:
            break
        files: dict[str, list[str]] = {}
        for name in stamps:
            files.setdefault(key(name), []).append(name)
        for row in lost:
            matches = files.get(spelled(wanted[row]), [wanted[row]])
            if len(matches) > 1:
                raise UserError(
                    f"The table's '{wanted[row]}' could be {matches[0]} or {matches[1]} in {folder}. "
                    "Write the whole path in the table, or name the right folder with --images."
                )
            names[row] = matches[0]
        lost = [row for row in lost if names[row] not in stamps]
    return names
