"""The thesis' constructed problem (Martinsson, 2026, section 3.2): sorted draws from a normal distribution."""

import zlib

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.catalog import Catalog, make_rows
from cfx_dist.data.samples import Arrays

COUNT, DRAWS = 3000, 400
HELD_OUT = 0.15  # for validation, and as much again for testing


def draw(count: int, seed: int) -> tuple[np.ndarray, pd.DataFrame]:
    """Vectors [count, DRAWS], and the `mean` and `variance` that each was drawn with."""
    rng = np.random.default_rng(seed)
    mean, variance = rng.uniform(-5, 5, count), rng.uniform(0, 2, count)
    values = np.sort(rng.normal(mean[:, None], np.sqrt(variance)[:, None], (count, DRAWS)), 1)
    return values.astype(np.float32), pd.DataFrame({"mean": mean, "variance": variance})


def read_constructed(settings: PackSettings) -> Catalog:
    values, factors = draw(settings.count or COUNT, settings.seed)
    held = max(1, round(HELD_OUT * len(values)))
    splits = np.repeat(["train", "val", "test"], [len(values) - 2 * held, held, held])
    rows = make_rows([f"sample-{n:05d}" for n in range(len(values))], zlib.crc32(values.data), split=splits)
    return Catalog(Arrays(values), rows, factors, list(factors.columns), finding="mean", shape=(DRAWS,))
