"""Train, val and test, with each patient in just one of them."""

import re

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import SPLITS, canonical_name
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import Catalog

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
TRAIN, VAL, TEST = range(3)
ENOUGH_TO_VALIDATE = 500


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
            wanted = min(wanted, has + max(1, sizes[pool].sum() // 4))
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
