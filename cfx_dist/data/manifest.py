"""What a packed folder holds. The manifest is written last, so a folder without one is unfinished."""

import re
import unicodedata
from typing import Literal, Self

from pydantic import BaseModel
from pydantic_core import to_json

from cfx_dist.errors import DamagedFileError, UserError, require_version
from cfx_dist.storage.checksums import read_record, sha256
from cfx_dist.storage.location import Location

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SPLITS = ("train", "val", "test")
REPACK = "Copy it again, or repeat the `cfx pack` command that wrote it, which restores it."

Fit = Literal["stretch", "pad", "crop"]
Span = tuple[float, float]


class PixelRanges(BaseModel):
    """The stored values of black and of white, in images that have more than 8 bits and no window."""

    integer: Span | None = None
    floating: Span | None = None
    given: bool = False  # by the user, so that it overrides a file's bit depth, and what lies outside is clipped


class SampleFormat(BaseModel):
    """How an image file becomes a sample. It travels from the packed data to every model trained on it."""

    shape: list[int]  # [H, W, C] of uint8 images, or [D] of float32 vectors
    fit: Fit
    pixel_ranges: PixelRanges | None = None  # None for data of format 1, where each image had its own

    def require_packed_alike(self, data: SampleFormat, folder: object) -> None:
        """Refuse packed `data` whose samples are not those that packing its source in this way would give."""
        wanted = [f"--size {self.shape[0]}x{self.shape[1]} --fit {self.fit}"] if len(self.shape) == 3 else []
        wanted += [f"--channels {'grey' if count == 1 else 'colour'}" for count in self.shape[2:]]
        alike = data.shape == self.shape and (data.fit == self.fit or len(self.shape) == 1)
        for kind in ("integer", "floating"):
            ours, theirs = (getattr(each.pixel_ranges, kind, None) for each in (self, data))
            if ours and theirs and ours != theirs:
                alike, wanted = False, [*wanted[:2], f"--pixel-range={ours[0]:g},{ours[1]:g}"]
        if not alike:
            how = f"with {' '.join(wanted)}" if wanted else f"as vectors of {self.shape[0]}"
            raise UserError(
                f"{folder} is packed as {data.shape} with the fit '{data.fit}', and not as the model's own data was, "
                f"so the classifier would see other images. Pack its source again {how}."
            )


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


class Manifest(SampleFormat):
    format_version: int = FORMAT_VERSION
    extension: Literal["jpg", "png", "npy"]  # of the member that holds a sample's image or vector
    labels: list[Label]
    finding: str | None  # the label that `cfx train classifier` learns unless told otherwise
    splits: dict[str, list[Shard]]  # every name in SPLITS, each with `<split>.parquet` beside it
    files: dict[str, str] = {}  # the SHA-256 of each file of labels or regions

    def count(self, split: str) -> int:
        return sum(shard.count for shard in self.splits[split])

    def fingerprint(self) -> str:
        """The same for the same samples, wherever they lie. Runs store it, so its fields are those of format 1."""
        fields = {"format_version": 1} | self.model_dump(
            include={"shape", "fit", "extension", "labels", "finding", "splits"}
        )
        return sha256(to_json(fields))

    @classmethod
    def read(cls, folder: Location) -> Self:
        if not (folder / MANIFEST).exists():
            raise UserError(
                f"{folder} has no {MANIFEST}, so it is not packed data or its packing did not finish. "
                "Give the folder that `cfx pack SOURCE OUT` wrote."
            )
        stored = read_record(folder / MANIFEST, REPACK, ["format_version"])
        try:
            require_version(stored["format_version"], FORMAT_VERSION, folder)
            manifest = cls.model_validate(stored)
        except ValueError, TypeError:
            manifest = None
        if manifest is None or set(manifest.splits) != set(SPLITS):
            raise DamagedFileError(folder / MANIFEST, REPACK)
        return manifest


def canonical_name(name: str) -> str:
    """A name without the case, spaces and punctuation in which its spellings differ."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())
