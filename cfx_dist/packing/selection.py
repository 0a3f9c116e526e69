"""Which samples are packed, with which labels and in which split, and the counts that `cfx pack` prints of them."""

import operator
import re

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.intensity import choose_ranges, describe_ranges
from cfx_dist.data.manifest import SPLITS, Label, canonical_name
from cfx_dist.errors import UserError, suggest
from cfx_dist.packing.catalog import MISSING, Catalog
from cfx_dist.packing.columns import need_column
from cfx_dist.packing.labels import PREFIX, YES_NO, add_labels, label_columns, tidy, to_number
from cfx_dist.packing.masks import attach_masks
from cfx_dist.packing.multilabel import spread_lists
from cfx_dist.packing.samples import Encoded
from cfx_dist.packing.scanning import scan_files
from cfx_dist.packing.splitting import SPLIT_NAMES, assign_splits, find_patients
from cfx_dist.parallel import Mapper
from cfx_dist.storage.location import Location

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
FEW_PICTURES = 10
CLASSES_SHOWN = 20


def select_samples(catalog: Catalog, settings: PackSettings, mapper: Mapper) -> None:
    """Settle which samples are packed, with which labels, in which split."""
    spread_lists(catalog, settings)
    for condition in settings.where:
        apply_filter(catalog, condition)
    missing = catalog.rows["stamp"] == MISSING
    if missing.any():
        first = catalog.rows["name"][missing].iloc[0]
        problem = f"{missing.sum():,} of the table's {len(missing):,} images were not found, such as {first}."
        if settings.skip_damaged and not missing.all():
            catalog.keep(~missing, f"the image was not found, such as {first}")
        elif settings.dry_run:
            catalog.notes.append(f"{problem} They are counted below, but packing would stop.")
        else:
            raise UserError(f"{problem} Name their folder with --images, or leave them out with --skip-damaged.")
    find_patients(catalog, settings)
    add_labels(catalog, settings)
    drop_repeated_rows(catalog)
    if isinstance(catalog.samples, Encoded) and not settings.dry_run:
        _scan_files(catalog, catalog.samples, settings, mapper)
    catalog.notes += describe_ranges(catalog.pixel_ranges)
    if "content" in catalog.rows and len(catalog.shape or ()) != 1:  # Equal vectors may well be different samples.
        drop_copies(catalog)
    if settings.masks:
        attach_masks(catalog, Location.of(settings.masks), mapper)
    strata = np.zeros(len(catalog.rows), int)
    if any(label.name == catalog.finding and label.kind != "value" for label in catalog.labels):
        strata = catalog.rows[f"{PREFIX}{catalog.finding}"].fillna(-1).to_numpy(int) + 1
    assign_splits(catalog, strata, settings)


def _scan_files(catalog: Catalog, samples: Encoded, settings: PackSettings, mapper: Mapper) -> None:
    """Give `catalog` each file's content hash, and the pixel ranges."""
    hashes, measured = scan_files(samples, catalog.rows["name"], mapper, "Reading the files")
    catalog.rows = catalog.rows.assign(content=hashes)
    catalog.pixel_ranges = choose_ranges(measured, settings.pixel_range or ())


def apply_filter(catalog: Catalog, condition: str) -> None:
    parts = re.fullmatch(r"(.+?)(!=|<=|>=|==?|<|>)(.*)", condition)
    if not parts:
        raise UserError(f"--where '{condition}' is not a filter. Write COLUMN=VALUE, or use !=, <, <=, > or >=.")
    name, sign, wanted = (part.strip() for part in parts.groups())
    known = {"name": catalog.rows["name"], "split": catalog.rows["split"], **dict(catalog.columns.items())}
    column = need_column(map(str, known), name, "--where")
    codes, distinct = pd.factorize(known[column])
    cells = [str(cell) for cell in distinct] + [""]
    if sign in COMPARISONS:
        bound = to_number(wanted)
        if bound is None or np.isnan(bound):
            raise UserError(f"--where '{condition}': {sign} needs a number after it.")
        numbers = [to_number(cell) for cell in cells]
        if None in numbers:
            odd = cells[numbers.index(None)]
            raise UserError(f"--where '{condition}': '{column}' holds '{odd}', which is not a number. Correct it.")
        passes = COMPARISONS[sign](np.array(numbers), bound)
    else:
        meanings = [_meaning(cell) for cell in cells]
        choices = {_meaning(choice): choice for choice in wanted.split("|")}
        for meaning, choice in choices.items():
            if meaning not in meanings:
                absent = f"--where '{condition}': no row has '{choice}' in '{column}'."
                if sign != "!=" and len(choices) == 1:
                    raise UserError(f"{absent} {suggest(choice, cells[:-1][:1000])}")
                catalog.notes.append(absent)
        passes = np.array([meaning in choices for meaning in meanings]) != (sign == "!=")
    catalog.keep(pd.Series(passes[codes], catalog.rows.index), f"not {condition}")


def _meaning(cell: str) -> str:
    """The same for `1`, `1.0` and `yes`, and for `AP` and `ap`."""
    text = tidy(cell).casefold()
    number = YES_NO.get(text, to_number(text))
    return text if number is None else str(number)


def _disagreements(rows: pd.DataFrame, key: str) -> pd.DataFrame:
    """For each value of `key` that several rows share, whether they differ in each label."""
    shared = rows[rows[key].duplicated(keep=False)]
    return shared.set_index(key)[label_columns(rows)].groupby(level=0).nunique() > 1


def drop_repeated_rows(catalog: Catalog) -> None:
    """Rows may differ in columns that are not kept, as those of a table of boxes do."""
    differs = _disagreements(catalog.rows, "name")
    if differs.any(axis=None):
        name = str(differs.any(axis=1).idxmax())
        label = str(differs.loc[name].idxmax()).removeprefix(PREFIX)
        raise UserError(
            f"The table has several rows for {name}, which differ in '{label}'. "
            "Keep one row for each image, or leave that column out with --labels."
        )
    _keep_first(catalog, catalog.rows, "name", "the row repeats an earlier one")


def drop_copies(catalog: Catalog) -> None:
    """Keep one of each set of identical images: a training one if there is any, since a classifier may have seen it."""
    rows = catalog.rows
    if not (repeated := rows["content"].duplicated()).any():
        return
    # A handful of stand-in pictures cannot fill three splits, and a table may be tried out on them.
    if (different := int((~repeated).sum())) < min(FEW_PICTURES, len(rows) / 2):
        catalog.notes.append(f"The {len(rows):,} images are identical copies of only {different}. All are packed.")
        return
    order = {name: SPLITS.index(SPLIT_NAMES.get(canonical_name(name), "train")) for name in rows["split"].unique()}
    rows = rows.sort_values("split", key=lambda splits: splits.map(order), kind="stable")
    differs, first = _disagreements(rows, "content"), rows[rows["content"].duplicated()].iloc[0]
    original = rows["name"][rows["content"] == first["content"]].iloc[0]
    _keep_first(catalog, rows, "content", f"the file is identical to another, as {first['name']} is to {original}")
    for column in differs.columns[differs.any()]:
        doubtful = catalog.rows["content"].isin(differs.index[differs[column]])
        catalog.rows[column] = catalog.rows[column].mask(doubtful)
        catalog.notes.append(
            f"'{column.removeprefix(PREFIX)}' is packed as unknown for {doubtful.sum():,} images whose identical "
            f"copies disagree on it, such as {catalog.rows['name'][doubtful].iloc[0]}."
        )


def _keep_first(catalog: Catalog, ordered: pd.DataFrame, key: str, why_not: str) -> None:
    """The row that is kept takes any label that only a later one has."""
    later = ordered[key].duplicated()
    if later.any():
        columns = label_columns(ordered)
        known = ordered.groupby(key)[columns].transform("first")
        catalog.rows = catalog.rows.assign(**{column: known[column] for column in columns})
        catalog.keep(~later.reindex(catalog.rows.index), why_not)


def count_table(rows: pd.DataFrame, labels: list[Label], finding: str | None) -> str:
    """Samples, patients and each label's classes, with a column for each split."""
    parts = [rows["split"] == split for split in SPLITS]
    lines = [["", *SPLITS], ["samples", *(f"{part.sum():,}" for part in parts)]]
    if (known := rows["patient"] != "").any():
        lines.append(["patients", *(f"{rows['patient'][part & known].nunique():,}" for part in parts)])
    for label in labels:
        values = [rows[PREFIX + label.name][part] for part in parts]
        if label.kind == "value":
            lines.append([f"{label.name}: mean", *(f"{split.mean():.4g}" for split in values)])
        for number, name in enumerate(label.classes[:CLASSES_SHOWN]):
            name = {label.name: "yes", f"no {label.name}": "no"}.get(name, name)
            lines.append([f"{label.name}: {name}", *(f"{(split == number).sum():,}" for split in values)])
        if (hidden := len(label.classes) - CLASSES_SHOWN) > 0:
            counts = (f"{(split >= CLASSES_SHOWN).sum():,}" for split in values)
            lines.append([f"{label.name}: {hidden:,} more classes", *counts])
        if any(split.isna().any() for split in values):
            lines.append([f"{label.name}: unknown", *(f"{split.isna().sum():,}" for split in values)])
    width = max(len(line[0]) for line in lines)
    text = [line[0].ljust(width) + "".join(cell.rjust(11) for cell in line[1:]) for line in lines]
    if len(labels) > 1:
        text.append(f"The finding is '{finding}'." if finding else "No label is the finding: --finding names one.")
    return "\n".join(text)
