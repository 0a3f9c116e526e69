"""Telling what kind of source the user gave."""

import os

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.discovery import image_files, without_outputs
from cfx_dist.data.manifest import MANIFEST
from cfx_dist.errors import UserError, suggest
from cfx_dist.packing.catalog import Catalog
from cfx_dist.packing.sources import builtin
from cfx_dist.packing.sources.csv_reader import TABLE_SUFFIXES
from cfx_dist.packing.sources.image_folder import read_images
from cfx_dist.packing.sources.label_table import read_tables, tables_in
from cfx_dist.packing.sources.npz import read_arrays
from cfx_dist.packing.sources.tars import TAR_SUFFIXES, read_tars
from cfx_dist.storage.location import Location, is_stray
from cfx_dist.storage.output_folders import EXPLAIN_RECORD, PACK_RECORD, is_folder_record


def read_source(source: str | os.PathLike[str] | Location, settings: PackSettings) -> Catalog:
    place = Location.of(source)
    # `cfx pack phantom phantom` must mean the same the second time, when a folder of that name holds its output.
    if (
        isinstance(source, str)
        and source in builtin.NAMES
        and (not place.exists() or (place / PACK_RECORD.file).exists())
    ):
        return builtin.read_builtin(source, settings)
    if settings.count is not None:
        raise UserError(f"--count is for built-in data ({', '.join(builtin.NAMES)}). Use --where to pack a part.")
    if not place.exists():
        raise UserError(f"{place} does not exist, and is not built-in data. {suggest(place.name, builtin.NAMES)}")
    if place.is_dir():
        return _read_folder(place, settings)
    if place.name.lower().endswith((*TABLE_SUFFIXES, ".txt")):
        return read_tables([place], settings)
    if place.suffix == ".npz":
        return read_arrays(place, settings)
    if place.name.lower().endswith(TAR_SUFFIXES):
        return read_tars(place.parent, {place.name: place.parent.stats(recursive=False)[place.name]}, settings)
    fix = {".xlsx": "Save the sheet as CSV UTF-8", ".xls": "Save the sheet as CSV UTF-8", ".zip": "Unpack it first"}
    raise UserError(
        f"Cannot pack {place}. {fix.get(place.suffix, 'Give a folder, a .csv or .tsv table, an .npz or a .tar file')}."
    )


def _read_folder(folder: Location, settings: PackSettings) -> Catalog:
    top = [name for name in folder.files(recursive=False) if not is_stray(name)]
    if PACK_RECORD.file in top and MANIFEST in top:
        raise UserError(f"{folder} is already packed. Give it to `cfx train` as data=…")
    if EXPLAIN_RECORD.file in top and is_folder_record(folder / EXPLAIN_RECORD.file):
        raise UserError(f"{folder} is an output of `cfx explain`. Give the images' folder, or its counterfactuals/.")
    tables, notes = tables_in(folder, top, settings)
    if tables:
        catalog = read_tables(tables, settings)
    else:
        stats, left_out = without_outputs(folder, folder.stats())
        notes += left_out
        tars = {name: stats[name] for name in stats if name.lower().endswith(TAR_SUFFIXES) and not is_stray(name)}
        loose = len(image_files(folder, stats)) if tars else 0
        catalog = read_tars(folder, tars, settings) if len(tars) > loose else read_images(folder, stats, settings)
    catalog.notes[:0] = notes
    return catalog
