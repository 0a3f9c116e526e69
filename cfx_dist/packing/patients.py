"""Whose image each one is: from a column, from its path, or from its DICOM header."""

import re
from concurrent.futures import ThreadPoolExecutor

import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.images import PICTURE_SUFFIXES
from cfx_dist.data.manifest import canonical_name
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import MISSING, Catalog, Files
from cfx_dist.packing.columns import (
    find_column,
    is_personal,
    may_name_groups,
    names_a_label,
    names_patients,
    need_column,
)
from cfx_dist.packing.labels import BLANKS

PATIENT_COLUMNS = (
    *(f"{who} {tag}" for who in ("patient", "subject", "participant", "person", "pat", "pt") for tag in ("id", "no")),
    *("patient", "subject", "participant", "person", "patient number", "patient nr", "id patient", "pid", "mrn"),
    "patient name",
)
"""In the order of preference. Other spellings come after them."""
HEADER_READERS = 16
LEAST_GROUPS, LARGEST_GROUP = 5, 50  # Fewer or larger groups are classes or sites, which belong in every split.
CODE = r"[^\W\d]{1,12}[-_ ]?\d+"


def patient_column(columns: list[str], settings: PackSettings) -> str | None:
    if settings.patient_column is None or canonical_name(settings.patient_column) == "none":
        others = sorted(
            filter(names_patients, columns), key=lambda name: canonical_name(name).startswith(("case", "lesion"))
        )
        return find_column(columns, *PATIENT_COLUMNS) or next(iter(others), None)
    return need_column(columns, settings.patient_column, "--patient-column")


def find_patients(catalog: Catalog, settings: PackSettings) -> None:
    """Fill in `rows.patient`, with one spelling for each patient."""
    rows = catalog.rows
    if canonical_name(settings.patient_column or "") == "none":
        rows["patient"] = ""
        return
    if column := patient_column(list(catalog.columns.columns), settings):
        ids = catalog.columns[column].astype(str).fillna("")
    elif (ids := rows["patient"]).eq("").all():
        pattern = re.compile(settings.patient_pattern)
        matches = map(pattern.search, rows["name"].tolist())
        ids = pd.Series(
            [match[min(1, pattern.groups)] or "" if match else "" for match in matches], rows.index, dtype=str
        )
        if pattern.pattern != PackSettings().patient_pattern and ids.eq("").all():
            raise UserError(f"--patient-pattern matches no image's path, such as {rows['name'].iloc[0]}. Correct it.")
        if isinstance(catalog.samples, Files):
            ids = _with_dicom_ids(ids, catalog, catalog.samples)
        if ids.eq("").all():
            _ask_about_groups(catalog, settings)
        if catalog.groups is not None and ids.eq("").all() and (ids := catalog.groups[rows.index]).ne("").any():
            catalog.notes.append(f"Folders such as '{ids.max()}' are taken to be patients (--patient-column none).")
    # A spreadsheet may have saved 007 as 7 or 7.0 in some rows.
    ids = ids.str.normalize("NFKC").str.strip().str.lower().str.replace(r"^0*(\d+)([.,]0+)?$", r"\1", regex=True)
    rows["patient"] = ids.mask(ids.isin(BLANKS), "")
    for name in [
        name for name in catalog.label_columns if _is_one_for_each_patient(catalog.columns[name], rows["patient"])
    ]:
        catalog.label_columns.remove(name)
        catalog.notes.append(f"Not kept as a label: '{name}' has a different value for each patient.")
    if isinstance(catalog.samples, Files) and rows["patient"].eq("").all():
        catalog.notes.append("No patients are named (--patient-column, --patient-pattern), so each image is its own.")


def _ask_about_groups(catalog: Catalog, settings: PackSettings) -> None:
    """Stop at a column of ids that several images share, since a split across those would flatter every score."""
    labels = {canonical_name(name) for name in (*settings.labels, settings.finding or "")}
    one_for_each_image = catalog.columns[~catalog.rows["name"].duplicated()]
    for name, column in one_for_each_image.items():
        name = str(name)
        if not isinstance(column.dtype, pd.StringDtype) or canonical_name(name) in labels or names_a_label(name):
            continue
        filled = column[~column.str.lower().isin(BLANKS)]
        groups = filled.nunique()
        if not (LEAST_GROUPS <= groups < len(filled) <= LARGEST_GROUP * groups) or is_personal(name):
            continue
        if may_name_groups(name) or filled.str.fullmatch(CODE).all():
            raise UserError(
                f"'{name}' puts {len(filled):,} images into {groups:,} groups, and no column names patients. To keep "
                f'each group in one split, add --patient-column "{name}". If its images are unrelated, add '
                "--patient-column none."
            )


def _is_one_for_each_patient(column: pd.Series, patients: pd.Series) -> bool:
    """Whether class folders are really patients' folders, whose names must stay out of the manifest."""
    if not isinstance(column.dtype, pd.CategoricalDtype) or column.nunique() != patients.nunique():
        return False
    return patients.nunique() > 2 and bool(column.groupby(patients).nunique().eq(1).all())


def _with_dicom_ids(ids: pd.Series, catalog: Catalog, files: Files) -> pd.Series:
    names = catalog.rows["name"][(ids == "") & (catalog.rows["stamp"] != MISSING)]
    names = names[~names.str.lower().str.endswith(PICTURE_SUFFIXES)]
    if not names.empty:
        from cfx_dist.data.dicom import patient_of

        with ThreadPoolExecutor(HEADER_READERS) as readers:
            ids[names.index] = list(readers.map(patient_of, [files.folder / name for name in names]))
    return ids
