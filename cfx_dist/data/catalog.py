"""What every kind of source is turned into before any image is decoded."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

import pandas as pd

from cfx_dist.data.manifest import PixelRanges
from cfx_dist.data.samples import Samples
from cfx_dist.errors import UserError, suggest

MISSING = -1  # the stamp of an image that a table names and the folder lacks


@dataclass
class Catalog:
    """A source's samples. `rows` and `columns` share an index, which is the position in `samples`."""

    samples: Samples
    rows: pd.DataFrame  # name; stamp, of size and date; patient and split, empty where unknown; later, content
    columns: pd.DataFrame  # whatever else is known: text from a table, or typed (categorical, integer, float)
    label_columns: list[str]  # those of `columns` that may be labels
    finding: str | None = None
    shape: tuple[int, ...] | None = None  # [H, W] or [D], where all the samples share one
    coded: bool = False  # labels are 1, 0, -1 for uncertain, and blank for not mentioned
    groups: pd.Series | None = None  # folders that probably hold one patient each, for want of better
    lists: dict[str, list[str]] = field(default_factory=dict)  # the columns made from each that lists findings
    pixel_ranges: PixelRanges = field(default_factory=PixelRanges)
    notes: list[str] = field(default_factory=list)

    def keep(self, wanted: pd.Series, why_not: str) -> None:
        """Drop the other rows, and note how many they were."""
        if dropped := int((~wanted).sum()):
            self.notes.append(f"Dropped {dropped:,} of {len(wanted):,}: {why_not}.")
            self.rows, self.columns = self.rows[wanted], self.columns[wanted]
        if self.rows.empty:
            raise UserError(f"Nothing is left to pack after dropping {dropped:,}: {why_not}.")


def make_rows(names: Iterable[str], stamp: object, patient: object = "", split: object = "") -> pd.DataFrame:
    return pd.DataFrame({"name": pd.Series(list(names), dtype=str), "stamp": stamp, "patient": patient, "split": split})


def plain(name: str) -> str:
    """A name without the case, spaces and punctuation in which its spellings differ."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """The column that goes by the earliest of `names`, in any spelling."""
    exact = list(columns)
    spelled = {plain(column): column for column in reversed(exact)}
    return next((name if name in exact else spelled[plain(name)] for name in names if plain(name) in spelled), None)


def need_column(columns: Iterable[str], name: str, option: str) -> str:
    choices = list(columns)
    if (column := find_column(choices, name)) is None:
        advice = suggest(name, choices) if choices else "This source has none."
        raise UserError(f"{option}: there is no column '{name}'. {advice}")
    return column
