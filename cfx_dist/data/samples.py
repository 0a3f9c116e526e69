"""Where a source's pixels come from. A worker is sent just the part that its shard needs."""

from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np

from cfx_dist.data.images import read_image, without_false_colour
from cfx_dist.data.manifest import PixelRanges
from cfx_dist.storage import Location


@dataclass(frozen=True)
class Sample:
    values: np.ndarray  # uint8 [H, W, C] at any size, or float32 [D]
    regions: dict[str, np.ndarray] = field(default_factory=dict)  # bool [H, W], where the truth is known


class Samples(Protocol):
    def take(self, positions: np.ndarray) -> Self:
        """These samples alone, in this order."""

    def read(self, position: int, name: str, side: int, ranges: PixelRanges | None) -> Sample:
        """One sample, which is about to be resized so that its longer side is `side`."""


class Encoded:
    """Samples that are image files, wherever those are kept."""

    def take(self, positions: np.ndarray) -> Self:
        return self

    def encoded(self, position: int, name: str) -> bytes:
        raise NotImplementedError

    def read(self, position: int, name: str, side: int, ranges: PixelRanges | None) -> Sample:
        return Sample(read_image(self.encoded(position, name), name, ranges, side))


@dataclass(frozen=True)
class Files(Encoded):
    """Image files, named relative to a folder."""

    folder: Location

    def encoded(self, position: int, name: str) -> bytes:
        return (self.folder / name).read()


@dataclass(frozen=True)
class Arrays:
    values: np.ndarray  # uint8 [N, H, W, C] or float32 [N, D]

    def take(self, positions: np.ndarray) -> "Arrays":
        return Arrays(self.values[positions])

    def read(self, position: int, name: str, side: int, ranges: PixelRanges | None) -> Sample:
        values = self.values[position]
        return Sample(values if values.ndim == 1 else without_false_colour(values))
