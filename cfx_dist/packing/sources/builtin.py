"""Data that needs no download: the chest phantoms, scikit-learn's digits, and the thesis' constructed problem."""

import zlib

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.packing.catalog import Catalog, make_rows
from cfx_dist.packing.samples import Arrays
from cfx_dist.packing.sources.phantom import Phantoms

TAG_AGREEMENT = {  # in so many patients of so many
    "phantom": None,
    "phantom-tagged": (9, 10),
    "phantom-independent": (5, 10),
    "phantom-lettered": (49, 50),
    "phantom-lettered-independent": (5, 10),
}
NAMES = (*TAG_AGREEMENT, "digits", "constructed")
PHANTOM_COUNT = 3000
DIGIT_SIZE = 32
COUNT, DRAWS = 3000, 400
HELD_OUT = 0.15  # for validation, and as much again for testing


def read_builtin(name: str, settings: PackSettings) -> Catalog:
    if name == "constructed":
        return read_constructed(settings)
    return _digits(settings) if name == "digits" else _phantoms(name, settings)


def _phantoms(name: str, settings: PackSettings) -> Catalog:
    numbers = np.arange(settings.count or PHANTOM_COUNT)
    effusion = numbers % 2 == 1
    columns = pd.DataFrame({"effusion": effusion})
    tag = np.zeros_like(effusion)
    if (agreement := TAG_AGREEMENT[name]) is not None:
        agrees = numbers // 2 % agreement[1] < agreement[0]
        columns["tag"] = tag = effusion == agrees
    rows = make_rows([f"{name}-{number:05d}" for number in numbers], stamp=0)
    letter = "lettered" in name
    # Only where the finding is sometimes too faint to see does a shortcut pay.
    opacity = np.random.default_rng(settings.seed).uniform(0, 2.5, len(numbers)).clip(max=1) ** 2 if letter else 1
    phantoms = Phantoms(settings.seed, numbers, effusion * opacity, tag, letter)
    return Catalog(phantoms, rows, columns, list(columns.columns), finding="effusion")


def _digits(settings: PackSettings) -> Catalog:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[: settings.count, ..., None] * (255 / 16)).round().astype(np.uint8)
    rows = make_rows([f"digit-{number:04d}" for number in range(len(images))], stamp=0)
    columns = pd.DataFrame({"digit": pd.Categorical(digits.target[: settings.count])})
    return Catalog(Arrays(images), rows, columns, ["digit"], shape=(DIGIT_SIZE, DIGIT_SIZE))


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
