"""What every kind of source is turned into before any image is decoded: a table of samples, and their reader."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import pandas as pd

from cfx_dist.data.manifest import Label, PixelRanges
from cfx_dist.errors import UserError
from cfx_dist.packing.samples import Samples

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
    labels: list[Label] = field(default_factory=list)  # those that are packed, once they are chosen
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


def stamp(stats: tuple[int, ...]) -> int:
    return zlib.crc32(repr(stats).encode())
