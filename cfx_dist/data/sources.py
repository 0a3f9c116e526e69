"""Telling what kind of source the user gave, and reading folders of images."""

import os
import re

import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data import builtin
from cfx_dist.data.arrays import read_arrays
from cfx_dist.data.catalog import Catalog, make_rows
from cfx_dist.data.images import is_stray
from cfx_dist.data.locate import image_stamps
from cfx_dist.data.manifest import MANIFEST
from cfx_dist.data.output import RECORD
from cfx_dist.data.samples import Files
from cfx_dist.data.sheets import TABLE_SUFFIXES
from cfx_dist.data.splits import SPLIT_NAMES
from cfx_dist.data.tables import read_tables, tables_in
from cfx_dist.errors import UserError, suggest
from cfx_dist.storage import Location


def read_source(source: str | os.PathLike[str] | Location, settings: PackSettings) -> Catalog:
    place = Location.of(source)
    # `cfx pack phantom phantom` must mean the same the second time, when a folder of that name holds its output.
    if isinstance(source, str) and source in builtin.NAMES and (not place.exists() or (place / RECORD).exists()):
        return builtin.read_builtin(source, settings)
    if settings.count is not None:
        raise UserError(f"--count is for built-in data ({', '.join(builtin.NAMES)}). Use --where to pack a part.")
    if not place.exists():
        raise UserError(f"{place} does not exist, and is not built-in data. {suggest(place.name, builtin.NAMES)}")
    if place.is_dir():
        return _read_folder(place, settings)
    if place.name.lower().endswith(TABLE_SUFFIXES):
        return read_tables([place], settings)
    if place.suffix == ".npz":
        return read_arrays(place)
    fix = {".xlsx": "Save the sheet as CSV UTF-8", ".xls": "Save the sheet as CSV UTF-8", ".zip": "Unpack it first"}
    raise UserError(
        f"Cannot pack {place}. {fix.get(place.suffix, 'Give a folder, a .csv or .tsv table, an .npz or a .tar file')}."
    )


def _read_folder(folder: Location, settings: PackSettings) -> Catalog:
    top = [name for name in folder.files(recursive=False) if not is_stray(name)]
    if RECORD in top and MANIFEST in top:
        raise UserError(f"{folder} is already packed. Give it to `cfx train` as data=…")
    tables, notes = tables_in(folder, top, settings)
    catalog = read_tables(tables, settings) if tables else _read_images(folder, settings)
    catalog.notes[:0] = notes
    return catalog


def _read_images(folder: Location, settings: PackSettings) -> Catalog:
    """Images laid out as [SPLIT/][CLASS/]…, or as CLASS/SPLIT/…, below any folders that they all share."""
    stamps = image_stamps(folder)
    if not stamps:
        raise UserError(f"{folder} holds no images, label table or tars. Check the path.")
    paths = [name.split("/")[:-1] for name in stamps]
    patient = re.compile(settings.patient_pattern)
    splits, folders = [], []
    for path in paths:
        split = next((part for part in path if part.casefold() in SPLIT_NAMES), "")
        splits.append(split)
        above_patient = next((depth for depth, part in enumerate(path) if patient.fullmatch(part)), len(path))
        folders.append([part for part in path[:above_patient] if part != split])
    shared = len(os.path.commonprefix([path for path in folders if path]))
    classes = pd.Categorical([path[shared] if path[shared:] else None for path in folders])
    columns = pd.DataFrame({"label": classes} if len(classes.categories) > 1 else {}, index=range(len(paths)))
    return Catalog(Files(folder), make_rows(stamps, list(stamps.values()), split=splits), columns, list(columns))
