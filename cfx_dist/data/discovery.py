"""Which of a folder's files are the user's images, for `cfx pack` and `cfx explain` alike."""

import posixpath
import re
from contextlib import suppress
from functools import partial
from itertools import compress

import numpy as np

from cfx_dist.data.images import HEAD_BYTES, SUFFIXES, has_picture_mark, is_dicom, read_image
from cfx_dist.errors import UserError
from cfx_dist.parallel import prefetch_map
from cfx_dist.storage.location import Location, is_stray
from cfx_dist.storage.output_folders import is_folder_record

Stats = dict[str, tuple[int, int]]

NEVER_IMAGES = (".txt", ".csv", ".tsv", ".json", ".xml", ".yaml", ".html", ".md", ".gz", ".tar", ".npy", "dicomdir")
MASK_WORDS = re.compile(
    r"(?<![a-z])(\w*masks?|segs?|segmentations?|gt|ground.?truths?|annotations?|labels?|trimaps?|rois?|superpixels)(?![a-z])"
)
MASKS_OPENED = 3
READERS = 16


def without_outputs(folder: Location, stats: Stats) -> tuple[Stats, list[str]]:
    """A folder's files, less those in sub-folders that cfx-dist wrote, and a note of each of those."""
    claimed = {name.rpartition("/")[0] for name in stats if name.endswith(".json") and is_folder_record(folder / name)}
    outputs = tuple(f"{name}/" for name in sorted(claimed) if name)
    notes = [f"Left out {name}, which cfx-dist wrote." for name in outputs]
    return {name: value for name, value in stats.items() if not name.startswith(outputs)}, notes


def image_files(folder: Location, stats: Stats) -> Stats:
    """By their extensions or, since scanners write any extension or none, by their first bytes."""
    visible = [name for name in stats if not is_stray(name)]
    unsure = [name for name in visible if not name.lower().endswith(SUFFIXES + NEVER_IMAGES)]
    others = set(compress(unsure, prefetch_map(partial(_is_image, folder), unsure, READERS)))
    return {name: stats[name] for name in visible if name.lower().endswith(SUFFIXES) or name in others}


def _is_image(folder: Location, name: str) -> bool:
    if not (folder / name).exists():
        return False
    with (folder / name).open() as stream:
        head = stream.read(HEAD_BYTES)
    return is_dicom(head) or (not posixpath.splitext(name)[1].strip(".0123456789") and has_picture_mark(head))


def find_images(folder: Location, stats: Stats) -> tuple[Stats, list[str]]:
    """The images among a folder's files, and notes of all that was left out."""
    stats, notes = without_outputs(folder, stats)
    images = image_files(folder, stats)
    if others := [name for name in stats if name not in images and not is_stray(name)]:
        notes.append(f"Left out {len(others):,} files that are not images of a known format, such as {others[0]}.")
    if masks := _masks(folder, list(images)):
        notes.append(f"Left out {len(masks):,} segmentation masks, such as {min(masks)}.")
    return {name: value for name, value in images.items() if name not in masks}, notes


def _masks(folder: Location, names: list[str]) -> set[str]:
    """Images that are called masks and look like them, among others that do not. A class may be called `mask`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(" ".join(MASK_WORDS.findall(name.lower().replace("_", " "))), []).append(name)
    if len(groups) < 2:
        return set()
    flat = [word for word, members in groups.items() if _look_like_masks(folder, members)]
    return set() if len(flat) == len(groups) else {name for word in flat if word for name in groups[word]}


def _look_like_masks(folder: Location, names: list[str]) -> bool:
    """Whether nearly every pixel equals its neighbour, or for a JPEG file, nearly all are black or white."""
    flat = []
    for name in names[:: -(-len(names) // MASKS_OPENED)]:
        with suppress(UserError):
            pixels = read_image((folder / name).read(), name, None).astype(np.int16)
            flat.append((np.diff(pixels, axis=1) == 0).mean() > 0.8 or (np.abs(pixels - 128) > 112).mean() > 0.95)
    return bool(flat) and all(flat)
