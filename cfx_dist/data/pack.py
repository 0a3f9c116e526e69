"""`cfx pack`: any source to shuffled, indexed WebDataset shards with a manifest."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.console import progress, say
from cfx_dist.data import output
from cfx_dist.data.catalog import MISSING, Catalog
from cfx_dist.data.filters import apply_filter
from cfx_dist.data.labels import PREFIX, add_labels
from cfx_dist.data.manifest import SPLITS, Label, Manifest
from cfx_dist.data.patients import find_patients
from cfx_dist.data.pool import Mapper, local_map
from cfx_dist.data.shards import ColourFound, Receipt, ShardJob, join_regions, write_shard
from cfx_dist.data.sources import read_source
from cfx_dist.data.splits import assign_splits
from cfx_dist.data.summary import count_table
from cfx_dist.errors import UserError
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
    try:
        labels, finding = _choose(catalog, settings)
    finally:
        for note in catalog.notes:
            say(note)
    if settings.dry_run:
        say(count_table(catalog.rows, labels, finding))
        say("Dry run: nothing was written.")
        return None

    rows = catalog.rows.sample(frac=1, random_state=np.random.default_rng([settings.seed, 1]))
    meaning = "".join(label.model_dump_json() for label in labels)
    if done := output.claim(out, settings, _digest(str(source)), _digest(meaning, rows)):
        say(f"{out} is already packed from this source with these settings.")
        return done

    shape = _shape(catalog, rows, settings)
    plan = dict(_plan(rows, shape))
    receipts = _write_shards(catalog, plan, shape, out, settings, mapper or local_map)
    packed = _write_tables(plan, receipts, out)
    shape = next(iter(receipts.values())).shape
    shards = [receipts[name].shard for name in plan if receipts[name].shard.count]
    manifest = Manifest(
        shape=list(shape),
        fit=settings.fit,
        extension=_extension(shape, settings),
        labels=labels,
        finding=finding,
        splits={split: [shard for shard in shards if shard.name.startswith(split)] for split in SPLITS},
    )
    output.finish(out, manifest)
    say(count_table(packed, labels, finding))
    form = f"{shape[0]}×{shape[1]} {'grey' if shape[2] == 1 else 'colour'} images" if shape[1:] else "vectors"
    say(f"Packed {len(packed):,} {form} ({manifest.extension}) into {out}")
    return manifest


def _choose(catalog: Catalog, settings: PackSettings) -> tuple[list[Label], str | None]:
    """Settle which samples are packed, with which labels, in which split."""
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
    strata = np.zeros(len(catalog.rows), int)
    if any(label.name == finding and label.kind != "value" for label in labels):
        strata = catalog.rows[f"{PREFIX}{finding}"].fillna(-1).to_numpy(int) + 1
    assign_splits(catalog, strata, settings)
    return labels, finding


def _digest(text: str, rows: pd.DataFrame | None = None) -> str:
    digest = hashlib.sha256(text.encode(errors="replace"))
    if rows is not None:
        digest.update(pd.util.hash_pandas_object(rows.drop(columns="patient"), index=False).to_numpy().tobytes())
    return digest.hexdigest()


def _shape(catalog: Catalog, rows: pd.DataFrame, settings: PackSettings) -> tuple[int, ...]:
    """The packed shape. Under `auto`, one channel is a guess from a few images, which every shard then checks."""
    if catalog.shape is not None and len(catalog.shape) == 1:
        return catalog.shape
    sides = settings.sides(catalog.shape)
    if settings.channels != "auto":
        return (*sides, 1 if settings.channels == "grey" else 3)
    probes = catalog.samples.take(rows.index[:COLOUR_PROBES].to_numpy())
    for position, name in enumerate(rows["name"].iloc[:COLOUR_PROBES]):
        with suppress(UserError):
            if probes.read(position, name, max(sides)).values.shape[2] == 3:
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


def _label_columns(rows: pd.DataFrame) -> list[str]:
    return [column for column in rows.columns if column.startswith(PREFIX)]


def _write_shards(
    catalog: Catalog,
    plan: dict[str, pd.DataFrame],
    shape: tuple[int, ...],
    out: Location,
    settings: PackSettings,
    mapper: Mapper,
) -> dict[str, Receipt]:
    """Write the shards that `out` still lacks."""
    columns = _label_columns(catalog.rows)
    digests = {name: _digest(repr(columns), rows) for name, rows in plan.items()}
    earlier = [
        receipt
        for name, receipt in output.finished_shards(out).items()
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
            extension=_extension(shape, settings),
            stop_at_colour=settings.channels == "auto",
            skip_damaged=settings.skip_damaged,
        )
        for name in waiting
        if not colour  # Jobs under way run to their end, so that none writes a grey shard over a colour one.
    )
    done = sum(len(plan[name]) for name in receipts)
    progress("Packing", done, len(catalog.rows))
    results = iter(mapper(write_shard, jobs))
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            if isinstance(result, ColourFound):
                colour.append(result.name)
            else:
                receipts[result.shard.name] = result
                done += len(plan[result.shard.name])
                progress("Packing", done, len(catalog.rows))
    finally:
        getattr(results, "close", lambda: None)()
    if colour:
        say(_colour_note(min(colour)))
        return _write_shards(catalog, plan, (*shape[:2], 3), out, settings, mapper)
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
        (out / f"{split}.parquet").write(rows[["name", *_label_columns(rows)]].to_parquet(index=False))
        own = [receipts[name] for name in plan if name.startswith(split)]
        if own[0].regions:
            join_regions(out, split, own)
    return packed
