"""The folder that `cfx pack` writes: whose it is, and what an earlier run left in it."""

import io
import re
from collections.abc import Callable
from contextlib import suppress

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.dataset import Split, index_file, index_lines
from cfx_dist.data.manifest import MANIFEST, SPLITS, Manifest, Shard
from cfx_dist.errors import DamagedFileError
from cfx_dist.packing.writer import WORK, ShardRecord, region_file
from cfx_dist.storage.checksums import differing, read_record, sha256, write_record
from cfx_dist.storage.disk import PARTIAL_SUFFIX
from cfx_dist.storage.location import Location
from cfx_dist.storage.output_folders import PACK_RECORD, differences

SHARD_FILE = re.compile(r"((?:train|val|test)-\d{5,})\.(?:tar|idx)")
FREE_TO_CHANGE = {"dry_run", "skip_damaged", "images", "masks"}


def claim(out: Location, settings: PackSettings, source: str, data: Callable[[int], str]) -> int:
    """Take `out` for this packing, and return its record's version. `source` and `data(version)` are digests.

    An unfinished folder may go on with changed data from the same source, as when a damaged image was replaced.
    """
    chosen = settings.model_dump(exclude=FREE_TO_CHANGE)
    if before := PACK_RECORD.earlier(out):
        version, stored = before["format_version"], before["settings"]
        if version == 1 and (stored.get("uncertain"), settings.uncertain) == ("unknown", "auto"):
            stored["uncertain"] = "auto"
        if not (finished := (out / MANIFEST).exists()):  # An image outside the range may have stopped it.
            stored["pixel_range"] = settings.pixel_range
        changes = differences(stored, chosen)
        if not changes and before["data"] != data(version) and (finished or before["source"] != source):
            changes = ["its images or labels" + (", or in how an earlier release read them" if version == 1 else "")]
        PACK_RECORD.refuse(out, changes)
        if finished:
            return version
    PACK_RECORD.write(out, {"settings": chosen, "source": source, "data": data(PACK_RECORD.version)})
    return PACK_RECORD.version


def readable_manifest(out: Location) -> Manifest | None:
    with suppress(DamagedFileError):
        return Manifest.read(out) if (out / MANIFEST).exists() else None
    return None


def is_complete(out: Location, manifest: Manifest) -> bool:
    try:
        for split in SPLITS:
            Split(out, manifest, split).names()  # Format 1 has no checksum for them, but they must open.
    except DamagedFileError:
        return False
    shards = (shard for split in SPLITS for shard in manifest.splits[split])
    return not differing(out, manifest.files) and all(_shard_is_whole(out, shard) for shard in shards)


def _shard_is_whole(out: Location, shard: Shard) -> bool:
    index = out / f"{shard.name}.idx"
    return index.exists() and index.read() == _index_if_intact(out, shard)


def _index_if_intact(out: Location, shard: Shard) -> bytes | None:
    tar = out / f"{shard.name}.tar"
    intact = tar.exists() and sha256(content := tar.read()) == shard.sha256
    return index_file(index_lines(io.BytesIO(content))).encode() if intact else None


def finished_shards(out: Location) -> dict[str, ShardRecord]:
    """The records of an earlier run whose shards are still as it wrote them."""
    records = {}
    for name in (out / WORK).files():
        with suppress(DamagedFileError, ValueError):
            if name.endswith(".json"):
                record = ShardRecord.model_validate(read_record(out / WORK / name, ""))
                shard, regions = record.shard, record.regions.items()
                if _shard_is_whole(out, shard) and all(
                    region_file(out, shard.name, k).has_sha256(v) for k, v in regions
                ):
                    records[shard.name] = record
    return records


def intact_shards(out: Location, digests: dict[str, str], counts: dict[str, int]) -> dict[str, ShardRecord]:
    """Those of a finished folder that is being mended. They stay, since another Pillow would encode other bytes."""
    if (manifest := readable_manifest(out)) is None:
        return {}
    records, damaged = {}, differing(out, manifest.files)
    for split in (split for split in SPLITS if f"{split}.regions.npz" not in damaged):
        for shard in (shard for shard in manifest.splits[split] if shard.count == counts.get(shard.name)):
            if index := _index_if_intact(out, shard):
                (out / f"{shard.name}.idx").write(index)
                shape, digest = tuple(manifest.shape), digests[shard.name]
                records[shard.name] = ShardRecord(shard=shard, digest=digest, shape=shape, skipped={}, regions={})
    return records


def finish(out: Location, manifest: Manifest) -> None:
    """Write the manifest, and clear away what only unfinished runs need."""
    wanted = {shard.name for shards in manifest.splits.values() for shard in shards}
    for name in out.files(recursive=False):
        if (match := SHARD_FILE.fullmatch(name)) and match[1] not in wanted:
            (out / name).delete()
    if out.is_local:
        for half_written in out.local().glob(f".*{PARTIAL_SUFFIX}"):
            half_written.unlink()
    write_record(out / MANIFEST, manifest.model_dump(), indent=2)
    (out / WORK).delete()
