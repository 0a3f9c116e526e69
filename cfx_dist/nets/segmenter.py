"""Segments marks with a small U-Net (Ronneberger et al., 2015). It is given no position, so it finds them anywhere."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfx_dist.data.transforms import dilate, inpaint
from cfx_dist.nets.autoencoder import conv3

WIDTHS = (12, 16, 32, 32)
WORKING_SIZE = 112  # Masks are found on images shrunk by a whole factor to about this.
LEAST_PIXELS, LARGEST = 4, 0.12  # of a mask, the second as a share of the image
FAINT_LOGIT, GROWTH = -1.0, 8  # A mask grows by up to this many pixels into where the network is less sure.


def shrink_factor(shape: Sequence[int], size: int = WORKING_SIZE) -> int:
    return max(round(max(shape) / size), 1)


def shrink(x: Tensor, size: int = WORKING_SIZE) -> Tensor:
    return F.avg_pool2d(x, shrink_factor(x.shape[2:], size), ceil_mode=True)


def enlarge(mask: Tensor, like: Tensor) -> Tensor:
    """A mask of shrunk images, at the size of the images `like`."""
    larger = F.interpolate(mask.float(), scale_factor=shrink_factor(like.shape[2:]))
    return larger[..., : like.shape[2], : like.shape[3]]


def holes(masks: Tensor, like: Tensor) -> Tensor:
    """What is inpainted to erase each of `masks`: the mask and a rim around it, at the size of the images `like`."""
    return enlarge(dilate(masks.float(), 1), like)


class UNet(nn.Module):
    """Images [N, C, H, W] in [0, 1], of any size, to logits [N, outputs, H, W]."""

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        self.stem = conv3(channels, WIDTHS[0])
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(narrow, wide, 3, 2, 1), nn.ReLU(), conv3(wide, wide), nn.ReLU())
            for narrow, wide in pairwise(WIDTHS)
        )
        self.lateral = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for narrow, wide in pairwise(WIDTHS))
        self.up = nn.ModuleList(conv3(narrow, narrow) for narrow in WIDTHS[:-1])
        self.head = nn.Conv2d(WIDTHS[0], outputs, 1)
        nn.init.constant_(self.head.bias, -3)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        h, skips = self.stem((x - 0.5) * 4).relu().contiguous(memory_format=torch.channels_last), []
        for down in self.down:
            skips.append(h)
            h = down(h)
        for lateral, up, skip in reversed(list(zip(self.lateral, self.up, skips, strict=True))):
            h = up(torch.relu(skip + F.interpolate(lateral(h), skip.shape[2:]))).relu()
        return self.head(h).float().contiguous()


def _above_zero(values: Tensor) -> Tensor:
    """Steep but continuous, so that torch and ONNX Runtime cannot round a pixel to different masks."""
    return (8 * values + 0.5).clamp(0, 1)


class Segmenter(nn.Module):
    def __init__(self, channels: int, marks: int) -> None:
        super().__init__()
        self.network = UNet(channels, marks)

    def forward(self, x: Tensor) -> Tensor:
        """Masks [N, marks, h, w] of the shrunk images, which are 0 or 1 nearly everywhere."""
        logits = self.network(shrink(x))
        masks, faint = _above_zero(logits), _above_zero(logits - FAINT_LOGIT)
        masks = masks * (masks.sum((2, 3), keepdim=True) - LEAST_PIXELS + 1).clamp(0, 1)
        for _ in range(GROWTH):
            masks = torch.minimum(dilate(masks, 1), faint)
        return masks * (LARGEST * masks.shape[2] * masks.shape[3] - masks.sum((2, 3), keepdim=True)).clamp(0, 1)

    def erase(self, x: Tensor, channels: list[int]) -> Tensor:
        return inpaint(x, holes(self(x)[:, channels].amax(1, keepdim=True), x))

    def state_dict_for(self, channels: list[int]) -> dict[str, Tensor]:
        """That of a segmenter of these marks alone."""
        return {name: value[channels] if ".head." in name else value for name, value in self.state_dict().items()}
