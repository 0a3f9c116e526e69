"""Writing one shard: the work that `cfx pack` spreads over cores or a cluster."""

import io
import json
import tarfile
import zipfile
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.dataset import index_file, index_lines
from cfx_dist.data.images import encode_image, fit_image, fit_mask
from cfx_dist.data.manifest import PixelRanges, Shard
from cfx_dist.errors import UserError
from cfx_dist.packing.samples import MASK, Samples, mask_for
from cfx_dist.storage.checksums import sha256, write_record
from cfx_dist.storage.location import Location

WORK = ".packing"  # the folder of shard records, which goes when the manifest is written
SMALLEST_SHARD, LARGEST_SHARD = 32, 1000  # samples
SHARD_VALUES = 1 << 28  # pixels of a shard at most, since a worker holds one in memory
SHARDS_WANTED = 32  # fixed, so that the shards do not depend on the machine


@dataclass(frozen=True)
class ShardJob:
    out: Location
    name: str
    digest: str  # of what goes into the shard
    samples: Samples
    names: list[str]
    masks: list[str]  # empty without `settings.masks`
    label_names: list[str]
    labels: np.ndarray  # float32 [N, len(label_names)]
    shape: tuple[int, ...]
    pixel_ranges: PixelRanges | None
    settings: PackSettings


class ShardRecord(BaseModel):
    """A finished shard. It is stored after the shard's other files, so it vouches for them."""

    shard: Shard
    digest: str
    shape: tuple[int, ...]
    skipped: dict[int, str]  # the reason, by position in the job
    regions: dict[str, str]  # the SHA-256 of each feature's masks


def write_shard(job: ShardJob) -> ShardRecord | str:
    """Its record or, where the images were taken to be grey, the name of one that has colour."""
    tar, extension = bytearray(), job.settings.extension(job.shape)
    skipped: dict[int, str] = {}
    regions: dict[str, list[np.ndarray]] = {}
    for position, name in enumerate(job.names):
        try:
            sample = job.samples.read(position, name, max(job.shape[:2]), job.pixel_ranges)
            if folder := job.settings.masks:
                sample.regions[MASK] = mask_for(sample.values, folder, job.masks[position])
        except UserError as error:
            if not job.settings.skip_damaged:
                raise UserError(f"{error} To pack without such images, add --skip-damaged.") from None
            skipped[position] = str(error)
            continue
        values = sample.values
        if values.ndim == 3:
            if job.settings.channels == "auto" and values.shape[2] > job.shape[2]:
                return name
            values = fit_image(values, job.shape, job.settings.fit)
        for feature, region in sample.regions.items():
            regions.setdefault(feature, []).append(fit_mask(region, job.shape, job.settings.fit))
        labels = [None if np.isnan(value) else float(value) for value in job.labels[position]]
        key = f"{job.name}-{position - len(skipped):04d}"
        _append(tar, key, extension, encode_image(values, extension))
        _append(tar, key, "json", json.dumps(dict(zip(job.label_names, labels, strict=True))).encode())
    tar += bytes(2 * tarfile.BLOCKSIZE + -(len(tar) + 2 * tarfile.BLOCKSIZE) % tarfile.RECORDSIZE)

    if index := index_lines(io.BytesIO(tar)):
        with (job.out / f"{job.name}.tar").writing() as stream:
            stream.write(tar)
        (job.out / f"{job.name}.idx").write(index_file(index))
    bits = {feature: np.packbits(masks).tobytes() for feature, masks in regions.items()}
    for feature, content in bits.items():
        region_file(job.out, job.name, feature).write(content)
    shard = Shard(name=job.name, count=len(index), size=len(tar), sha256=sha256(tar))
    hashes = {feature: sha256(content) for feature, content in bits.items()}
    record = ShardRecord(shard=shard, digest=job.digest, shape=job.shape, skipped=skipped, regions=hashes)
    write_record(job.out / WORK / f"{job.name}.json", record.model_dump())
    return record


def _append(tar: bytearray, key: str, extension: str, content: bytes) -> None:
    member = tarfile.TarInfo(f"{key}.{extension}")
    member.size = len(content)
    tar += member.tobuf(tarfile.USTAR_FORMAT)
    tar += content + bytes(-member.size % tarfile.BLOCKSIZE)


def region_file(out: Location, shard: str, feature: str) -> Location:
    return out / WORK / f"{shard}.{feature}.bits"


def join_regions(out: Location, split: str, records: list[ShardRecord]) -> None:
    """Write `<split>.regions.npz` from the shards' masks, holding one shard's at a time."""
    sides = records[0].shape[:2]
    header = {"descr": "|b1", "fortran_order": False, "shape": (sum(r.shard.count for r in records), *sides)}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for feature in records[0].regions:
            entry = zipfile.ZipInfo(f"{feature}.npy")
            entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for record in records:
                    bits = np.frombuffer(region_file(out, record.shard.name, feature).read(), np.uint8)
                    member.write(np.unpackbits(bits, count=record.shard.count * sides[0] * sides[1]).tobytes())
    (out / f"{split}.regions.npz").write(content.getvalue())
