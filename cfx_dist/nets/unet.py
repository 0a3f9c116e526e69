"""A small U-Net (Ronneberger et al., 2015) that segments marks. It is given no position, so it finds them anywhere."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfx_dist.nets.autoencoder import conv3

WIDTHS = (12, 16, 32, 32)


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
        h, skips = self.stem((x - 0.5) * 4).relu(), []
        for down in self.down:
            skips.append(h)
            h = down(h)
        for lateral, up, skip in reversed(list(zip(self.lateral, self.up, skips, strict=True))):
            h = up(torch.relu(skip + F.interpolate(lateral(h), skip.shape[2:]))).relu()
        return self.head(h).float()
