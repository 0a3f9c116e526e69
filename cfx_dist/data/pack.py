"""`cfx pack`: any source to shuffled, indexed WebDataset shards with a manifest."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from typing import Any, Literal

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.console import progress, say
from cfx_dist.data import output
from cfx_dist.data.catalog import MISSING, Catalog
from cfx_dist.data.duplicates import drop_copies, drop_repeated_rows
from cfx_dist.data.filters import apply_filter
from cfx_dist.data.intensity import Extent, choose_ranges, describe_ranges
from cfx_dist.data.labels import PREFIX, add_labels, label_columns
from cfx_dist.data.manifest import MANIFEST, SPLITS, Label, Manifest, PixelRanges
from cfx_dist.data.multilabel import spread_lists
from cfx_dist.data.patients import find_patients
from cfx_dist.data.pool import Mapper, local_pool
from cfx_dist.data.samples import Encoded
from cfx_dist.data.scan import MEASURED_IN_A_JOB, ScanJob, scan
from cfx_dist.data.shards import ColourFound, Receipt, ShardJob, join_regions, write_shard
from cfx_dist.data.sources import read_source
from cfx_dist.data.splits import assign_splits
from cfx_dist.data.summary import count_table
from cfx_dist.errors import UserError
from cfx_dist.locks import locked
from cfx_dist.storage import Location

SMALLEST_SHARD, LARGEST_SHARD = 32, 1000  # samples
SHARD_VALUES = 1 << 28  # pixels of a shard at most, since a worker holds one in memory
SHARDS_WANTED = 32  # fixed, so that the shards do not depend on the machine
LARGEST_PNG = 64
COLOUR_PROBES = 8
NAMED_AT_MOST = 20


def pack(
    source: str | os.PathLike[str] | Location,
    out: str | os.PathLike[str] | Location,
    settings: PackSettings = PackSettings(),  # noqa: B008 (settings are immutable)
    mapper: Mapper | None = None,
) -> Manifest | None:
    """Pack `source` into the folder `out` and return its manifest, or None after a dry run.

    `mapper(function, jobs)` yields the function's result for each job, in any order. The default uses every core.
    """
    out = Location.of(out)
    catalog = read_source(source, settings)
    with nullcontext(mapper) if mapper else local_pool() as mapper:
        try:
            labels, finding = _choose(catalog, settings, mapper)
        finally:
            for note in catalog.notes:
                say(note)
        if settings.dry_run:
            say(count_table(catalog.rows, labels, finding))
            say("Dry run: nothing was written, and identical files were not looked for.")
            return None
        with locked(out) as confirm_lock:
            return _pack(catalog, labels, finding, str(source), out, settings, mapper, confirm_lock)


def _pack(
    catalog: Catalog,
    labels: list[Label],
    finding: str | None,
    source: str,
    out: Location,
    settings: PackSettings,
    mapper: Mapper,
    confirm_lock: Callable[[], None],
) -> Manifest:
    rows = catalog.rows.sample(frac=1, random_state=np.random.default_rng([settings.seed, 1]))
    meaning = "".join(label.model_dump_json() for label in labels)
    version = output.claim(out, settings, _digest(source), lambda version: _digest(meaning, rows, version))
    if (before := output.readable_manifest(out)) and output.is_whole(out, before):
        say(f"{out} is already packed from this source with these settings.")
        return before
    if (out / MANIFEST).exists():
        say(f"Some files in {out} are damaged or missing, so they are written again.")

    ranges = None if version == 1 else catalog.pixel_ranges
    shape = _shape(catalog, rows, settings, ranges)
    plan = dict(_plan(rows, shape))
    receipts = _write_shards(catalog, plan, shape, ranges, out, settings, mapper)
    confirm_lock()
    packed = _write_tables(plan, receipts, out)
    shape = next(iter(receipts.values())).shape
    shards = [receipts[name].shard for name in plan if receipts[name].shard.count]
    tables = [name for name in out.files(recursive=False) if name.endswith((".parquet", ".regions.npz"))]
    manifest = Manifest(
        shape=list(shape),
        fit=settings.fit,
        pixel_ranges=ranges,
        extension=_extension(shape, settings),
        labels=labels,
        finding=finding,
        splits={split: [shard for shard in shards if shard.name.startswith(split)] for split in SPLITS},
        files={name: (out / name).sha256() for name in tables if name.partition(".")[0] in SPLITS},
    )
    output.finish(out, manifest)
    if before and before.fingerprint() != manifest.fingerprint():
        say("The new shards are not byte for byte the old ones, so runs that were trained on those will refuse them.")
    say(count_table(packed, labels, finding))
    form = f"{shape[0]}×{shape[1]} {'grey' if shape[2] == 1 else 'colour'} images" if shape[1:] else "vectors"
    say(f"Packed {len(packed):,} {form} ({manifest.extension}) into {out}")
    return manifest


def _choose(catalog: Catalog, settings: PackSettings, mapper: Mapper) -> tuple[list[Label], str | None]:
    """Settle which samples are packed, with which labels, in which split."""
    spread_lists(catalog, settings)
    for condition in settings.where:
        apply_filter(catalog, condition)
    missing = catalog.rows["stamp"] == MISSING
    if missing.any():
        first = catalog.rows["name"][missing].iloc[0]
        problem = f"{missing.sum():,} of the table's {len(missing):,} images were not found, such as {first}."
        if settings.skip_damaged and not missing.all():
            catalog.keep(~missing, f"the image was not found, such as {first}")
        elif settings.dry_run:
            catalog.notes.append(f"{problem} They are counted below, but packing would stop.")
        else:
            raise UserError(f"{problem} Name their folder with --images, or leave them out with --skip-damaged.")
    find_patients(catalog, settings)
    labels, finding = add_labels(catalog, settings)
    drop_repeated_rows(catalog)
    if isinstance(catalog.samples, Encoded) and not settings.dry_run:
        _scan(catalog, catalog.samples, settings, mapper)
    catalog.notes += describe_ranges(catalog.pixel_ranges)
    if "content" in catalog.rows and len(catalog.shape or ()) != 1:  # Equal vectors may well be different samples.
        drop_copies(catalog)
    strata = np.zeros(len(catalog.rows), int)
    if any(label.name == finding and label.kind != "value" for label in labels):
        strata = catalog.rows[f"{PREFIX}{finding}"].fillna(-1).to_numpy(int) + 1
    assign_splits(catalog, strata, settings)
    return labels, finding


def _results(mapper: Mapper, function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
    """Jobs return a user's mistake, which is raised here. Closing this ends the jobs under way."""
    results = iter(mapper(function, jobs))
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        getattr(results, "close", lambda: None)()


def _scan(catalog: Catalog, samples: Encoded, settings: PackSettings, mapper: Mapper) -> None:
    """Give `catalog` each file's content hash, and the pixel ranges."""
    rows, hashes, done = catalog.rows, np.zeros(len(catalog.rows), np.uint64), 0
    extents: list[Extent] = []
    size = min(max(math.ceil(len(rows) / SHARDS_WANTED), MEASURED_IN_A_JOB), LARGEST_SHARD)
    parts = ((start, rows.iloc[start : start + size]) for start in range(0, len(rows), size))
    jobs = (ScanJob(start, samples.take(part.index.to_numpy()), part["name"].tolist()) for start, part in parts)
    with closing(_results(mapper, scan, jobs)) as results:  # type: ignore[type-var]
        for found in results:
            hashes[found.start : found.start + size] = found.hashes
            extents, done = extents + found.extents, done + len(found.hashes)
            progress("Reading the files", done, len(rows))
    catalog.rows = rows.assign(content=hashes)
    catalog.pixel_ranges = choose_ranges(extents, settings.pixel_range or ())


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


def _extension(shape: tuple[int, ...], settings: PackSettings) -> Literal["jpg", "png", "npy"]:
    if len(shape) == 1:
        return "npy"
    if settings.codec != "auto":
        return settings.codec
    return "png" if max(shape[:2]) <= LARGEST_PNG else "jpg"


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
) -> dict[str, Receipt]:
    """Write the shards that `out` still lacks."""
    columns = label_columns(catalog.rows)
    digests = {name: _digest(repr((columns, ranges)), rows) for name, rows in plan.items()}
    kept = output.intact_shards(out, digests, {name: len(rows) for name, rows in plan.items()})
    earlier = [
        receipt
        for name, receipt in (kept | output.finished_shards(out)).items()
        if receipt.digest == digests.get(name) and (settings.skip_damaged or not receipt.skipped)
    ]
    shape = max([shape, *(receipt.shape for receipt in earlier)])
    receipts = {receipt.shard.name: receipt for receipt in earlier if receipt.shape == shape}
    if receipts:
        say(f"Resuming: {len(receipts):,} of {len(plan):,} shards are already written.")
    waiting = [name for name in plan if name not in receipts]
    colour: list[str] = []
    jobs = (
        ShardJob(
            out=out,
            name=name,
            digest=digests[name],
            samples=catalog.samples.take(plan[name].index.to_numpy()),
            names=plan[name]["name"].tolist(),
            label_names=[column.removeprefix(PREFIX) for column in columns],
            labels=plan[name][columns].to_numpy(np.float32),
            shape=shape,
            fit=settings.fit,
            pixel_ranges=ranges,
            extension=_extension(shape, settings),
            stop_at_colour=settings.channels == "auto",
            skip_damaged=settings.skip_damaged,
        )
        for name in waiting
        if not colour  # Jobs under way run to their end, so that none writes a grey shard over a colour one.
    )
    done = sum(len(plan[name]) for name in receipts)
    progress("Packing", done, len(catalog.rows))
    with closing(_results(mapper, write_shard, jobs)) as results:  # type: ignore[type-var]
        for result in results:
            if isinstance(result, ColourFound):
                colour.append(result.name)
            else:
                receipts[result.shard.name] = result
                done += len(plan[result.shard.name])
                progress("Packing", done, len(catalog.rows))
    if colour:
        say(_colour_note(min(colour)))
        return _write_shards(catalog, plan, (*shape[:2], 3), ranges, out, settings, mapper)
    return receipts


def _write_tables(plan: dict[str, pd.DataFrame], receipts: dict[str, Receipt], out: Location) -> pd.DataFrame:
    """Write each split's names and labels, and any true regions. Returns the rows that were packed."""
    reasons = [reason for name in plan for reason in receipts[name].skipped.values()]
    if reasons:
        (out / "skipped.txt").write("".join(f"{reason}\n" for reason in reasons))
        say("\n  ".join([f"Dropped {len(reasons):,} damaged images (see skipped.txt):", *reasons[:NAMED_AT_MOST]]))
    else:
        (out / "skipped.txt").delete()
    packed = pd.concat(rows.drop(rows.index[list(receipts[name].skipped)]) for name, rows in plan.items())
    for split in SPLITS:
        rows = packed[packed["split"] == split]
        if rows.empty:
            raise UserError(f"Every image of the {split} split is damaged. Replace or remove them, and run this again.")
        (out / f"{split}.parquet").write(rows[["name", *label_columns(rows)]].to_parquet(index=False))
        own = [receipts[name] for name in plan if name.startswith(split)]
        if all(receipt.regions for receipt in own):  # which a shard that was kept in mending lacks
            join_regions(out, split, own)
    return packed
