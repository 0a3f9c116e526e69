"""Folders of images, whose paths give the splits and the classes."""

import re
from collections.abc import Iterable
from itertools import takewhile

import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.catalog import Catalog, make_rows
from cfx_dist.data.images import is_stray
from cfx_dist.data.locate import image_stamps, shared_folders
from cfx_dist.data.samples import Files
from cfx_dist.data.splits import SPLIT_NAMES
from cfx_dist.errors import UserError
from cfx_dist.storage import Location

MANY_FOLDERS = 20  # from which folders inside the classes are taken to be patients
SMALLEST_CLASS = 5  # many folders that average fewer images are patients, not classes


def read_images(folder: Location, stats: dict[str, tuple[int, int]], settings: PackSettings) -> Catalog:
    stamps = image_stamps(folder, stats)
    if not stamps:
        raise UserError(f"{folder} holds no images, label table or tars. Check the path.")
    paths = read_paths(stamps, settings)
    rows = make_rows(stamps, list(stamps.values()), split=paths["split"])
    labels = ["label"] if "label" in paths else []
    catalog = Catalog(Files(folder), rows, paths[labels], labels, groups=paths["group"])
    if others := [name for name in stats if name not in stamps and not is_stray(name)]:
        catalog.notes.append(f"Ignored {len(others):,} files that are not images, such as {others[0]}.")
    return catalog


def read_paths(names: Iterable[str], settings: PackSettings) -> pd.DataFrame:
    """What [SPLIT/][CLASS/][GROUP/]…, or CLASS/SPLIT/…, says of each image, below any folders that all share.

    The columns are `split`, `group` and, if there are two classes or more, `label`.
    """
    codes, folders = pd.factorize(pd.Series([name.rpartition("/")[0] for name in names]))
    patient = re.compile(settings.patient_pattern)
    splits, paths = [], []
    for folder in folders:
        parts = folder.split("/") if folder else []
        splits.append(next((part for part in parts if part.casefold() in SPLIT_NAMES), ""))
        paths.append([part for part in takewhile(lambda part: not patient.match(part), parts) if part != splits[-1]])
    depth = len(shared_folders([path for path in paths if path]))
    classes, groups = ([path[level] if path[level:] else "" for path in paths] for level in (depth, depth + 1))
    different = len(set(classes) - {""})
    if different >= MANY_FOLDERS and len(codes) < SMALLEST_CLASS * different:
        groups, different = classes, 0
    table = pd.DataFrame({"split": splits, "group": groups if len(set(groups)) >= MANY_FOLDERS else ""})
    if different > 1:
        table["label"] = pd.Categorical([name or None for name in classes])
    return table.iloc[codes].reset_index(drop=True)
