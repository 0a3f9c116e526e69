"""Existing WebDataset tars. Members are read in place: none is extracted, and none is unpickled."""

import io
import json
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.console import progress
from cfx_dist.data.images import SUFFIXES
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import Catalog, make_rows, stamp
from cfx_dist.packing.samples import Encoded
from cfx_dist.packing.sources.csv_reader import TABLE_SUFFIXES
from cfx_dist.packing.sources.image_folder import read_paths
from cfx_dist.packing.sources.label_table import find_split_column, label_candidates, with_folder_label
from cfx_dist.packing.splitting import split_named_in
from cfx_dist.storage.disk import printable
from cfx_dist.storage.location import Location, is_stray

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
CLASS_MEMBERS = ("cls", "cls2", "class", "label")
READ_AHEAD = 1 << 16


@dataclass(frozen=True)
class Members(Encoded):
    tars: list[Location]
    places: np.ndarray  # int64 [N, 3]: which tar, the offset in it, and the size

    def take(self, positions: np.ndarray) -> Members:
        return Members(self.tars, self.places[positions])

    def encoded(self, position: int, name: str) -> bytes:
        number, offset, size = self.places[position].tolist()
        with self.tars[number].open() as stream:
            stream.seek(offset)
            return stream.read(size)


@dataclass
class _Entry:
    """The members that share a key."""

    images: dict[str, tarfile.TarInfo] = field(default_factory=dict)
    cells: dict[str, str] = field(default_factory=dict)


def read_tars(folder: Location, stats: dict[str, tuple[int, int]], settings: PackSettings) -> Catalog:
    """The tars that `stats` names in `folder`."""
    records, cells, places, imageless = [], [], [], 0
    for number, tar in enumerate(stats):
        for entry in _entries(folder / tar):
            imageless += not entry.images
            for name, member in entry.images.items():
                records.append((tar, name, stamp((*stats[tar], member.offset)), split_named_in(tar)))
                cells.append(entry.cells)
                places.append((number, member.offset_data, member.size))
        progress("Reading tars", number + 1, len(stats))
    if not records:
        raise UserError(f"There are no images in {folder / next(iter(stats))}. Check the path.")
    found = pd.DataFrame(records, columns=["tar", "member", "stamp", "split"])
    columns, paths = pd.DataFrame(cells, dtype=str).fillna(""), read_paths(found["member"], settings)
    split_column = find_split_column(columns, settings)
    splits = columns[split_column] if split_column else found["split"].mask(found["split"] == "", paths["split"])
    labels = label_candidates([column for column in columns.columns if column != split_column], settings)
    labels = with_folder_label(columns, labels, paths)
    return Catalog(
        Members([folder / tar for tar in stats], np.array(places)),
        make_rows(found["tar"] + "/" + found["member"], found["stamp"], split=splits),
        columns,
        labels,
        groups=paths["group"],
        notes=[f"Dropped {imageless:,} samples that have no image."] if imageless else [],
    )


def _entries(file: Location) -> Iterator[_Entry]:
    if file.suffix != ".tar":
        raise UserError(f"{file} is compressed, so its images cannot be read in a shuffled order. Run gunzip on it.")
    entries: dict[str, _Entry] = {}
    try:
        with io.BufferedReader(file.open(), READ_AHEAD) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:  # type: ignore[type-var]
            for member in tar:
                name = printable("/".join(part for part in re.split(r"[/\\]", member.name) if part.strip(".")))
                if member.isreg() and not is_stray(name):
                    _add(entries, name, member, tar, file)
    except (tarfile.TarError, OSError) as error:
        raise UserError(f"Cannot read {file} as an uncompressed tar: {error}. Copy or make it again.") from None
    yield from entries.values()


def _add(entries: dict[str, _Entry], name: str, member: tarfile.TarInfo, tar: tarfile.TarFile, file: Location) -> None:
    if name.lower().endswith(TABLE_SUFFIXES):
        raise UserError(f"{file} holds the table {name}, so it is not a WebDataset tar. Unpack it and give the folder.")
    folder, _, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    kind = extension.lower().rpartition(".")[2]
    if f".{kind}" not in SUFFIXES and kind not in ("json", *CLASS_MEMBERS):
        return
    entry = entries.setdefault(f"{folder}/{stem}", _Entry())
    if f".{kind}" in SUFFIXES:
        if entry.images:
            raise UserError(
                f"In {file}, {next(iter(entry.images))} and {name} are two images of one sample. "
                "Keep one image for each key, or unpack the tar and give the folder."
            )
        entry.images[name] = member
        return
    content = tar.extractfile(member)
    assert content is not None
    try:
        text = content.read().decode("utf-8-sig").strip()
        fields = json.loads(text) if kind == "json" else {"label": text}
    except ValueError as error:
        raise UserError(f"Cannot read {name} in {file}: {error}. Correct or remove that member.") from None
    entry.cells |= _flattened(fields, "" if isinstance(fields, dict) else "label")


def _flattened(value: object, name: str) -> dict[str, str]:
    """JSON as cells, with nested fields named as `outer.inner` and `list.0`."""
    if not isinstance(value, dict | list):
        return {name: "" if value is None else str(value)}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: cell for key, part in parts for k, cell in _flattened(part, f"{name}.{key}".lstrip(".")).items()}
