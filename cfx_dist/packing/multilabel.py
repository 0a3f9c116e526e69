"""Columns that list several findings in a cell, such as `Effusion|Mass` or `['effusion', 'mass']`."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import canonical_name
from cfx_dist.packing.catalog import Catalog
from cfx_dist.packing.columns import find_column, names_a_label
from cfx_dist.packing.labels import BLANKS, MAX_CLASSES, tidy, to_number

BRACKETED = re.compile(r"\[.*\]|\{.*\}")
ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s'"][^,]*)""")


def spread_lists(catalog: Catalog, settings: PackSettings) -> None:
    """Give each finding in such a column a yes-or-no column. One that the table has already is never replaced."""
    asked = [find_column(catalog.columns.columns, name) for name in (*settings.labels, settings.finding or "")]
    chosen = [name for name in catalog.label_columns if names_a_label(name) or len(catalog.label_columns) == 1]
    for name in dict.fromkeys([*chosen, *filter(None, asked)]):
        column = catalog.columns[name]
        if not isinstance(column.dtype, pd.StringDtype):
            continue
        codes, distinct = pd.factorize(column)
        lists = _as_lists(list(map(tidy, distinct)), always=canonical_name(name) == "findinglabels")
        uses: Counter[str] = Counter()
        for items, count in zip(lists, np.bincount(codes), strict=False):
            uses.update(dict.fromkeys(items or (), count))
        spelling = {canonical_name(item): item for item, _ in reversed(uses.most_common())}
        if not 0 < len(spelling) <= MAX_CLASSES:
            continue
        present = [None if items is None else set(map(canonical_name, items)) for items in lists]
        marks, kept = {}, []
        for key in sorted(spelling):
            new = spelling[key]
            if own := find_column(catalog.columns.columns, new):
                new = f"{name}: {new}"
                kept.append(own)
                catalog.notes.append(f"'{own}' is the table's own column. What '{name}' says of it is '{new}'.")
            marks[new] = [None if keys is None else key in keys for keys in present]
        table = pd.DataFrame(marks, dtype="float32").iloc[codes].set_axis(column.index)
        catalog.columns, catalog.lists[name] = pd.concat([catalog.columns, table], axis=1), list(marks)
        catalog.label_columns = [*(other for other in catalog.label_columns if other != name), *kept, *marks]
        catalog.notes.append(f"'{name}' lists several findings in a cell, so each of its {len(marks):,} is a label.")


def _as_lists(cells: Sequence[str], always: bool) -> list[list[str] | None]:
    """Each cell's findings, with None for a blank. There are no lists if each cell names one class."""
    filled = [cell for cell in cells if cell.casefold() not in BLANKS]
    if filled and all(BRACKETED.fullmatch(cell) for cell in filled):
        found = {cell: ["".join(groups).strip() for groups in ITEM.findall(cell[1:-1])] for cell in filled}
    elif separator := "|" if always else _separator(filled):
        found = {cell: [item.strip() for item in cell.split(separator)] for cell in filled}
    else:
        return []
    return [[item for item in found[cell] if canonical_name(item)] if cell in found else None for cell in cells]


def _separator(cells: Sequence[str]) -> str | None:
    """A bar is one. A comma or a space may be part of a class's name, so the parts must also turn up otherwise."""
    if all(to_number(cell) is not None for cell in cells):
        return None
    whole = set(map(canonical_name, cells))
    for separator in "|;,+& ":
        lists = [tuple(filter(None, map(canonical_name, cell.split(separator)))) for cell in cells]
        several = {parts for parts in lists if len(parts) > 1}
        alone = any if separator in ";," else all
        reordered = len(set(map(frozenset, several))) < len(several) and separator != " "
        if several and (
            separator == "|" or reordered or any(alone(part in whole for part in parts) for parts in several)
        ):
            return separator
    return None
