"""Rows that name the same image, and images with the same content. Either would be counted twice, or leak into test."""

import pandas as pd

from cfx_dist.data.catalog import Catalog, plain
from cfx_dist.data.labels import PREFIX, label_columns
from cfx_dist.data.manifest import SPLITS
from cfx_dist.data.splits import SPLIT_NAMES
from cfx_dist.errors import UserError

FEW_PICTURES = 10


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
    order = {name: SPLITS.index(SPLIT_NAMES.get(plain(name), "train")) for name in rows["split"].unique()}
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
