"""The networks of the thesis' appendix A (Martinsson, 2026), for images [N, C, H, W] or vectors [N, D]."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

WIDTHS = (6, 12, 24, 48)  # 2, 4, 8 and 16 for each of the thesis' three image channels
HIDDEN = (200, 100)
WIDE = 1024


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _grid(shape: Sequence[int]) -> tuple[int, int, int]:
    height, width = (math.ceil(side / 2 ** len(WIDTHS)) for side in shape[:2])
    return WIDTHS[-1], height, width


def encoder(shape: Sequence[int], outputs: int) -> nn.Module:
    """A.1.1 and A.2.1. The classifier and the autoencoder's encoder differ only in their outputs."""
    if len(shape) == 1:
        return mlp(shape[0], *HIDDEN, outputs)
    layers: list[nn.Module] = []
    for narrow, wide in pairwise((shape[2], *WIDTHS)):
        layers += [nn.Conv2d(narrow, wide, 3, padding=1), nn.BatchNorm2d(wide), nn.ReLU()]
        layers += [nn.MaxPool2d(2, ceil_mode=True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(math.prod(_grid(shape)), outputs))


class _ImageDecoder(nn.Module):
    def __init__(self, shape: Sequence[int], inputs: int) -> None:
        super().__init__()
        self.height, self.width, channels = shape
        layers = [nn.Linear(inputs, math.prod(_grid(shape))), nn.Unflatten(1, _grid(shape))]
        for wide, narrow in pairwise((*reversed(WIDTHS), channels)):
            # A grey image's last stage keeps the three channels that the thesis' has.
            between = max(narrow, 3)
            layers += [nn.ConvTranspose2d(wide, between, 2, 2), nn.Conv2d(between, narrow, 3, padding=1)]
            layers += [nn.BatchNorm2d(narrow), nn.ReLU()]
        self.layers = nn.Sequential(*layers[:-1], nn.Sigmoid())

    def forward(self, z: Tensor) -> Tensor:
        return self.layers(z)[:, :, : self.height, : self.width]


def decoder(shape: Sequence[int], inputs: int) -> nn.Module:
    """A.1.2 and A.2.2."""
    return mlp(inputs, *reversed(HIDDEN), shape[0]) if len(shape) == 1 else _ImageDecoder(shape, inputs)


class Codec(nn.Module):
    """An encoder to flat latents, and a decoder that may also be told a condition [N, E]."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module, latent_size: int) -> None:
        super().__init__()
        self.encoder, self.decoder, self.latent_size, self.frozen = encoder, decoder, latent_size, False

    def encode(self, x: Tensor) -> Tensor:
        return self.encoder(x).float()

    def decode(self, z: Tensor, condition: Tensor | None = None) -> Tensor:
        return self.decoder(z if condition is None else torch.cat([z, condition], 1)).float()

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x))

    def freeze(self) -> Self:
        """Keep the weights as they are, and the statistics of batch normalisation too."""
        self.frozen = True
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)


def autoencoder(shape: Sequence[int], latent_size: int, conditions: int = 0) -> Codec:
    """With `conditions`, the conditional autoencoder of A.1.3 and A.2.3."""
    return Codec(encoder(shape, latent_size), decoder(shape, latent_size + conditions), latent_size)


def latent_autoencoder(size: int, conditions: int) -> Codec:
    """A.2.7."""
    return Codec(mlp(size, WIDE, size), mlp(size + conditions, WIDE, size), size)


class ResidualCodec(nn.Module):
    """A.2.8: an MLP's output is added to the latent. `autoencoder` leads to the latents and back."""

    def __init__(self, autoencoder: Codec, conditions: int) -> None:
        super().__init__()
        self.autoencoder, size = autoencoder, autoencoder.latent_size
        self.residual = mlp(size + conditions, WIDE, WIDE, size)

    def encode(self, x: Tensor) -> Tensor:
        return self.autoencoder.encode(x)

    def move(self, z: Tensor, condition: Tensor) -> Tensor:
        return z + self.residual(torch.cat([z, condition], 1))

    def decode(self, z: Tensor, condition: Tensor) -> Tensor:
        return self.autoencoder.decode(self.move(z, condition))


def latent_residual(size: int, conditions: int) -> ResidualCodec:
    return ResidualCodec(Codec(nn.Identity(), nn.Identity(), size), conditions)
