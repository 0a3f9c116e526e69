"""Train, val and test, with each patient in just one. Patients come from a column, the path or the DICOM header."""

import re

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.discovery import READERS
from cfx_dist.data.images import PICTURE_SUFFIXES
from cfx_dist.data.manifest import SPLITS, canonical_name
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import MISSING, Catalog
from cfx_dist.packing.columns import (
    find_column,
    is_personal,
    may_name_groups,
    names_a_label,
    names_patients,
    need_column,
)
from cfx_dist.packing.labels import BLANKS
from cfx_dist.packing.samples import Files
from cfx_dist.parallel import prefetch_map

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
TRAIN, VAL, TEST = range(3)
ENOUGH_TO_VALIDATE = 500
PATIENT_COLUMNS = (
    *(f"{who} {tag}" for who in ("patient", "subject", "participant", "person", "pat", "pt") for tag in ("id", "no")),
    *("patient", "subject", "participant", "person", "patient number", "patient nr", "id patient", "pid", "mrn"),
    "patient name",
)
"""In the order of preference. Other spellings come after them."""
LEAST_GROUPS, LARGEST_GROUP = 5, 50  # Fewer or larger groups are classes or sites, which belong in every split.
CODE = r"[^\W\d]{1,12}[-_ ]?\d+"


def split_named_in(file_name: str) -> str:
    """The split that a name such as `valid.csv` or `train-0001.tar` speaks of, or nothing."""
    words = reversed(re.findall("[a-z]+", file_name.lower()))
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "")


def assign_splits(catalog: Catalog, strata: np.ndarray, settings: PackSettings) -> None:
    """Fill in `rows.split`. Splits that are drawn here get equal shares of each of the `strata`, one for each row."""
    patient = _number_patients(catalog)
    given = np.full(len(patient), -1) if settings.resplit else _given_splits(catalog)
    sizes = np.bincount(patient)

    # Towards training: a classifier may already have seen these patients, so they cannot be held out.
    home = np.full(len(sizes), len(SPLITS))
    np.minimum.at(home, patient[given >= 0], given[given >= 0])
    home[home == len(SPLITS)] = TRAIN
    if moved := int(((given >= 0) & (home[patient] != given)).sum()):
        catalog.notes.append(f"Moved {moved:,} images to the first of the splits that their patient was in.")
    if (given >= 0).any() and (unassigned := int((given < 0).sum())):
        catalog.notes.append(f"{unassigned:,} images have no split: they join their patient, or else train.")
    if not (home == TRAIN).any():
        catalog.notes.append("The source has no training split, so all of it is split afresh.")
        home[:], given[:] = TRAIN, -1

    stratum = np.zeros(len(sizes), int)
    np.maximum.at(stratum, patient, strata)
    rng = np.random.default_rng([settings.seed, 0])
    shares = np.array(settings.split) / sum(settings.split)
    for split in (TEST, VAL):
        has, wanted = int(sizes[home == split].sum()), max(1, round(shares[split] * len(patient)))
        if has and (split == TEST or has >= min(wanted / 2, ENOUGH_TO_VALIDATE)):
            continue
        pool = np.flatnonzero(home == TRAIN)
        spare = len(pool) - 1 - int(split == TEST and not (home == VAL).any())
        if spare < 1 and not has:
            raise UserError(
                f"There are too few patients or images ({len(sizes)}) to fill train, val and test. Add more or, "
                "if the patient ids are only placeholders, add --patient-column none."
            )
        if (given >= 0).any():
            wanted = min(wanted, has + max(1, int(sizes[pool].sum()) // 4))
        taken = pool[_draw(sizes[pool], stratum[pool], wanted - has, rng)[:spare]]
        home[taken] = split
        if (given >= 0).any() and len(taken):
            catalog.notes.append(f"{SPLITS[split]} had {has:,} images, so it took {sizes[taken].sum():,} from train.")
    catalog.rows["split"] = pd.Categorical.from_codes(home[patient], pd.Index(SPLITS))


def _number_patients(catalog: Catalog) -> np.ndarray:
    """A number for each row's patient. An image without a patient counts as one of its own."""
    ids = catalog.rows["patient"]
    unknown = (ids == "").to_numpy()
    numbers = np.empty(len(ids), int)
    numbers[~unknown], distinct = pd.factorize(ids[~unknown])
    numbers[unknown] = len(distinct) + np.arange(unknown.sum())
    if len(distinct):
        rest = f" {unknown.sum():,} images have no patient, and count as one each." if unknown.any() else ""
        catalog.notes.append(f"Each of the {len(distinct):,} patients is in one split only.{rest}")
    return numbers


def _given_splits(catalog: Catalog) -> np.ndarray:
    """An index into SPLITS for each row, or -1."""
    codes, names = pd.factorize(catalog.rows["split"])
    for name in names:
        if name and canonical_name(name) not in SPLIT_NAMES:
            raise UserError(f"'{name}' is not a split. Write train, val or test, or split afresh with --resplit.")
    return np.array([SPLITS.index(SPLIT_NAMES[canonical_name(name)]) if name else -1 for name in names])[codes]


def _draw(sizes: np.ndarray, strata: np.ndarray, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """At least one patient, and as near to `wanted` images as can be, taken evenly from every stratum."""
    order = rng.permutation(len(sizes))
    patients = pd.Series(sizes[order]).groupby(strata[order])
    depth = (patients.cumcount() + 0.5) / patients.transform("size")
    order = order[np.argsort(depth.to_numpy(), kind="stable")]
    return order[: 1 + np.abs(np.cumsum(sizes[order]) - wanted).argmin()]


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

        ids[names.index] = list(prefetch_map(patient_of, (files.folder / name for name in names), READERS))
    return ids
