"""What `cfx explain` reads: files, folders or packed data, cut into chunks that can be done in any order."""

import posixpath
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cfx_dist import console
from cfx_dist.data.dataset import Split, decoded_batches, indexed_members
from cfx_dist.data.discovery import READERS, find_images
from cfx_dist.data.images import FORMAT_NAMES, measure_image, read_image
from cfx_dist.data.intensity import PixelStats
from cfx_dist.data.manifest import MANIFEST, PixelRanges
from cfx_dist.errors import UserError
from cfx_dist.parallel import prefetch_map
from cfx_dist.storage.checksums import sha256
from cfx_dist.storage.location import Location
from cfx_dist.storage.output_folders import EXPLAIN_RECORD, PACK_RECORD, is_folder_record

FILES_PER_CHUNK = 128
FILES_MEASURED, DEEP_FILES_MEASURED = 256, 32


@dataclass(frozen=True)
class Chunk:
    root: Location
    names: list[str]
    pixel_ranges: PixelRanges | None = field(default=None, kw_only=True)

    def key(self, position: int) -> str:
        """What an image is known by in the output folder."""
        return self.names[position]

    def content(self, position: int) -> str:
        """A SHA-256 that changes when the image does."""
        return (self.root / self.names[position]).sha256()

    def without(self, keys: Container[str]) -> Chunk:
        return replace(self, names=[name for name in self.names if name not in keys])

    def images(self, size: int | None) -> Iterator[tuple[str, np.ndarray | UserError]]:
        """Each image's `content` and its pixels. With `size`, it is about to be shrunk to that."""
        for name in self.names:
            try:
                data = (self.root / name).read()
                yield sha256(data), read_image(data, name, self.pixel_ranges, size)
            except UserError as error:
                yield "", error


@dataclass(frozen=True)
class PackedChunk(Chunk):
    """Samples of one shard. Their names came from a table or a tar and may lead anywhere, so their keys are numbers."""

    split: str
    shard: int
    shard_sha256: str
    places: list[int]  # in the shard

    def key(self, position: int) -> str:
        return f"{self.split}-{self.shard:05}/{self.places[position]:04}"

    def content(self, position: int) -> str:
        return self.shard_sha256

    def without(self, keys: Container[str]) -> Chunk:
        kept = [position for position in range(len(self.names)) if self.key(position) not in keys]
        return replace(self, names=[self.names[n] for n in kept], places=[self.places[n] for n in kept])

    def images(self, size: int | None) -> Iterator[tuple[str, np.ndarray | UserError]]:
        split = Split.open(self.root, self.split)
        rows = split.starts[self.shard] + np.array(self.places)
        for batch in decoded_batches(split, rows, 64, lambda shard: indexed_members(split, shard), 1):
            yield from ((self.shard_sha256, image) for image in batch)


@dataclass(frozen=True)
class Inputs:
    chunks: list[Chunk]
    packed: Split | None
    listing: str  # a digest of the names, sizes and dates, by which a request of version 1 knew them

    def pixel_stats(self) -> list[PixelStats]:
        """Those of some images whose values need a range."""
        names = [] if self.packed else [name for chunk in self.chunks for name in chunk.names]
        names = [name for name in names if not name.lower().endswith((".jpg", ".jpeg"))]
        root = self.chunks[0].root
        found: list[PixelStats] = []

        def read(name: str) -> tuple[bytes, str]:
            return (root / name).read() if (root / name).exists() else b"", name

        some = np.random.default_rng(0).permutation(len(names))[:FILES_MEASURED]
        for content, name in prefetch_map(read, (names[number] for number in some), 1 if root.is_local else READERS):
            found += filter(None, [measure_image(content, name)])
            if len(found) == DEEP_FILES_MEASURED:
                break
        return found


def find_inputs(places: Sequence[Location], split: str) -> Inputs:
    for place in places:
        if not place.exists():
            raise UserError(f"INPUT {place} does not exist. Give images, a folder of them, or packed data.")
    if len(places) == 1 and places[0].is_dir() and _is_packed(places[0]):
        return _packed(Split.open(places[0], split))
    if len({place.root for place in places}) > 1:
        raise UserError("INPUT mixes several storages. Explain the images of each one separately.")
    folders = [place.path if place.is_dir() else place.parent.path for place in places]
    root = Location(places[0].root, posixpath.commonpath(folders), places[0].query)
    stamps: dict[str, object] = {}
    for place in places:
        if not place.is_dir():
            stamps[posixpath.relpath(place.path, root.path)] = place.size()
        elif (place / EXPLAIN_RECORD.file).exists() and is_folder_record(place / EXPLAIN_RECORD.file):
            console.say(f"Left out {place}, which `cfx explain` wrote. To explain those, give its counterfactuals/.")
        else:
            images, notes = find_images(place, place.stats())
            stamps |= {(place / name).path[len(root.path) :].lstrip("/"): stamp for name, stamp in images.items()}
            for note in notes:
                console.say(note)
    if not stamps:
        raise UserError(f"INPUT {places[0]} holds no image. Give {FORMAT_NAMES} files.")
    names = sorted(stamps)
    chunks = [Chunk(root, names[start : start + FILES_PER_CHUNK]) for start in range(0, len(names), FILES_PER_CHUNK)]
    return Inputs(chunks, None, sha256(repr(sorted(stamps.items())).encode()))


def _is_packed(folder: Location) -> bool:
    """One of these may be lost, and a folder of images may have one of its own."""
    return sum((folder / name).exists() for name in (MANIFEST, PACK_RECORD.file, "train.parquet")) > 1


def _packed(split: Split) -> Inputs:
    split.check()
    names, shards = split.names(), split.manifest.splits[split.name]
    chunks: list[Chunk] = [
        PackedChunk(split.folder, names[start : start + s.count], split.name, number, s.sha256, list(range(s.count)))
        for number, (start, s) in enumerate(zip(split.starts, shards, strict=False))
    ]
    return Inputs(chunks, split, split.manifest.fingerprint())
