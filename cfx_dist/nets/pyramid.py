"""An image's own fine detail, in octave bands: how much there is in each cell of the latent grid, and scaling it.

A deep classifier reads texture, such as crisp ribs or a hazy lung, and that is finer than a decoder draws.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

FLOOR = 0.002  # half a grey level, below which a cell counts as flat
LATENT_UNITS = 2.0  # per natural logarithm of contrast, which then varies about as much as a latent does
MOST_GAIN = 2.5


class LaplacianPyramid(nn.Module):
    """A Laplacian pyramid (Burt and Adelson, 1983) of `bands` levels. It has no weights."""

    kernel: Tensor

    def __init__(self, bands: int, stride: int) -> None:
        super().__init__()
        self.bands, self.stride = bands, stride
        binomial = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 8
        self.register_buffer("kernel", torch.outer(binomial, binomial)[None, None], persistent=False)

    def split(self, x: Tensor) -> list[Tensor]:
        """The bands of the brightness of images `x`, finest first, each [N, 1, H, W]."""
        with torch.autocast(x.device.type, enabled=False):  # bf16 is too coarse for a difference of two blurs
            low = x.mean(1, keepdim=True)
            blurs = [low]
            for level in range(1, self.bands + 1):
                low = F.conv2d(F.pad(low, (1, 2, 1, 2), mode="replicate"), self.kernel, stride=2)
                blurs.append(
                    F.interpolate(low, scale_factor=2**level, mode="bilinear")[..., : x.shape[2], : x.shape[3]]
                )
        return [blurs[level] - blurs[level + 1] for level in range(self.bands)]

    def contrast(self, bands: list[Tensor]) -> Tensor:
        """The logarithm of each band's mean magnitude in each cell: [N, bands, rows, columns]."""
        cells = torch.cat([F.avg_pool2d(band.abs(), self.stride, ceil_mode=True) for band in bands], 1)
        return LATENT_UNITS * ((cells + FLOOR) / (5 * FLOOR)).log()

    def rescale(self, bands: list[Tensor], move: Tensor) -> Tensor:
        """What to add to the images for their `contrast` to change by `move`."""
        most = math.log(MOST_GAIN)
        gains = (most * (move / (LATENT_UNITS * most)).tanh()).exp() - 1
        gains = F.interpolate(gains.contiguous(), scale_factor=self.stride, mode="bilinear")
        height, width = bands[0].shape[2:]
        return (gains[..., :height, :width] * torch.cat(bands, 1)).sum(1, keepdim=True)
