"""Small sources for the packing tests, and an independent reader of what was packed."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
from PIL import Image

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import SPLITS, Manifest
from cfx_dist.packing.pipeline import pack


def packed(source, out, mapper=map, **options) -> Manifest:
    return pack(source, out, PackSettings.parse({"size": 8} | options), mapper)


def saved(pixels, kind="PNG", **options) -> bytes:
    stream = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(stream, kind, **options)
    return stream.getvalue()


def flat(shade: int) -> bytes:
    """A PNG of one shade, by which a test can tell it again after packing."""
    return saved(np.full((8, 8), shade, np.uint8))


def put(folder: Path, files: dict[str, bytes | str]) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def tarred(members: dict[str, bytes]) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def dicom(pixels, interpretation="MONOCHROME2", bits=8, compress=None, **fields) -> bytes:
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(pixels, interpretation, bits)
    header.update(fields)
    if compress:
        header.compress(compress, encoding_plugin="pydicom")
    stream = io.BytesIO()
    header.save_as(stream, enforce_file_format=True)
    return stream.getvalue()


def contents(out: Path) -> pd.DataFrame:
    """Every sample's name, labels, split and values, as Python's own tarfile and Pillow read them."""
    manifest = Manifest.model_validate_json((out / "manifest.json").read_text())
    tables = []
    for split in SPLITS:
        values = []
        for shard in manifest.splits[split]:
            with tarfile.open(out / f"{shard.name}.tar") as tar:
                files = [io.BytesIO(tar.extractfile(m).read()) for m in tar if m.name.endswith(manifest.extension)]
            values += [np.load(f) if manifest.extension == "npy" else np.asarray(Image.open(f)) for f in files]
        table = pd.read_parquet(out / f"{split}.parquet")
        tables.append(table.assign(split=split, values=values, shade=[float(v.mean()) for v in values]))
    return pd.concat(tables).sort_values("shade", ignore_index=True)


def files_of(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "pack.json"}
