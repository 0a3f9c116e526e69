"""One split of packed data, as rows 0 … count-1 in the order of its shards, and decoding them. Needs no torch."""

import io
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import batched
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image
from pyarrow import ArrowException, BufferReader, Table, parquet

from cfx_dist.config.run import DataInfo
from cfx_dist.data.manifest import REPACK, Manifest
from cfx_dist.errors import DamagedFileError, UserError, suggest
from cfx_dist.parallel import prefetch_map
from cfx_dist.storage import disk
from cfx_dist.storage.checksums import sha256
from cfx_dist.storage.location import Location

VERSION = "v1.2"
_NAME, _SIZE = slice(0, 100), slice(124, 135)  # in a tar header


@dataclass(frozen=True)
class Split:
    folder: Location
    manifest: Manifest
    name: str

    @staticmethod
    def open(folder: str | Location, name: str) -> Split:
        location = Location.of(folder)
        return Split(location, Manifest.read(location), name)

    def __len__(self) -> int:
        return self.manifest.count(self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.manifest.shape)

    @property
    def info(self) -> DataInfo:
        return DataInfo(self.shape, len(self))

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

    def regions(self, name: str, rows: np.ndarray) -> np.ndarray:
        """bool [rows, H, W]: the masks that were packed under `name`."""
        bits, sides = self.region_bits(name, rows.max(initial=-1) + 1)[rows], self.shape[:2]
        return np.unpackbits(bits, 1, sides[0] * sides[1]).reshape(-1, *sides).view(bool)

    def region_bits(self, name: str, count: int) -> np.ndarray:
        """The first `count` of them, with eight pixels to a byte."""
        file, pixels = self.folder / f"{self.name}.regions.npz", self.shape[0] * self.shape[1]
        if file.name not in self.manifest.files and not file.exists():
            raise UserError(
                f"region={name} is no file, and {self.folder} has no masks. Pack it with --masks, or check the path."
            )
        content = file.read() if file.exists() else b""
        if self.manifest.files.get(file.name) not in (None, sha256(content)):
            raise DamagedFileError(file, REPACK)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if name not in (names := [member.removesuffix(".npy") for member in archive.namelist()]):
                raise UserError(f"region={name} is neither a file nor a packed mask. {suggest(name, names)}")
            with archive.open(f"{name}.npy") as member:
                np.lib.format.read_magic(member), np.lib.format.read_array_header_1_0(member)
                masks = [np.packbits(np.frombuffer(member.read(pixels), bool)) for _ in range(count)]
        return np.array(masks, np.uint8).reshape(count, -(-pixels // 8))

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

    def decode(encoded: tuple[bytes, ...]) -> np.ndarray:
        try:
            if split.manifest.extension == "npy":
                return np.stack([np.load(io.BytesIO(data)) for data in encoded])
            pixels = [np.asarray(Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))) for data in encoded]
            return np.stack(pixels).reshape(-1, *split.shape)
        except (OSError, ValueError) as error:
            raise split.undecodable(error) from None

    stream = (members(shard)[position] for shard, positions in split.visits(rows) for position in positions)
    return prefetch_map(decode, batched(stream, batch_size, strict=False), threads)


def index_lines(tar: IO[bytes]) -> list[str]:
    """A line for each sample: `extension offset size filename` of its image, and then of its labels."""
    entries, offset = [], 0
    while any(header := tar.read(tarfile.BLOCKSIZE)):
        name, size = header[_NAME].rstrip(b"\0").decode(), int(header[_SIZE], 8)
        entries.append(f"{name.rpartition('.')[2]} {offset + tarfile.BLOCKSIZE} {size} {name}")
        offset = tar.seek(size + -size % tarfile.BLOCKSIZE, io.SEEK_CUR)
    return [f"{image} {labels}" for image, labels in zip(entries[::2], entries[1::2], strict=True)]


def index_file(lines: list[str]) -> str:
    return "\n".join([f"{VERSION} {len(lines)}", *lines, ""])
