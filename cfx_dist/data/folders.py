"""Folders of images, whose paths give the splits and the classes."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile

import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.catalog import Catalog, make_rows
from cfx_dist.data.discovery import find_images
from cfx_dist.data.locate import shared_folders, stamp
from cfx_dist.data.samples import Files
from cfx_dist.data.splits import SPLIT_NAMES
from cfx_dist.errors import UserError
from cfx_dist.storage import Location

MANY_FOLDERS = 20  # from which folders inside the classes are taken to be patients
SMALLEST_CLASS = 5  # many folders that average fewer images are patients, not classes


def read_images(folder: Location, stats: dict[str, tuple[int, int]], settings: PackSettings) -> Catalog:
    images, notes = find_images(folder, stats)
    if not images:
        raise UserError(f"{folder} holds no images, label table or tars. Check the path.")
    paths = read_paths(images, settings)
    rows = make_rows(images, list(map(stamp, images.values())), split=paths["split"])
    labels = ["label"] if "label" in paths else []
    return Catalog(Files(folder), rows, paths[labels], labels, groups=paths["group"], notes=notes)


def _without_splits(folders: list[tuple[str, ...]]) -> Iterator[tuple[str, list[str]]]:
    """Each folder's split and its other parts. A class may be called `train`, and an archive may nest `train/train`."""
    children: dict[tuple[str, ...], set[str]] = {}
    for parts in folders:
        for depth, part in enumerate(parts):
            children.setdefault(parts[:depth], set()).add(part)

    def splits_among(names: Iterable[str]) -> int:
        return sum(name.casefold() in SPLIT_NAMES for name in names)

    for parts in folders:
        split, others = "", []
        for depth, part in enumerate(parts):
            siblings, below = children[parts[:depth]], children.get(parts[: depth + 1], set())
            if split:
                is_split = part == split and len(siblings) == 1
            else:  # Alone beside other names, it is a split only if it holds classes.
                is_split = splits_among([part]) > 0 and (
                    len(siblings) == 1 or splits_among(siblings) > 1 or splits_among(below) < len(below)
                )
            split = part if is_split else split
            others += [] if is_split else [part]
        yield split, others


def read_paths(names: Iterable[str], settings: PackSettings) -> pd.DataFrame:
    """What [SPLIT/][CLASS/][GROUP/]…, or CLASS/SPLIT/…, says of each image, below any folders that all share.

    The columns are `split`, `group` and, if there are two classes or more, `label`.
    """
    codes, folders = pd.factorize(pd.Series([name.rpartition("/")[0] for name in names]))
    patient = re.compile(settings.patient_pattern)
    splits, paths = [], []
    for split, parts in _without_splits([tuple(folder.split("/")) if folder else () for folder in folders]):
        splits.append(split)
        paths.append(list(takewhile(lambda part: not patient.match(part), parts)))
    depth = len(shared_folders([path for path in paths if path]))
    classes, groups = ([path[level] if path[level:] else "" for path in paths] for level in (depth, depth + 1))
    different = len(set(classes) - {""})
    if different >= MANY_FOLDERS and len(codes) < SMALLEST_CLASS * different:
        groups, different = classes, 0
    table = pd.DataFrame({"split": splits, "group": groups if len(set(groups)) >= MANY_FOLDERS else ""})
    if different > 1:
        table["label"] = pd.Categorical([name or None for name in classes])
    return table.iloc[codes].reset_index(drop=True)
