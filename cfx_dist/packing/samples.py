"""Where a source's pixels come from. A worker is sent just the part that its shard needs."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np

from cfx_dist.data.images import fit_mask, measure_image, read_image, read_mask, without_false_colour
from cfx_dist.data.intensity import PixelStats
from cfx_dist.data.manifest import PixelRanges
from cfx_dist.errors import UserError
from cfx_dist.storage.location import Location

MEASURED_IN_A_JOB = 8
MASK = "mask"  # the name under which a user's masks are packed


@dataclass(frozen=True)
class Sample:
    values: np.ndarray  # uint8 [H, W, C] at any size, or float32 [D]
    regions: dict[str, np.ndarray] = field(default_factory=dict)  # bool [H, W], where the truth is known


class Samples(Protocol):
    def take(self, positions: np.ndarray) -> Self:
        """These samples alone, in this order."""

    def read(self, position: int, name: str, size: int, ranges: PixelRanges | None) -> Sample:
        """One sample, which is about to be resized so that its longer side is `size`."""


class Encoded:
    """Samples that are image files, wherever those are kept."""

    def take(self, positions: np.ndarray) -> Self:
        return self

    def encoded(self, position: int, name: str) -> bytes:
        raise NotImplementedError

    def read(self, position: int, name: str, size: int, ranges: PixelRanges | None) -> Sample:
        return Sample(read_image(self.encoded(position, name), name, ranges, size))


@dataclass(frozen=True)
class Files(Encoded):
    """Image files, named relative to a folder."""

    folder: Location

    def encoded(self, position: int, name: str) -> bytes:
        return (self.folder / name).read()


@dataclass(frozen=True)
class Arrays:
    values: np.ndarray  # uint8 [N, H, W, C] or float32 [N, D]

    def take(self, positions: np.ndarray) -> Arrays:
        return Arrays(self.values[positions])

    def read(self, position: int, name: str, size: int, ranges: PixelRanges | None) -> Sample:
        values = self.values[position]
        return Sample(values if values.ndim == 1 else without_false_colour(values))


def content_hash(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def scan(job: tuple[int, Encoded, list[str]]) -> tuple[int, np.ndarray, list[PixelStats]]:
    """The job's number, each file's hash, and the statistics of the first few whose values need a range."""
    start, samples, names = job
    hashes, measured = [], list[PixelStats]()
    for position, name in enumerate(names):
        content = name.encode()  # A file that cannot be read stands for itself, and is reported when it is packed.
        with suppress(UserError):
            content = samples.encoded(position, name) or content
        hashes.append(content_hash(content))
        if len(measured) < MEASURED_IN_A_JOB and (stats := measure_image(content, name)):
            measured.append(stats)
    return start, np.array(hashes, np.uint64), measured


def mask_for(image: np.ndarray, folder: str, name: str) -> np.ndarray:
    """bool [H, W], stretched over `image`. Without a name it is empty."""
    if not name:
        return np.zeros(image.shape[:2], bool)
    return fit_mask(read_mask((Location.of(folder) / name).read(), name), image.shape, "stretch")
