"""Decodes rows of packed shards with Pillow, on threads that work ahead of their consumer. Needs no torch."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from typing import TypeVar

import numpy as np
from PIL import Image

from cfx_dist.data.split import Split

Job = TypeVar("Job")
Done = TypeVar("Done")


def ahead(work: Callable[[Job], Done], jobs: Iterable[Job], threads: int) -> Iterator[Done]:
    """`map(work, jobs)` on threads, holding only a few results that have not been asked for yet."""
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Done]] = deque()
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def indexed_members(split: Split, shard: int) -> list[bytes]:
    """The encoded images of a shard, cut out by its index."""
    tar = split.shard_file(shard).read_bytes()
    places = (map(int, line.split()[1:3]) for line in split.index(shard))
    return [tar[offset : offset + size] for offset, size in places]


def decoded_batches(
    split: Split, rows: np.ndarray, batch_size: int, members: Callable[[int], list[bytes]], threads: int
) -> Iterator[np.ndarray]:
    """`rows` as arrays of `batch_size`. `members` gives the encoded images of a shard."""
    members = lru_cache(1)(members)

    def decode(encoded: list[bytes]) -> np.ndarray:
        try:
            if split.manifest.extension == "npy":
                return np.stack([np.load(io.BytesIO(data)) for data in encoded])
            pixels = [np.asarray(Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))) for data in encoded]
            return np.stack(pixels).reshape(-1, *split.shape)
        except (OSError, ValueError) as error:
            raise split.undecodable(error) from None

    stream = (members(shard)[position] for shard, positions in split.visits(rows) for position in positions)
    return ahead(decode, iter(lambda: list(islice(stream, batch_size)), []), threads)
