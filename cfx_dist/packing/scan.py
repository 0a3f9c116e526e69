"""One reading of every image file before any is packed: its content's hash, and the scale of its values."""

import hashlib
import math
from contextlib import suppress

import numpy as np

from cfx_dist.config.pack import PackSettings
from cfx_dist.console import progress
from cfx_dist.data.images import measure_image
from cfx_dist.data.intensity import PixelStats, choose_ranges
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import Catalog, Encoded
from cfx_dist.packing.writer import LARGEST_SHARD, SHARDS_WANTED
from cfx_dist.parallel import Mapper

MEASURED_IN_A_JOB = 8


def content_hash(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def scan_files(catalog: Catalog, samples: Encoded, settings: PackSettings, mapper: Mapper) -> None:
    """Give `catalog` each file's content hash, and the pixel ranges."""
    rows, hashes, done = catalog.rows, np.zeros(len(catalog.rows), np.uint64), 0
    measured: list[PixelStats] = []
    size = min(max(math.ceil(len(rows) / SHARDS_WANTED), MEASURED_IN_A_JOB), LARGEST_SHARD)
    parts = ((start, rows.iloc[start : start + size]) for start in range(0, len(rows), size))
    jobs = ((start, samples.take(part.index.to_numpy()), part["name"].tolist()) for start, part in parts)
    for start, found, stats in mapper(_scan, jobs):
        hashes[start : start + size] = found
        measured, done = measured + stats, done + len(found)
        progress("Reading the files", done, len(rows))
    catalog.rows = rows.assign(content=hashes)
    catalog.pixel_ranges = choose_ranges(measured, settings.pixel_range or ())


def _scan(job: tuple[int, Encoded, list[str]]) -> tuple[int, np.ndarray, list[PixelStats]]:
    """Each file's hash, and the statistics of the first few that need a range. `start` is only handed back."""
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
