"""Finding the files that a table's paths mean."""

import posixpath
import unicodedata
import zlib
from collections.abc import Callable
from itertools import takewhile

import pandas as pd

from cfx_dist.data.catalog import MISSING
from cfx_dist.data.discovery import find_images, image_files
from cfx_dist.errors import UserError
from cfx_dist.storage import Location


def stamp(stats: tuple[int, ...]) -> int:
    return zlib.crc32(repr(stats).encode())


def shared_folders(paths: list[list[str]]) -> list[str]:
    """The parts that all these paths start with."""
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return [parts[0] for parts in levels]


def locate(paths: pd.Series, base: Location) -> tuple[Location, list[str], list[int], int]:
    """The images' folder; each path's name in it and its stamp; and how many images there no path names.

    Only folders that every path starts with may be absent or elsewhere. Below them a path must match in full, so
    `a/1.png` is never taken for `b/1.png`.
    """
    paths = paths.str.replace("\\", "/", regex=False).str.replace(r"/(\.?/)+", "/", regex=True).str.removeprefix("./")
    shared = shared_folders([path.split("/")[:-1] for path in (paths.min(), paths.max())])
    endings = ("/".join(shared[first:]) for first in range(len(shared)))
    folder = next((base / ending for ending in endings if ending and (base / ending).is_dir()), base)
    wanted = paths.str.slice(sum(len(part) + 1 for part in shared)).tolist()
    bare = not paths.str.contains("/", regex=False).any()
    # A whole path means that file, and a bare name must not find a mask or an earlier output.
    images = find_images(folder, folder.stats())[0] if bare else image_files(folder, folder.stats())
    stamps = {name: stamp(stats) for name, stats in images.items()}
    names = _match(wanted, stamps, folder, bare) if stamps else wanted
    found = [stamps.get(name, MISSING) for name in names]
    unnamed = len(stamps.keys() - set(names))
    if folder.path.startswith(base.path.rstrip("/") + "/"):
        below = posixpath.relpath(folder.path, base.path)
        folder, names = base, [f"{below}/{name}" for name in names]
    return folder, names, found, unnamed


def _match(wanted: list[str], stamps: dict[str, int], folder: Location, bare: bool) -> list[str]:
    """Each path's file: the exact name, else the one that differs only in case, accents' coding or extension."""

    def spelled(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    def stem(name: str) -> str:
        return posixpath.splitext(spelled(name))[0]

    keys: list[Callable[[str], str]] = [spelled, stem]
    if bare:  # Bare names may be spread over sub-folders.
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
