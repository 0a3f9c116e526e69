"""Loaders. Each gives the rows that it is asked for, in that order, as batches on the device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from cfx_dist.data.loaders.cache import CacheReader
from cfx_dist.data.loaders.web import WebReader
from cfx_dist.data.sampling import training_rows
from cfx_dist.data.split import Split
from cfx_dist.errors import UserError

CPU_CACHE_GB = 2
GPU_CACHE_SHARE = 0.3
ROWS_PER_PLAN = 200_000


@dataclass(frozen=True)
class Batch:
    images: Tensor  # uint8 [N, H, W, C], or float32 [N, D]
    labels: Tensor  # float32 [N, L], NaN where unknown
    rows: Tensor  # int64 [N]


class Reader(Protocol):
    def read(self, rows: np.ndarray, batch_size: int) -> Iterator[Tensor]:
        """The images of `rows`, in batches that are full except for the last."""


class Loader:
    def __init__(self, split: Split, device: torch.device, kind: str = "auto", cache_gb: float | None = None) -> None:
        self.split, self.device = split, device
        size = len(split) * math.prod(split.shape) * (1 if len(split.shape) == 3 else 4)
        cached = size <= 1e9 * (default_cache_gb(device) if cache_gb is None else cache_gb)
        self.cache_bytes = size if cached else 0
        # DALI is the faster on a CPU too, but one pass to fill the cache does not repay its import.
        self.reader = _decoder(split, device, kind, prefer_dali=device.type == "cuda" or not cached)
        if size and cached:
            self.reader = CacheReader(self.reader.read, len(split), device)
        self.labels = torch.from_numpy(split.labels).to(device)

    def read(self, rows: np.ndarray, batch_size: int) -> Iterator[Batch]:
        return self._batches(self.reader.read(rows, batch_size), rows, batch_size)

    def _batches(self, decoded: Iterator[Tensor], rows: np.ndarray, batch_size: int) -> Iterator[Batch]:
        numbers = torch.from_numpy(rows).to(self.device).split(batch_size) if len(rows) else ()
        for images, chosen in zip(decoded, numbers, strict=True):
            yield Batch(images, self.labels[chosen], chosen)

    def first(self, count: int) -> Batch:
        """Up to `count` rows as one batch. Shards are shuffled, so this is a fair sample."""
        return self.take(np.arange(min(count, len(self.split))))

    def take(self, rows: np.ndarray) -> Batch:
        """`rows` as one batch. It never fills the cache."""
        read = self.reader.peek if isinstance(self.reader, CacheReader) else self.reader.read
        (batch,) = self._batches(read(rows, len(rows)), rows, len(rows))
        return batch

    def endless(self, weights: np.ndarray, batch_size: int, seed: int, rank: int, step: int) -> Iterator[Batch]:
        """One rank's training batches, from `step` on."""
        chunk = math.ceil(ROWS_PER_PLAN / batch_size) * batch_size
        for rows in training_rows(self.split, weights, seed, rank, step * batch_size, chunk):
            yield from self.read(rows, batch_size)


def default_cache_gb(device: torch.device, gpus: float = 1) -> float:
    """`gpus` is the worker's share of its GPU."""
    if device.type == "cuda":
        return GPU_CACHE_SHARE * gpus * torch.cuda.get_device_properties(device).total_memory / 1e9
    return CPU_CACHE_GB


def dali_installed() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def _decoder(split: Split, device: torch.device, kind: str, prefer_dali: bool) -> Reader:
    usable = len(split.shape) == 3 and dali_installed()
    if kind == "dali" and not usable:
        raise UserError("loader=dali needs Linux, the nvidia-dali package and image data. Use loader=webdataset.")
    if kind == "dali" or (kind == "auto" and usable and prefer_dali):
        from cfx_dist.data.loaders.dali import DaliReader

        return DaliReader(split, device)
    return WebReader(split, device)
