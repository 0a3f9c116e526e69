"""One split of packed data, as rows 0 … count-1 in the order of its shards."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pyarrow import ArrowInvalid, Table, parquet

from cfx_dist.config.run import DataFacts
from cfx_dist.data.manifest import Manifest
from cfx_dist.errors import UserError
from cfx_dist.storage import Location


@dataclass(frozen=True)
class Split:
    folder: Location
    manifest: Manifest
    name: str

    @staticmethod
    def open(folder: str | Location, name: str) -> "Split":
        location = Location.of(folder)
        return Split(location, Manifest.read(location), name)

    def __len__(self) -> int:
        return self.manifest.count(self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.manifest.shape)

    @property
    def facts(self) -> DataFacts:
        return DataFacts(self.shape, len(self))

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each shard, then the count."""
        return np.cumsum([0, *(shard.count for shard in self.manifest.splits[self.name])])

    @cached_property
    def labels(self) -> np.ndarray:
        """float32 [count, labels], in the manifest's order. NaN is unknown."""
        table = self._table([f"label:{label.name}" for label in self.manifest.labels])
        columns = [column.to_numpy() for column in table.columns]
        return np.array(columns, np.float32).reshape(len(columns), len(self)).T.copy()

    def names(self) -> list[str]:
        """What each image was called in the source."""
        return self._table(["name"])["name"].to_pylist()

    def _table(self, columns: list[str]) -> Table:
        try:
            with (self.folder / f"{self.name}.parquet").open() as stream:
                return parquet.read_table(stream, columns=columns, use_threads=False)
        except ArrowInvalid:
            raise self._damaged(f"{self.name}.parquet") from None

    def shard_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def visits(self, rows: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """`rows` as runs that stay inside one shard: the shard's number, and the positions in it."""
        shards = self.shard_of(rows)
        cuts = np.flatnonzero(np.diff(shards)) + 1
        runs = zip(np.split(shards, cuts), np.split(rows, cuts), strict=True)
        return [(int(shard[0]), run - self.starts[shard[0]]) for shard, run in runs if len(run)]

    def shard_file(self, number: int, suffix: str = ".tar") -> Path:
        """A shard or its index on this machine, fetched once if the data is remote."""
        shard = self.manifest.splits[self.name][number]
        path = (self.folder / f"{shard.name}{suffix}").local(version=shard.sha256)
        if not path.exists() or (suffix == ".tar" and path.stat().st_size != shard.size):
            raise self._damaged(f"{shard.name}{suffix}")
        return path

    def check(self) -> None:
        """Refuse data whose shards were lost or cut short, as by an interrupted copy."""
        for shard in self.manifest.splits[self.name]:
            if (self.folder / f"{shard.name}.tar").size() != shard.size:
                raise self._damaged(f"{shard.name}.tar")

    def undecodable(self, cause: object) -> UserError:
        return UserError(f"A {self.name} shard in {self.folder} is damaged ({cause}). Pack it again.")

    def _damaged(self, file: str) -> UserError:
        return UserError(f"{self.folder / file} is missing or differs from its manifest. Copy or pack it again.")
