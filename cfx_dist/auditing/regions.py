"""The part of each image where a user says that the evidence lies."""

from collections.abc import Sequence

import numpy as np

from cfx_dist.data.dataset import Split
from cfx_dist.data.images import fit_mask, read_mask
from cfx_dist.errors import UserError
from cfx_dist.storage.location import Location


def read_regions(region: str, splits: Sequence[Split], places: np.ndarray) -> np.ndarray:
    """Masks [N, H, W]. `region` is an image file, or the name of masks in the packed data.

    `places` [N, 2] holds the number of each image's split, and its row there.
    """
    manifest, file = splits[0].manifest, Location.of(region)
    masks = np.zeros((len(places), *manifest.shape[:2]), bool)
    if file.exists() and not file.is_dir():
        masks[:] = fit_mask(read_mask(file.read(), region), manifest.shape, manifest.fit)
    else:
        for number, split in enumerate(splits):
            own = places[:, 0] == number
            masks[own] = split.regions(region, places[own, 1])
    if masks.all() or not masks.any():
        raise UserError(
            f"region={region} covers {'all' if masks.any() else 'none'} of each image. Draw it white on black."
        )
    return masks


def regions_of(region: str, split: Split, rows: np.ndarray) -> np.ndarray:
    return read_regions(region, [split], np.column_stack([np.zeros_like(rows), rows]))


def region_fingerprint(region: str | None) -> dict[str, str]:
    """Packed masks are part of the data's."""
    return {"region": file.sha256()} if region and (file := Location.of(region)).exists() and not file.is_dir() else {}
