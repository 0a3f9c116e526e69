"""`.npz` files of images or vectors."""

import re
import zipfile
import zlib

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.intensity import RawImage, choose_ranges
from cfx_dist.data.manifest import PixelRanges
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import Catalog, make_rows
from cfx_dist.packing.columns import names_patients
from cfx_dist.packing.samples import Arrays, content_hash
from cfx_dist.packing.splitting import SPLIT_NAMES
from cfx_dist.storage.location import Location

ROLES = {
    **dict.fromkeys(["x", "image", "images", "data"], "x"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "y"),
    **dict.fromkeys(["group", "groups"], "patient"),
}
IMAGES_MEASURED = 256  # of each split


def read_arrays(file: Location, settings: PackSettings) -> Catalog:
    parts, unused = _parts(file)
    if len({part["x"].shape[1:] for part in parts.values()}) > 1:
        raise UserError(f"The splits in {file} hold samples of different shapes. Save them at one size.")
    samples = {split or "x": _samples(part["x"], file) for split, part in parts.items()}
    values, ranges = _joined(samples, settings)
    notes = [f"Left out the arrays {', '.join(unused)}: only x, y and patient are read."] if unused else []
    rows, columns = [], []
    for split, part in parts.items():
        count = len(part["x"])
        names = [f"{split or 'x'}-{number:05d}" for number in range(count)]
        patients = part["patient"].astype(str).ravel() if "patient" in part else ""
        rows.append(make_rows(names, zlib.crc32(np.ascontiguousarray(part["x"]).data), patients, split))
        columns.append(pd.DataFrame(part["y"].reshape(count, -1)) if "y" in part else pd.DataFrame(index=range(count)))
    labels = _named(pd.concat(columns, ignore_index=True), {p["y"].dtype.kind for p in parts.values() if "y" in p})
    table = pd.concat(rows, ignore_index=True)
    table["content"] = np.array([content_hash(sample.tobytes()) for sample in values], np.uint64)
    names = list(labels.columns)
    return Catalog(Arrays(values), table, labels, names, shape=values.shape[1:3], pixel_ranges=ranges, notes=notes)


def _parts(file: Location) -> tuple[dict[str, dict[str, np.ndarray]], list[str]]:
    """The arrays by split and role, from names such as `x`, `y_train` and `test_images`, and the other names."""
    parts: dict[str, dict[str, np.ndarray]] = {}
    unused = []
    try:
        with file.open() as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as stored:
            keys = stored.files
            for key in keys:
                words = re.split("[-_]", key.lower())
                splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
                name = "".join(word for word in words if word not in SPLIT_NAMES)
                role = "patient" if names_patients(name) or names_patients(name.removesuffix("s")) else ROLES.get(name)
                if role is None:
                    unused.append(key)
                elif role in (part := parts.setdefault(splits[0] if splits else "", {})):
                    raise UserError(f"In {file}, {key} and another array could both be {role}. Save only one of them.")
                else:
                    part[role] = stored[key]
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {file}: {error}. Save plain arrays with numpy.savez.") from None
    if not parts or any("x" not in part for part in parts.values()):
        raise UserError(
            f"{file} holds {', '.join(keys) or 'nothing'}. Name its arrays x and y, or x_train, y_train, x_test, …"
        )
    for part in parts.values():
        if len(lengths := {array.shape[:1] for array in part.values()}) > 1 or lengths & {(), (0,)}:
            shapes = ", ".join(f"{role} is {list(array.shape)}" for role, array in part.items())
            raise UserError(f"In {file}, {shapes}. Give each array one row for each sample.")
    return parts, unused


def _samples(values: np.ndarray, file: Location) -> np.ndarray:
    """float32 [N, D], or [N, H, W, C] of any type."""
    if values.dtype.kind not in "buif" or (values.dtype.kind == "f" and not np.isfinite(values).all()):
        raise UserError(f"Some values of x in {file} are not finite numbers. Fill them in or remove those samples.")
    if values.ndim == 2:
        return values.astype(np.float32)
    if values.ndim == 3:
        values = values[..., None]
    elif values.ndim == 4 and values.shape[3] not in (1, 3) and values.shape[1] in (1, 3):
        values = values.transpose(0, 2, 3, 1)
    if values.ndim != 4 or values.shape[3] not in (1, 3):
        raise UserError(
            f"x in {file} is {list(values.shape)}. Save vectors as [N, D], and images as [N, H, W], "
            "or as [N, H, W, C] or [N, C, H, W] with 1 or 3 channels."
        )
    return values


def _joined(samples: dict[str, np.ndarray], settings: PackSettings) -> tuple[np.ndarray, PixelRanges]:
    """All the splits as one array, with images as uint8."""
    deep = {
        split: [(f"{split}-{number:05d}", RawImage.of(image)) for number, image in enumerate(values)]
        for split, values in samples.items()
        if values.ndim == 4 and values.dtype != np.uint8
    }
    some = (pair for images in deep.values() for pair in images[:: -(-len(images) // IMAGES_MEASURED)])
    ranges = choose_ranges((image.stats(name) for name, image in some), settings.pixel_range or ())
    scaled = {split: np.stack([image.grey_levels(name, ranges) for name, image in deep[split]]) for split in deep}
    return np.concatenate(list((samples | scaled).values())), ranges


def _named(labels: pd.DataFrame, kinds: set[str]) -> pd.DataFrame:
    """One column `label`, or several numbered ones. Several of which exactly one is set in each row are one-hot."""
    if labels.shape[1] > 1 and labels.isin([0, 1]).all(axis=None) and (labels.sum(axis=1) == 1).all():
        return pd.DataFrame({"label": pd.Categorical(labels.to_numpy().argmax(axis=1))})
    labels.columns = ["label"] if labels.shape[1] == 1 else [f"label{number}" for number in range(labels.shape[1])]
    if kinds & set("SU"):
        return labels.map(lambda cell: cell.decode() if isinstance(cell, bytes) else cell).astype("category")
    return labels if "f" in kinds else labels.astype("Int64")
