"""One split of packed data, as rows 0 … count-1 in the order of its shards."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from pyarrow import ArrowException, BufferReader, Table, parquet

from cfx_dist import disk
from cfx_dist.checksums import sha256
from cfx_dist.config.run import DataFacts
from cfx_dist.data.index import index_lines
from cfx_dist.data.manifest import REPACK, Manifest
from cfx_dist.errors import DamagedFileError, UserError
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
        columns = [column.to_numpy() for column in self._table().columns[1:]]
        return np.array(columns, np.float32).reshape(len(columns), len(self)).T.copy()

    def names(self) -> list[str]:
        """What each image was called in the source."""
        return self._table()["name"].to_pylist()

    def _table(self) -> Table:
        file = self.folder / f"{self.name}.parquet"
        content, columns = file.read() if file.exists() else b"", [f"label:{x.name}" for x in self.manifest.labels]
        with suppress(ArrowException, OSError, KeyError, ValueError):
            if self.manifest.files.get(file.name) in (None, sha256(content)):
                table = parquet.ParquetFile(BufferReader(content)).read(use_threads=False).select(["name", *columns])
                table.validate(full=True)
                if len(table) == len(self):
                    return table
        raise DamagedFileError(file, REPACK)

    def shard_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def visits(self, rows: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """`rows` as runs that stay inside one shard: the shard's number, and the positions in it."""
        shards = self.shard_of(rows)
        cuts = np.flatnonzero(np.diff(shards)) + 1
        runs = zip(np.split(shards, cuts), np.split(rows, cuts), strict=True)
        return [(int(shard[0]), run - self.starts[shard[0]]) for shard, run in runs if len(run)]

    def shard_file(self, number: int) -> Path:
        """A shard on this machine, fetched once if the data is remote, and checked against its SHA-256."""
        shard = self.manifest.splits[self.name][number]
        file = self.folder / f"{shard.name}.tar"
        path = file.local(version=shard.sha256)
        if not path.exists() or disk.sha256_of(path) != shard.sha256:
            if not file.is_local:
                path.unlink(missing_ok=True)  # so that the mended shard is fetched
            raise DamagedFileError(file, REPACK)
        return path

    def index(self, number: int) -> list[str]:
        """A shard's index, from the checked shard itself. The `.idx` beside it is for other programs."""
        return _index(*disk.version(self.shard_file(number)))

    def check(self) -> None:
        """Refuse at once data whose shards were lost or cut short, as by an interrupted copy."""
        for shard in self.manifest.splits[self.name]:
            if (file := self.folder / f"{shard.name}.tar").size() != shard.size:
                raise DamagedFileError(file, REPACK)

    def undecodable(self, cause: object) -> UserError:
        return UserError(f"An image in a {self.name} shard of {self.folder} cannot be decoded ({cause}). {REPACK}")


@lru_cache(512)
def _index(path: Path, *_: int) -> list[str]:
    with path.open("rb", buffering=0) as tar:
        return index_lines(tar)
