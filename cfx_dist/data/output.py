"""The folder that `cfx pack` writes: whose it is, and what an earlier run left in it."""

import json
import re
from typing import Any

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.images import is_stray
from cfx_dist.data.manifest import MANIFEST, Manifest
from cfx_dist.data.shards import WORK, Receipt
from cfx_dist.errors import UserError
from cfx_dist.storage import PARTIAL_SUFFIX, Location

RECORD = "pack.json"
SHARD_FILE = re.compile(r"((?:train|val|test)-\d{5,})\.(?:tar|idx)")
FREE_TO_CHANGE = {"dry_run", "skip_damaged", "images"}


def claim(out: Location, settings: PackSettings, source: str, data: str) -> Manifest | None:
    """Take `out` for this packing, or return its manifest if that is done. `source` and `data` are digests.

    An unfinished folder may go on with changed data from the same source, as when a damaged image was replaced.
    """
    chosen = settings.model_dump(exclude=FREE_TO_CHANGE)
    fix = "Choose another folder, or delete this one first."
    if (out / RECORD).exists():
        before = _read_record(out)
        if changed := [key for key, value in chosen.items() if before["settings"].get(key) != value]:
            was = ", ".join(f"{key}={before['settings'].get(key)}" for key in changed)
            raise UserError(f"{out} was packed with other settings ({was}). {fix}")
        finished = (out / MANIFEST).exists()
        if before["data"] != data and (finished or before["source"] != source):
            raise UserError(f"{out} holds other data, or the source has changed since it was packed. {fix}")
        if finished:
            manifest = Manifest.read(out)
            if _is_whole(out, manifest):
                return manifest
            (out / MANIFEST).delete()
    elif out.exists() and (not out.is_dir() or not all(map(is_stray, out.files()))):
        raise UserError(f"{out} already holds something else. {fix}")
    (out / RECORD).write(json.dumps({"settings": chosen, "source": source, "data": data}, indent=2))
    return None


def _read_record(out: Location) -> dict[str, Any]:
    try:
        stored = json.loads((out / RECORD).read())
        return {"settings": dict(stored["settings"]), "source": stored["source"], "data": stored["data"]}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{out / RECORD} was not written by `cfx pack`. Choose another folder.") from None


def _is_whole(out: Location, manifest: Manifest) -> bool:
    sizes = {name: size for name, (size, _) in out.stats(recursive=False).items()}
    return all(
        f"{split}.parquet" in sizes and sizes.get(f"{shard.name}.tar") == shard.size and f"{shard.name}.idx" in sizes
        for split, shards in manifest.splits.items()
        for shard in shards
    )


def finished_shards(out: Location) -> dict[str, Receipt]:
    """The receipts of an earlier run whose shards are still there."""
    stats, receipts = out.stats(), {}
    for name in stats:
        if name.startswith(f"{WORK}/") and name.endswith(".json"):
            try:
                receipt = Receipt.model_validate_json((out / name).read())
            except ValueError:
                continue
            shard = receipt.shard
            if stats.get(f"{shard.name}.tar", (0, 0))[0] == shard.size and f"{shard.name}.idx" in stats:
                receipts[shard.name] = receipt
    return receipts


def finish(out: Location, manifest: Manifest) -> None:
    """Write the manifest, and clear away what only unfinished runs need."""
    wanted = {shard.name for shards in manifest.splits.values() for shard in shards}
    for name in out.files(recursive=False):
        if (match := SHARD_FILE.fullmatch(name)) and match[1] not in wanted:
            (out / name).delete()
    if out.is_local:
        for half_written in out.local().glob(f".*{PARTIAL_SUFFIX}"):
            half_written.unlink()
    (out / MANIFEST).write(manifest.model_dump_json(indent=2))
    (out / WORK).delete()
