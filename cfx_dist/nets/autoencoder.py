"""A convolutional autoencoder whose latent is a coarse grid."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def conv3(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def zeroed(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.SiLU(), conv3(width, width), nn.SiLU(), zeroed(conv3(width, width)))

    def forward(self, h: Tensor) -> Tensor:
        return h + self.body(h)


class Autoencoder(nn.Module):
    """Images [N, C, H, W] in [0, 1], of any size, to latents of unit RMS and back."""

    def __init__(self, shape: Sequence[int], stem: int, widths: Sequence[int], latent_channels: int) -> None:
        super().__init__()
        self.height, self.width, channels = shape
        self.stem, self.stride = stem, stem * 2 ** (len(widths) - 1)
        self.latent_shape = (latent_channels, math.ceil(self.height / self.stride), math.ceil(self.width / self.stride))

        kernel = 3 if stem == 1 else 2 * stem
        encoder: list[nn.Module] = [nn.Conv2d(channels, widths[0], kernel, stem, padding=(kernel - stem + 1) // 2)]
        for narrow, wide in pairwise(widths):
            encoder += [nn.SiLU(), nn.Conv2d(narrow, wide, 4, 2, 1), Block(wide)]
        self.encoder = nn.Sequential(*encoder, nn.Conv2d(widths[-1], latent_channels, 1))

        decoder: list[nn.Module] = [conv3(latent_channels, widths[-1])]
        for wide, narrow in pairwise(reversed(widths)):
            decoder += [Block(wide), nn.Conv2d(wide, 4 * narrow, 1), nn.PixelShuffle(2), nn.SiLU()]
            decoder += [conv3(narrow, narrow)]
        self.decoder = nn.Sequential(*decoder, nn.SiLU(), conv3(widths[0], channels))

    def kernels(self) -> list[nn.Parameter]:
        """The weights of the convolutions, unless they are frozen."""
        return [weight for weight in self.parameters() if weight.ndim == 4 and weight.requires_grad]

    def encode(self, x: Tensor) -> Tensor:
        below, right = -self.height % self.stride, -self.width % self.stride
        if below or right:
            x = F.pad(x, (0, right, 0, below), mode="replicate")
        z = self.encoder((x - 0.5) * 4).float()
        return z * torch.rsqrt(z.square().mean((1, 2, 3), keepdim=True) + 1e-8)

    def decode(self, z: Tensor) -> Tensor:
        return self.enlarge(self.decoder(z), self.stem) / 4 + 0.5

    def redraw(self, x: Tensor, z: Tensor, moved: Tensor, outright: float) -> Tensor:
        """What to add to images `x` when their latents `z` move. The decoder's weights get no gradient from it.

        It is `decode(moved) - decode(z)`, so `x` keeps the detail that the decoder cannot draw. Only where the picture
        changes by about `outright` is that detail wiped, since it would remain as the outline of what was there.
        """
        weights = {name: weight.detach() for name, weight in self.decoder.named_parameters()}
        before, after = (torch.func.functional_call(self.decoder, weights, (at,)).float() / 4 for at in (z, moved))
        change = after - before
        nearby = F.max_pool2d(change.abs().amax(1, keepdim=True), 3, 1, 1)
        wiped = self.enlarge((nearby / outright).square().tanh(), self.stem)
        return self.enlarge(change, self.stem) - wiped * (x - 0.5 - self.enlarge(before, self.stem))

    def enlarge(self, grid: Tensor, factor: int) -> Tensor:
        """Scale up bilinearly, and cut off what `encode` padded."""
        # Interpolation has no fast path for channels-last tensors of so few channels.
        grid = grid.float().contiguous()
        if factor > 1:
            grid = F.interpolate(grid, scale_factor=factor, mode="bilinear")
        return grid[:, :, : self.height, : self.width]

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x))
