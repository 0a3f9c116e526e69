"""The part of each image where a user says that the evidence lies."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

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
    if _is_file(region):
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
    return {"region file": Location.of(region).sha256()} if region and _is_file(region) else {}


def _is_file(region: str) -> bool:
    return (file := Location.of(region)).exists() and not file.is_dir()


class RegionMasks:
    """A whole split's masks on a device, as bits."""

    def __init__(self, region: str, split: Split, device: torch.device) -> None:
        if _is_file(region):
            bits = np.packbits(regions_of(region, split, np.zeros(1, int)))[None]
        else:
            bits = split.region_bits(region, len(split))
        self.bits, self.sides = torch.tensor(bits, device=device).expand(len(split), -1), split.shape[:2]

    def __getitem__(self, rows: Tensor) -> Tensor:
        """bool [N, 1, H, W]."""
        pixels = (self.bits[rows, :, None] >> torch.arange(7, -1, -1, device=rows.device, dtype=torch.uint8)) & 1
        return pixels.flatten(1)[:, : self.sides[0] * self.sides[1]].reshape(-1, 1, *self.sides).bool()
