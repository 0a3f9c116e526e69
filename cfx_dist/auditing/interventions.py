"""Ways to give images one property of other images, their donors. Every pixel comes from a real image.

Images are float [N, C, H, W] in [0, 1], and masks are float [N, 1, H, W].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from cfx_dist.data.transforms import blur, dilate, inpaint

BORDER = 1 / 8  # of each side
FEATHER = 1 / 64  # of the longer side
MOST_SHARPENING = 4.0
GREY_LEVELS = 256


@dataclass(frozen=True)
class Ink:
    """A mark's pixels are on average `opacity` × `colour` + (1 − `opacity`) × their background."""

    opacity: float
    colour: Tensor  # [1, C, 1, 1]


def cut_out(donors: Tensor, mask: Tensor, rim: int, ink: Ink | None) -> Tensor:
    """What stands out from its surroundings in each donor's `mask` and the `rim` around it, as its opacity and paint.

    Where a mark is opaque it keeps its colour, as a label does, and elsewhere its contrast, as a shadow does.
    """
    background = inpaint(donors, dilate(mask, rim))
    detail, cover = donors - background, mask / 2
    if ink:
        towards = ink.colour - background
        matte = (detail * towards).mean(1, keepdim=True) / (towards.square().mean(1, keepdim=True) + 1e-3)
        cover = torch.where(matte > 0, matte.clamp(max=1), ink.opacity * mask)
    return torch.cat([cover, detail + cover * background], 1)


def swap_outside(x: Tensor, donors: Tensor, inside: Tensor) -> Tensor:
    """`x` within `inside`, and fading into its donor outside."""
    sigma = torch.full((len(inside),), FEATHER * max(x.shape[2:]), device=x.device)
    return torch.lerp(donors, x, torch.maximum(inside, (2 * blur(inside, sigma)).clamp(max=1)))


def swap_border(x: Tensor, donors: Tensor) -> Tensor:
    rows, columns = (max(round(BORDER * side), 1) for side in x.shape[2:])
    inside = x.new_zeros(1, 1, *x.shape[2:])
    inside[..., rows:-rows, columns:-columns] = 1
    return swap_outside(x, donors, inside)


def match_tone(x: Tensor, donors: Tensor) -> Tensor:
    """Histogram matching of each channel. Equal pixels stay equal."""
    levels = (x.flatten(2) * (GREY_LEVELS - 1)).round().long()
    (own, counts), (theirs, _) = (_cumulative_histogram(images) for images in (x, donors))
    table = torch.searchsorted(theirs, own - counts / 2).clamp(max=GREY_LEVELS - 1)
    return table.gather(2, levels).view(x.shape) / (GREY_LEVELS - 1)


def _cumulative_histogram(x: Tensor) -> tuple[Tensor, Tensor]:
    levels = (x.flatten(2) * (GREY_LEVELS - 1)).round().long()
    counts = x.new_zeros(*x.shape[:2], GREY_LEVELS).scatter_add_(2, levels, x.new_ones(levels.shape))
    return counts.cumsum(2), counts


def match_sharpness(x: Tensor, donors: Tensor) -> Tensor:
    """`x` with its own finest detail scaled to its donor's level."""
    own, theirs = (images - blur(images, x.new_ones(len(x))) for images in (x, donors))
    gain = theirs.abs().mean((1, 2, 3), keepdim=True) / own.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-6)
    return (x + (gain.clamp(1 / MOST_SHARPENING, MOST_SHARPENING) - 1) * own).clamp(0, 1)


PROPERTIES = {"border": swap_border, "tone": match_tone, "sharpness": match_sharpness}
