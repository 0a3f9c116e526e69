"""What a packed folder holds. The manifest is written last, so a folder without one is unfinished."""

import hashlib
import json
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from cfx_dist.errors import UserError
from cfx_dist.storage import Location

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SPLITS = ("train", "val", "test")

Fit = Literal["stretch", "pad", "crop"]


class Label(BaseModel):
    """One column of labels: 0 or 1 (`binary`), an index into `classes`, or a number (`value`). NaN is unknown."""

    name: str
    kind: Literal["binary", "classes", "value"]
    classes: list[str] = []  # for `binary`, the names of 0 and of 1


class Shard(BaseModel):
    """`<name>.tar`, with its DALI index `<name>.idx` beside it."""

    name: str
    count: int
    size: int
    sha256: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    shape: list[int]  # [H, W, C] of uint8 images, or [D] of float32 vectors
    fit: Fit
    extension: Literal["jpg", "png", "npy"]  # of the member that holds a sample's image or vector
    labels: list[Label]
    finding: str | None  # the label that `cfx train classifier` learns unless told otherwise
    splits: dict[str, list[Shard]]  # every name in SPLITS, each with `<split>.parquet` beside it

    def count(self, split: str) -> int:
        return sum(shard.count for shard in self.splits[split])

    def fingerprint(self) -> str:
        """The same for the same data, wherever it lies."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    @classmethod
    def read(cls, folder: Location) -> Self:
        if not (folder / MANIFEST).exists():
            raise UserError(
                f"{folder} has no {MANIFEST}, so it is not packed data or its packing did not finish. "
                "Give the folder that `cfx pack SOURCE OUT` wrote."
            )
        try:
            stored = json.loads((folder / MANIFEST).read())
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{folder} was packed by a newer cfx-dist. Upgrade cfx-dist to read it.")
            return cls.model_validate(stored)
        except (ValueError, KeyError, TypeError, ValidationError):
            raise UserError(f"{folder / MANIFEST} is damaged or is not a cfx-dist manifest. Pack again.") from None
