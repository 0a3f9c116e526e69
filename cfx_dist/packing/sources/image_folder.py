"""Folders of images, whose paths give the splits and the classes."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile

import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.discovery import find_images
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import Catalog, make_rows, stamp
from cfx_dist.packing.samples import Files
from cfx_dist.packing.splitting import SPLIT_NAMES
from cfx_dist.storage.location import Location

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
    named = [[depth for depth, part in enumerate(parts) if part.casefold() in SPLIT_NAMES] for parts in folders]
    # What lies beside and below each folder with a split's name, and how many of those have one too.
    near = {parts[: depth + 1] for parts, depths in zip(folders, named, strict=True) for depth in depths}
    children: dict[tuple[str, ...], set[str]] = {folder: set() for parts in near for folder in (parts, parts[:-1])}
    for depth in set(map(len, children)):
        for parts in folders:
            if len(parts) > depth and parts[:depth] in children:
                children[parts[:depth]].add(parts[depth])
    splits = {folder: sum(name.casefold() in SPLIT_NAMES for name in names) for folder, names in children.items()}

    for parts, depths in zip(folders, named, strict=True):
        split, others = "", list(parts)
        for depth in depths:
            parent, folder = parts[:depth], parts[: depth + 1]
            alone = len(children[parent]) == 1
            if split:
                is_split = alone and parts[depth] == split
            else:  # Beside names that are no splits, it is one only if it holds classes.
                is_split = alone or splits[parent] > 1 or splits[folder] < len(children[folder])
            if is_split:
                split = others.pop(depth - len(parts))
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


def shared_folders(paths: list[list[str]]) -> list[str]:
    """The parts that all these paths start with."""
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return [parts[0] for parts in levels]
