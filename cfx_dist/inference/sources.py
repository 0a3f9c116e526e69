"""What `cfx explain` reads: files, folders or packed data, cut into chunks that can be done in any order."""

import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cfx_dist.data.decoding import decoded_batches, indexed_members
from cfx_dist.data.images import is_image, read_image
from cfx_dist.data.manifest import MANIFEST
from cfx_dist.data.split import Split
from cfx_dist.errors import UserError
from cfx_dist.storage import Location

FILES_PER_CHUNK = 128


@dataclass(frozen=True)
class Chunk:
    number: int
    root: Location
    names: list[str]
    split: str | None = None  # with this, `root` is packed data and the chunk is its shard `number`

    def file_name(self, position: int) -> str:
        """What to call an image's pictures. Names in packed data came from a table or a tar, and may lead anywhere."""
        return f"{self.split}-{self.number:05}/{position:04}" if self.split else self.names[position]

    def images(self, shrink_towards: int | None) -> Iterator[np.ndarray | UserError]:
        if self.split:
            split = Split.open(self.root, self.split)
            rows = np.arange(*split.starts[self.number : self.number + 2])
            for batch in decoded_batches(split, rows, 64, lambda shard: indexed_members(split, shard), 1):
                yield from batch
            return
        for name in self.names:
            try:
                yield read_image((self.root / name).read(), name, shrink_towards=shrink_towards)
            except UserError as error:
                yield error


def find_chunks(inputs: Sequence[Location], split: str, out: Location) -> tuple[list[Chunk], str]:
    """The chunks, and a fingerprint of their contents."""
    for place in inputs:
        if not place.exists():
            raise UserError(f"INPUT {place} does not exist. Give images, a folder of them, or packed data.")
    if len(inputs) == 1 and inputs[0].is_dir() and (inputs[0] / MANIFEST).exists():
        packed = Split.open(inputs[0], split)
        packed.check()
        names, spans = packed.names(), zip(packed.starts, packed.starts[1:], strict=False)
        chunks = [Chunk(number, inputs[0], names[start:end], split) for number, (start, end) in enumerate(spans)]
        return chunks, packed.manifest.fingerprint()

    if len({place.root for place in inputs}) > 1:
        raise UserError("INPUT mixes several storages. Explain the images of each one separately.")
    folders = [place.path if place.is_dir() else place.parent.path for place in inputs]
    root = Location(inputs[0].root, posixpath.commonpath(folders), inputs[0].query)
    stamps: dict[str, object] = {}
    for place in inputs:
        if not place.is_dir():
            stamps[posixpath.relpath(place.path, root.path)] = place.size()
            continue
        for name, stamp in place.stats().items():
            file = place / name
            if not (file.root == out.root and file.path.startswith(f"{out.path}/")) and is_image(place, name):
                stamps[file.path[len(root.path) :].lstrip("/")] = stamp
    if not stamps:
        raise UserError(f"INPUT {inputs[0]} holds no image. JPEG, PNG, TIFF, BMP, WebP and DICOM are read.")
    names = sorted(stamps)
    starts = range(0, len(names), FILES_PER_CHUNK)
    chunks = [Chunk(number, root, names[start : start + FILES_PER_CHUNK]) for number, start in enumerate(starts)]
    return chunks, hashlib.sha256(repr(sorted(stamps.items())).encode(errors="replace")).hexdigest()
