"""`.npz` files of images or vectors."""

import re
import zipfile
import zlib

import numpy as np
import pandas as pd

from cfx_dist.data.catalog import Catalog, make_rows
from cfx_dist.data.images import to_8_bits, value_range
from cfx_dist.data.samples import Arrays
from cfx_dist.data.splits import SPLIT_NAMES
from cfx_dist.errors import UserError
from cfx_dist.storage import Location

ROLES = {
    **dict.fromkeys(["x", "image", "images", "data"], "x"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "y"),
    **dict.fromkeys(["patient", "patients", "groups"], "patient"),
}


def read_arrays(file: Location) -> Catalog:
    parts = _parts(file)
    if len({part["x"].shape[1:] for part in parts.values()}) > 1:
        raise UserError(f"The splits in {file} hold samples of different shapes. Save them at one size.")
    values, notes = _samples(np.concatenate([part["x"] for part in parts.values()]), file)
    rows, columns = [], []
    for split, part in parts.items():
        count = len(part["x"])
        names = [f"{split or 'x'}-{number:05d}" for number in range(count)]
        patients = part["patient"].astype(str).ravel() if "patient" in part else ""
        rows.append(make_rows(names, zlib.crc32(np.ascontiguousarray(part["x"]).data), patients, split))
        columns.append(pd.DataFrame(part["y"].reshape(count, -1)) if "y" in part else pd.DataFrame(index=range(count)))
    labels = _named(pd.concat(columns, ignore_index=True), {p["y"].dtype.kind for p in parts.values() if "y" in p})
    table = pd.concat(rows, ignore_index=True)
    return Catalog(Arrays(values), table, labels, list(labels.columns), shape=values.shape[1:3], notes=notes)


def _parts(file: Location) -> dict[str, dict[str, np.ndarray]]:
    """The arrays by split and role, from names such as `x`, `y_train` and `test_images`."""
    parts: dict[str, dict[str, np.ndarray]] = {}
    try:
        with file.open() as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as stored:
            keys = stored.files
            for key in keys:
                words = re.split("[-_]", key.lower())
                splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
                if role := ROLES.get("".join(word for word in words if word not in SPLIT_NAMES)):
                    parts.setdefault(splits[0] if splits else "", {})[role] = stored[key]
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
    return parts


def _samples(values: np.ndarray, file: Location) -> tuple[np.ndarray, list[str]]:
    """float32 [N, D] or uint8 [N, H, W, C], and what was done to get there."""
    if values.dtype.kind not in "buif" or (values.dtype.kind == "f" and not np.isfinite(values).all()):
        raise UserError(f"Some values of x in {file} are not finite numbers. Fill them in or remove those samples.")
    if values.ndim == 2:
        return values.astype(np.float32), []
    if values.ndim == 3:
        values = values[..., None]
    elif values.ndim == 4 and values.shape[3] not in (1, 3) and values.shape[1] in (1, 3):
        values = values.transpose(0, 2, 3, 1)
    if values.ndim != 4 or values.shape[3] not in (1, 3):
        raise UserError(
            f"x in {file} is {list(values.shape)}. Save vectors as [N, D], and images as [N, H, W], "
            "or as [N, H, W, C] or [N, C, H, W] with 1 or 3 channels."
        )
    if values.dtype == np.uint8:
        return values, []
    black, white = value_range(values)
    return to_8_bits(values, (black, white)), [f"Read {black:g} as black and {white:g} as white."]


def _named(labels: pd.DataFrame, kinds: set[str]) -> pd.DataFrame:
    """One column `label`, or several numbered ones. Several of which exactly one is set in each row are one-hot."""
    if labels.shape[1] > 1 and labels.isin([0, 1]).all(axis=None) and (labels.sum(axis=1) == 1).all():
        return pd.DataFrame({"label": pd.Categorical(labels.to_numpy().argmax(axis=1))})
    labels.columns = ["label"] if labels.shape[1] == 1 else [f"label{number}" for number in range(labels.shape[1])]
    if kinds & set("SU"):
        return labels.map(lambda cell: cell.decode() if isinstance(cell, bytes) else cell).astype("category")
    return labels if "f" in kinds else labels.astype("Int64")
