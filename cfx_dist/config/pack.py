"""The options of `cfx pack`."""

import re
from typing import Literal

from pydantic import Field, field_validator

from cfx_dist.config.base import BlackAndWhite, Floats, Settings, Words

DEFAULT_SIZE = 128
LARGEST_SIZE = 4096
LARGEST_PNG = 64


class PackSettings(Settings):
    size: str | None = None
    """Packed size in pixels, as N or HEIGHTxWIDTH. Default: 128, or the data's own for smaller arrays and digits."""
    fit: Literal["stretch", "pad", "crop"] = "stretch"
    """How an image of other proportions is made to fit. `stretch` keeps the corners."""
    channels: Literal["auto", "grey", "colour"] = "auto"
    """`auto` packs in colour if any image has colour, and in grey otherwise."""
    codec: Literal["auto", "png", "jpg"] = "auto"
    """`auto` is PNG up to 64 px, and above that baseline JPEG at quality 95, which a GPU decodes."""
    pixel_range: BlackAndWhite | None = None
    """The values of black and white in images of over 8 bits, such as 0,4095. Default: found from the images."""
    finding: str | None = None
    """The label that `cfx train classifier` learns by default, and that is balanced across the splits."""
    labels: Words = Field(default_factory=list)
    """The columns to store as labels. Default: only those that plainly are labels."""
    where: list[str] = Field(default_factory=list)
    """Keep the rows that pass every filter: COLUMN=A, COLUMN=A|B, COLUMN!=A, or <, <=, >, >= with a number."""
    uncertain: Literal["auto", "unknown", "negative", "positive", "drop"] = "auto"
    """What -1 becomes. `auto` is unknown, or negative in a column without a 0. `drop` leaves such images out."""
    blank: Literal["auto", "unknown", "negative", "drop"] = "auto"
    """What a blank label becomes. `auto` is negative in CheXpert and MIMIC-CXR (not mentioned), else unknown."""
    split: Floats = Field(default_factory=lambda: [80.0, 10.0, 10.0])
    """Shares of train, val and test, for data that does not bring its own splits."""
    resplit: bool = False
    """Ignore the splits that the source brings."""
    seed: int = Field(0, ge=0)
    """Seed of the splits, the shuffle and built-in data."""
    skip_damaged: bool = False
    """Leave out damaged and missing images, and name them, instead of stopping."""
    dry_run: bool = False
    """Print the counts and write nothing."""
    count: int | None = Field(None, ge=3)
    """How many images of built-in data to make. Default: 3,000 phantoms, or all the digits."""
    images: str | None = None
    """The folder that holds a table's images. Default: the table's own folder."""
    masks: str | None = None
    """A folder of masks for `cfx audit region=mask`, each named as its image and black outside the region."""
    path_column: str | None = None
    """The table's column of image paths. Default: found by its name or its content."""
    patient_column: str | None = None
    """The column that tells patients apart, or `none` to split image by image. Default: found by its name."""
    patient_pattern: str = r"(?i)patient[-_ ]?\d+"
    """A regular expression for the part of an image's path that names its patient, used where no column does."""
    split_column: str | None = None
    """The table's column of train, val and test. Default: found by its name."""
    encoding: str = "utf-8-sig"
    """The table's text encoding, such as cp1252 or utf-16."""

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str | None) -> str | None:
        if size is None:
            return None
        sides = re.fullmatch(r"(\d+)(?:[xX×](\d+))?", size.strip())
        if not sides or not all(1 <= int(side) <= LARGEST_SIZE for side in sides.groups(sides[1])):
            raise ValueError(f"give N or HEIGHTxWIDTH, such as 128 or 96x128, with sides from 1 to {LARGEST_SIZE}")
        return "x".join(str(int(side)) for side in sides.groups(sides[1]))

    @field_validator("where", mode="before")
    @classmethod
    def _list_filters(cls, where: object) -> object:
        return [where] if isinstance(where, str) else where

    @field_validator("split")
    @classmethod
    def _check_split(cls, shares: list[float]) -> list[float]:
        if len(shares) != 3 or min(shares) <= 0:
            raise ValueError("give three shares above zero, for train, val and test, such as 80,10,10")
        return shares

    @field_validator("patient_pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"it is not a regular expression: {error}") from None
        return pattern

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError("there is no such encoding. Give one such as cp1252 or utf-16") from None
        return encoding

    def sides(self, native: tuple[int, ...] | None = None) -> tuple[int, int]:
        """The packed height and width, given the size that all the images share, if it is known."""
        if self.size is not None:
            height, width = self.size.split("x")
            return int(height), int(width)
        if native is not None and max(native[:2]) <= DEFAULT_SIZE:
            return native[0], native[1]
        return DEFAULT_SIZE, DEFAULT_SIZE

    def extension(self, shape: tuple[int, ...]) -> Literal["jpg", "png", "npy"]:
        by_size: Literal["jpg", "png"] = "png" if max(shape[:2]) <= LARGEST_PNG else "jpg"
        return "npy" if len(shape) == 1 else by_size if self.codec == "auto" else self.codec
