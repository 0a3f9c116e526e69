"""One reading of every image file before any is packed: its content's hash, and the scale of its values."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cfx_dist.data.images import measure_image
from cfx_dist.data.intensity import Extent
from cfx_dist.data.samples import Encoded
from cfx_dist.errors import UserError

MEASURED_IN_A_JOB = 8


@dataclass(frozen=True)
class ScanJob:
    start: int  # the first image's position among all
    samples: Encoded
    names: list[str]


@dataclass(frozen=True)
class Scanned:
    start: int
    hashes: np.ndarray  # uint64 [N]
    extents: list[Extent]  # of the first few images whose values need a range


def content_hash(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def scan(job: ScanJob) -> Scanned:
    """A file that cannot be read stands for itself by its name, and is reported when it is packed."""
    hashes = []
    extents: list[Extent] = []
    for position, name in enumerate(job.names):
        content = name.encode()
        with suppress(UserError):
            content = job.samples.encoded(position, name) or content
        hashes.append(content_hash(content))
        if len(extents) < MEASURED_IN_A_JOB and (extent := measure_image(content, name)):
            extents.append(extent)
    return Scanned(job.start, np.array(hashes, np.uint64), extents)
