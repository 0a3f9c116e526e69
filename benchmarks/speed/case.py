"""The files, shards and models that one size is timed on, and the clock."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from cfx_dist.config.pack import PackSettings
from cfx_dist.packing.pipeline import pack
from cfx_dist.packing.sources.phantom import draw
from cfx_dist.parallel import usable_cores

CORES = usable_cores()
DISTINCT = 200


@dataclass
class Case:
    out: Path
    side: int
    channels: int
    count: int
    seconds: float

    @property
    def folder(self):
        return self.out / f"{self.side}x{self.channels}-{self.count}"

    @property
    def shape(self):
        return self.side, self.side, self.channels

    @cached_property
    def files(self):
        """JPEGs of the packed size, in a folder for each class. One class is darker, so any classifier soon works."""
        files = [self.folder / "files" / ("clear", "fluid")[n % 2] / f"{n}.jpg" for n in range(self.count)]
        rng = np.random.default_rng(0)
        for number, file in enumerate(files if not files[-1].exists() else []):
            file.parent.mkdir(parents=True, exist_ok=True)
            if number >= DISTINCT:
                file.write_bytes(files[number % DISTINCT].read_bytes())
                continue
            image = draw(rng, self.side, effusion=bool(number % 2), tag=False).values * (1, 0.6)[number % 2]
            pixels = image[..., 0] if self.channels == 1 else image * [1, 0.8, 0.6]
            Image.fromarray(pixels.astype(np.uint8)).save(file, quality=95)
        return files

    @cached_property
    def shards(self):
        pack(self.files[0].parent.parent, self.folder / "shards", PackSettings(size=str(self.side)))
        return self.folder / "shards"

    def rate(self, work, warm_up=True):
        """Images a second. `work` returns how many it did."""
        if warm_up:
            work()
        done, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < self.seconds:
            done += work()
        return done / elapsed
