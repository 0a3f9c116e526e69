"""Label tables, with a row for each image, and the files that their paths mean."""

import posixpath
import unicodedata
from collections.abc import Callable

import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.discovery import find_images, image_files
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import MISSING, Catalog, make_rows, stamp
from cfx_dist.packing.columns import find_column, is_identifying, need_column
from cfx_dist.packing.samples import Files
from cfx_dist.packing.sources.chest_xray import Layout, mimic_labels, recognise
from cfx_dist.packing.sources.csv_reader import LINES_SEARCHED, TABLE_SUFFIXES, read_cells, read_header
from cfx_dist.packing.sources.image_folder import read_paths, shared_folders
from cfx_dist.packing.splitting import SPLIT_NAMES, patient_column, split_named_in
from cfx_dist.storage.location import Location

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "data split", "dataset", "fold")


def tables_in(folder: Location, names: list[str], settings: PackSettings) -> tuple[list[Location], list[str]]:
    """Those of a folder's files that label its images, and a note of the choice."""
    files = [folder / name for name in names if name.lower().endswith(TABLE_SUFFIXES)]
    headers = {file: header for file in files if (header := read_header(file, settings))}
    tables = mimic_labels(headers)[:1] or [file for file, header in headers.items() if header.path_column]
    tables = [file for file in tables if not file.name.startswith("BBox_List")]  # NIH's boxes, beside its labels
    if not tables:
        if headless := [file for file, header in headers.items() if header.line < 0]:
            return headless[:1], []
        reason = f"its first {LINES_SEARCHED} lines have no header with a column of image paths (--path-column)"
        return [], [f"Ignored {file.name}: {reason}." for file in files]
    listed = ", ".join(file.name for file in tables)
    if len(tables) > 1 and len({split_named_in(file.name) for file in tables} - {""}) < len(tables):
        raise UserError(f"{folder} holds several label tables: {listed}. Give the one that you mean as the source.")
    return tables, [f"Using the labels in {listed}."]


def read_tables(files: list[Location], settings: PackSettings) -> Catalog:
    """One table, or several that are each named after their split."""
    layouts = [_read_layout(file, settings) for file in files]
    layout = layouts[0]
    cells = pd.concat([part.cells for part in layouts], ignore_index=True).fillna("")
    paths = pd.concat([part.paths for part in layouts], ignore_index=True)
    split_column = find_split_column(cells, settings)
    if split_column:
        splits = cells[split_column]
    else:
        own = [split_named_in(file.name) if len(files) > 1 else "" for file in files]
        splits = pd.Series(own).repeat([len(part.paths) for part in layouts]).reset_index(drop=True)

    named = paths != ""
    file_like = paths.str.contains(r"[./\\]")
    if named.sum() > 1 and file_like[named].iloc[:-1].all():
        named = file_like  # Below file names, a last word such as `Total` is not a lost image.
    if not named.any():
        raise UserError(f"{files[0]} names no images. Add a row for each image.")
    notes = layout.notes
    if not named.all():
        notes.append(f"Dropped {(~named).sum():,} of {len(named):,}: the row names no image.")
        cells, paths, splits = (part[named].reset_index(drop=True) for part in (cells, paths, splits))  # type: ignore[assignment]
    base = Location.of(settings.images) if settings.images else files[0].parent
    if not base.is_dir():
        raise UserError(f"--images: {base} is not a folder. Check the path.")
    folder, names, stamps, unnamed = locate(paths, base)
    if unnamed:
        notes.append(f"Left out {unnamed:,} images in the folder that the table does not name.")
    in_paths = read_paths(names, settings)
    if not split_column and len(files) == 1 and in_paths["split"].ne("").all() and in_paths["split"].nunique() > 1:
        splits = in_paths["split"]

    labels = layout.labels
    if labels is None:
        others = {split_column, *(part.path_column for part in layouts)}
        labels = label_candidates([column for column in cells.columns if column not in others], settings)
        labels = with_folder_label(cells, labels, in_paths)
    rows = make_rows(names, stamps, split=splits)
    return Catalog(Files(folder), rows, cells, labels, coded=layout.coded, groups=in_paths["group"], notes=notes)


def with_folder_label(cells: pd.DataFrame, labels: list[str], paths: pd.DataFrame) -> list[str]:
    """A table without labels takes them from the images' folders, as a column `label` of `cells`."""
    if labels or "label" not in paths or "label" in cells:
        return labels
    cells["label"] = paths["label"]
    return ["label"]


def label_candidates(columns: list[str], settings: PackSettings) -> list[str]:
    """The columns whose names do not mark them as identifiers, which must stay out of the shards."""
    patient = patient_column(columns, settings)
    return [name for name in columns if name != patient and not is_identifying(name)]


def _read_layout(file: Location, settings: PackSettings) -> Layout:
    cells, path_column = read_cells(file, settings)
    if settings.path_column:
        path_column = need_column(cells.columns, settings.path_column, "--path-column")
    return recognise(file, cells, path_column, settings)


def find_split_column(cells: pd.DataFrame, settings: PackSettings) -> str | None:
    if settings.split_column:
        return need_column(cells.columns, settings.split_column, "--split-column")
    for name in SPLIT_COLUMNS:
        column = find_column(cells.columns, name)
        if column and (name == "split" or cells[column].str.lower().isin(SPLIT_NAMES).any()):
            return column
    return None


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
