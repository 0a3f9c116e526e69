"""`cfx pack`: any source to shuffled, indexed WebDataset shards with a manifest."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.console import progress, say
from cfx_dist.data.manifest import MANIFEST, SPLITS, Manifest, PixelRanges
from cfx_dist.errors import UserError
from cfx_dist.packing import resume
from cfx_dist.packing.catalog import Catalog
from cfx_dist.packing.labels import PREFIX, label_columns
from cfx_dist.packing.samples import MASK
from cfx_dist.packing.selection import count_table, select_samples
from cfx_dist.packing.sources.detect import read_source
from cfx_dist.packing.writer import (
    LARGEST_SHARD,
    SHARD_VALUES,
    SHARDS_WANTED,
    SMALLEST_SHARD,
    ShardJob,
    ShardRecord,
    join_regions,
    write_shard,
)
from cfx_dist.parallel import Mapper, map_on_processes
from cfx_dist.storage.location import Location
from cfx_dist.storage.output_folders import locked

COLOUR_PROBES = 8
NAMED_AT_MOST = 20


def pack(
    source: str | os.PathLike[str] | Location,
    out: str | os.PathLike[str] | Location,
    settings: PackSettings = PackSettings(),
    mapper: Mapper = map_on_processes,
) -> Manifest | None:
    """Pack `source` into the folder `out` and return its manifest, or None after a dry run."""
    out = Location.of(out)
    catalog = read_source(source, settings)
    try:
        select_samples(catalog, settings, mapper)
    finally:
        for note in catalog.notes:
            say(note)
    if settings.dry_run:
        say(count_table(catalog.rows, catalog.labels, catalog.finding))
        say("Dry run: nothing was written, and identical files were not looked for.")
        return None
    with locked(out) as confirm_lock:
        return _pack(catalog, str(source), out, settings, mapper, confirm_lock)


def _pack(
    catalog: Catalog, source: str, out: Location, settings: PackSettings, mapper: Mapper, confirm: Callable[[], None]
) -> Manifest:
    rows = catalog.rows.sample(frac=1, random_state=np.random.default_rng([settings.seed, 1]))
    meaning = "".join(label.model_dump_json() for label in catalog.labels)
    version = resume.claim(out, settings, _digest(source), lambda version: _digest(meaning, rows, version))
    if (before := resume.readable_manifest(out)) and resume.is_complete(out, before):
        say(f"{out} is already packed from this source with these settings.")
        return before
    if (out / MANIFEST).exists():
        say(f"Some files in {out} are damaged or missing, so they are written again.")

    ranges = None if version == 1 else catalog.pixel_ranges
    shape = _shape(catalog, rows, settings, ranges)
    plan = dict(_plan(rows, shape))
    records = _write_shards(catalog, plan, shape, ranges, out, settings, mapper)
    confirm()
    packed = _write_tables(plan, records, out)
    shape = next(iter(records.values())).shape
    shards = [records[name].shard for name in plan if records[name].shard.count]
    tables = [name for name in out.files(recursive=False) if name.endswith((".parquet", ".regions.npz"))]
    manifest = Manifest(
        shape=list(shape),
        fit=settings.fit,
        pixel_ranges=ranges,
        extension=settings.extension(shape),
        labels=catalog.labels,
        finding=catalog.finding,
        splits={split: [shard for shard in shards if shard.name.startswith(split)] for split in SPLITS},
        files={name: (out / name).sha256() for name in tables if name.partition(".")[0] in SPLITS},
    )
    resume.finish(out, manifest)
    if before and before.fingerprint() != manifest.fingerprint():
        say("The new shards are not byte for byte the old ones, so runs that were trained on those will refuse them.")
    say(count_table(packed, catalog.labels, catalog.finding))
    form = f"{shape[0]}×{shape[1]} {'grey' if shape[2] == 1 else 'colour'} images" if shape[1:] else "vectors"
    say(f"Packed {len(packed):,} {form} ({manifest.extension}) into {out}")
    return manifest


def _digest(text: str, rows: pd.DataFrame | None = None, version: int = 2) -> str:
    """Version 1 knew a file by its size and date, and later ones know it by its content."""
    digest = hashlib.sha256(text.encode(errors="replace"))
    if rows is not None:
        known = rows.drop(columns=["patient", "content" if version == 1 else "stamp"], errors="ignore")
        digest.update(pd.util.hash_pandas_object(known, index=False).to_numpy().tobytes())
    return digest.hexdigest()


def _shape(catalog: Catalog, rows: pd.DataFrame, settings: PackSettings, ranges: PixelRanges | None) -> tuple[int, ...]:
    """The packed shape. Under `auto`, one channel is a guess from a few images, which every shard then checks."""
    if catalog.shape is not None and len(catalog.shape) == 1:
        return catalog.shape
    sides = settings.sides(catalog.shape)
    if settings.channels != "auto":
        return (*sides, 1 if settings.channels == "grey" else 3)
    probes = catalog.samples.take(rows.index[:COLOUR_PROBES].to_numpy())
    for position, name in enumerate(rows["name"].iloc[:COLOUR_PROBES]):
        with suppress(UserError):
            if probes.read(position, name, max(sides), ranges).values.shape[2] == 3:
                say(_colour_note(name))
                return (*sides, 3)
    return (*sides, 1)


def _colour_note(name: str) -> str:
    return f"{name} has colour, so every image is packed in colour. For grey, use --channels grey."


def _plan(rows: pd.DataFrame, shape: tuple[int, ...]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each shard's name and rows. A split's shards differ by one sample at most."""
    size = min(max(len(rows) / SHARDS_WANTED, SMALLEST_SHARD), LARGEST_SHARD, SHARD_VALUES / math.prod(shape[:2]))
    for split in SPLITS:
        members = rows[rows["split"] == split]
        for number, part in enumerate(np.array_split(np.arange(len(members)), math.ceil(len(members) / size))):
            yield f"{split}-{number:05d}", members.iloc[part]


def _write_shards(
    catalog: Catalog,
    plan: dict[str, pd.DataFrame],
    shape: tuple[int, ...],
    ranges: PixelRanges | None,
    out: Location,
    settings: PackSettings,
    mapper: Mapper,
) -> dict[str, ShardRecord]:
    """Write the shards that `out` still lacks."""
    columns = label_columns(catalog.rows)
    digests = {name: _digest(repr((columns, ranges)), rows) for name, rows in plan.items()}
    kept = resume.intact_shards(out, digests, {name: len(rows) for name, rows in plan.items()})
    earlier = [
        record
        for name, record in (kept | resume.finished_shards(out)).items()
        if record.digest == digests.get(name) and (settings.skip_damaged or not record.skipped)
    ]
    shape = max([shape, *(record.shape for record in earlier)])
    records = {record.shard.name: record for record in earlier if record.shape == shape}
    if records:
        say(f"Resuming: {len(records):,} of {len(plan):,} shards are already written.")
    waiting = [name for name in plan if name not in records]
    colour: list[str] = []
    jobs = (
        ShardJob(
            out=out,
            name=name,
            digest=digests[name],
            samples=catalog.samples.take(plan[name].index.to_numpy()),
            names=plan[name]["name"].tolist(),
            masks=plan[name][MASK].tolist() if settings.masks else [],
            label_names=[column.removeprefix(PREFIX) for column in columns],
            labels=plan[name][columns].to_numpy(np.float32),
            shape=shape,
            pixel_ranges=ranges,
            settings=settings,
        )
        for name in waiting
        if not colour  # Jobs under way run to their end, so that none writes a grey shard over a colour one.
    )
    done = sum(len(plan[name]) for name in records)
    progress("Packing", done, len(catalog.rows))
    for result in mapper(write_shard, jobs):
        if isinstance(result, str):
            colour.append(result)
        else:
            records[result.shard.name] = result
            done += len(plan[result.shard.name])
            progress("Packing", done, len(catalog.rows))
    if colour:
        say(_colour_note(min(colour)))
        return _write_shards(catalog, plan, (*shape[:2], 3), ranges, out, settings, mapper)
    return records


def _write_tables(plan: dict[str, pd.DataFrame], records: dict[str, ShardRecord], out: Location) -> pd.DataFrame:
    """Write each split's names and labels, and any masks. Returns the rows that were packed."""
    reasons = [reason for name in plan for reason in records[name].skipped.values()]
    if reasons:
        (out / "skipped.txt").write("".join(f"{reason}\n" for reason in reasons))
        say("\n  ".join([f"Dropped {len(reasons):,} damaged images (see skipped.txt):", *reasons[:NAMED_AT_MOST]]))
    else:
        (out / "skipped.txt").delete()
    packed = pd.concat(rows.drop(rows.index[list(records[name].skipped)]) for name, rows in plan.items())
    for split in SPLITS:
        rows = packed[packed["split"] == split]
        if rows.empty:
            raise UserError(f"Every image of the {split} split is damaged. Replace or remove them, and run this again.")
        (out / f"{split}.parquet").write(rows[["name", *label_columns(rows)]].to_parquet(index=False))
        own = [records[name] for name in plan if name.startswith(split)]
        if all(record.regions for record in own):  # which a shard that was kept in mending lacks
            join_regions(out, split, own)
    return packed
