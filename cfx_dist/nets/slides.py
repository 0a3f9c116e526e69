"""The autoencoder that guides the prototype search. The slides name no network, so it has Alibi's sizes for MNIST."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from cfx_dist.nets.autoencoder import conv3
from cfx_dist.nets.thesis import Codec

WIDTH = 16


class _Shift(nn.Module):
    """The networks work on pixels in [-0.5, 0.5]. Also cuts off what pooling added to an odd side."""

    def __init__(self, shape: Sequence[int], by: float) -> None:
        super().__init__()
        self.height, self.width, self.by = shape[0], shape[1], by

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, : self.height, : self.width].float() + self.by


def autoencoder(shape: Sequence[int], latent_size: int | None) -> Codec:
    """The latent is a flattened grid of half the image's side, or a linear map of that to `latent_size` numbers."""
    channels = shape[2]
    grid = (channels, math.ceil(shape[0] / 2), math.ceil(shape[1] / 2))
    encoder = [_Shift(shape, -0.5), conv3(channels, WIDTH), nn.ReLU(), conv3(WIDTH, WIDTH), nn.ReLU()]
    encoder += [nn.MaxPool2d(2, ceil_mode=True), conv3(WIDTH, channels), nn.Flatten()]
    decoder = [nn.Unflatten(1, grid), conv3(channels, WIDTH), nn.ReLU(), nn.Upsample(scale_factor=2)]
    decoder += [conv3(WIDTH, WIDTH), nn.ReLU(), conv3(WIDTH, channels), _Shift(shape, 0.5)]
    if latent_size:
        encoder += [nn.ReLU(), nn.Linear(math.prod(grid), latent_size)]
        decoder[:0] = [nn.Linear(latent_size, math.prod(grid)), nn.ReLU()]
    return Codec(nn.Sequential(*encoder), nn.Sequential(*decoder), latent_size or math.prod(grid))
