"""Reads every file of a source once, before any is decoded."""

import math

import numpy as np
import pandas as pd

from cfx_dist.console import progress
from cfx_dist.data.intensity import PixelStats
from cfx_dist.packing.samples import MEASURED_IN_A_JOB, Encoded, scan
from cfx_dist.packing.writer import LARGEST_SHARD, SHARDS_WANTED
from cfx_dist.parallel import Mapper


def scan_files(samples: Encoded, names: pd.Series, mapper: Mapper, task: str) -> tuple[np.ndarray, list[PixelStats]]:
    """Each file's content hash, and the statistics of some. `names` is indexed by the position in `samples`."""
    hashes, measured, done = np.zeros(len(names), np.uint64), list[PixelStats](), 0
    size = min(max(math.ceil(len(names) / SHARDS_WANTED), MEASURED_IN_A_JOB), LARGEST_SHARD)
    parts = ((start, names.iloc[start : start + size]) for start in range(0, len(names), size))
    jobs = ((start, samples.take(part.index.to_numpy()), part.tolist()) for start, part in parts)
    for start, found, stats in mapper(scan, jobs):
        hashes[start : start + size] = found
        measured, done = measured + stats, done + len(found)
        progress(task, done, len(names))
    return hashes, measured
