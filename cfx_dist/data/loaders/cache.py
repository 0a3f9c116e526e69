"""A whole split, decoded once and held on the device."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

FILL_BATCH = 256


class CacheReader:
    def __init__(self, decode: Callable[[np.ndarray, int], Iterator[Tensor]], count: int, device: torch.device) -> None:
        self.decode, self.count, self.device = decode, count, device

    @cached_property
    def images(self) -> Tensor:
        held = torch.empty(0)
        for number, batch in enumerate(self.decode(np.arange(self.count), FILL_BATCH)):
            if number == 0:
                held = batch.new_empty((self.count, *batch.shape[1:]))
            held[number * FILL_BATCH : (number + 1) * FILL_BATCH] = batch
        return held

    def peek(self, rows: np.ndarray, batch_size: int) -> Iterator[Tensor]:
        """Like `read`, but decodes just `rows` while nothing is held."""
        return (self.read if "images" in vars(self) else self.decode)(rows, batch_size)

    def read(self, rows: np.ndarray, batch_size: int) -> Iterator[Tensor]:
        numbers = torch.from_numpy(rows).to(self.device)
        for start in range(0, len(rows), batch_size):
            yield self.images.index_select(0, numbers[start : start + batch_size])
