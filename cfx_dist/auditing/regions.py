"""The part of each image where a user says that the evidence lies."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cfx_dist.auditing.cohorts import Cohort
from cfx_dist.data.images import fit_mask, read_mask
from cfx_dist.data.loader import Loader
from cfx_dist.errors import UserError
from cfx_dist.storage.location import Location


def read_regions(region: str, loaders: Sequence[Loader], cohort: Cohort) -> Tensor:
    """Masks [N, 1, H, W] for a cohort. `region` is an image file, or the name of masks in the packed data."""
    manifest, file = loaders[0].split.manifest, Location.of(region)
    if file.exists() and not file.is_dir():
        mask = fit_mask(read_mask(file.read(), region), manifest.shape, manifest.fit)
        masks = np.broadcast_to(mask, (len(cohort), *mask.shape))
    else:
        masks = np.zeros((len(cohort), *manifest.shape[:2]), bool)
        for number, loader in enumerate(loaders):
            own = cohort.places[:, 0] == number
            masks[own] = loader.split.regions(region, cohort.places[own, 1])
    if masks.all() or not masks.any():
        raise UserError(
            f"region={region} covers {'all' if masks.any() else 'none'} of each image. Draw it white on black."
        )
    return torch.tensor(masks[:, None], device=cohort.images.device)
