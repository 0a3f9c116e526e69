"""The papers' networks, for images [N, C, H, W] or vectors [N, D]. Sections are of Martinsson (2026), appendix A."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from cfx_dist.nets.autoencoder import conv3

WIDTHS = (6, 12, 24, 48)  # 2, 4, 8 and 16 for each of the thesis' three image channels
HIDDEN = (200, 100)
WIDE = 1024
PROTOTYPE_WIDTH = 16


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _grid(shape: Sequence[int]) -> tuple[int, int, int]:
    height, width = (math.ceil(side / 2 ** len(WIDTHS)) for side in shape[:2])
    return WIDTHS[-1], height, width


def build_encoder(shape: Sequence[int], outputs: int) -> nn.Module:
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


def build_decoder(shape: Sequence[int], inputs: int) -> nn.Module:
    """A.1.2 and A.2.2."""
    return mlp(inputs, *reversed(HIDDEN), shape[0]) if len(shape) == 1 else _ImageDecoder(shape, inputs)


class FlatAutoencoder(nn.Module):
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


def flat_autoencoder(shape: Sequence[int], latent_size: int, conditions: int = 0) -> FlatAutoencoder:
    """With `conditions`, the conditional autoencoder of A.1.3 and A.2.3."""
    return FlatAutoencoder(
        build_encoder(shape, latent_size), build_decoder(shape, latent_size + conditions), latent_size
    )


def latent_autoencoder(size: int, conditions: int) -> FlatAutoencoder:
    """A.2.7."""
    return FlatAutoencoder(mlp(size, WIDE, size), mlp(size + conditions, WIDE, size), size)


class ResidualAutoencoder(nn.Module):
    """A.2.8: an MLP's output is added to the latent. `autoencoder` leads to the latents and back."""

    def __init__(self, autoencoder: FlatAutoencoder, conditions: int) -> None:
        super().__init__()
        self.autoencoder, size = autoencoder, autoencoder.latent_size
        self.residual = mlp(size + conditions, WIDE, WIDE, size)

    def encode(self, x: Tensor) -> Tensor:
        return self.autoencoder.encode(x)

    def move(self, z: Tensor, condition: Tensor) -> Tensor:
        return z + self.residual(torch.cat([z, condition], 1))

    def decode(self, z: Tensor, condition: Tensor) -> Tensor:
        return self.autoencoder.decode(self.move(z, condition))


def latent_residual(size: int, conditions: int) -> ResidualAutoencoder:
    return ResidualAutoencoder(FlatAutoencoder(nn.Identity(), nn.Identity(), size), conditions)


class _Shift(nn.Module):
    """The networks work on pixels in [-0.5, 0.5]. Also cuts off what pooling added to an odd side."""

    def __init__(self, shape: Sequence[int], by: float) -> None:
        super().__init__()
        self.height, self.width, self.by = shape[0], shape[1], by

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, : self.height, : self.width].float() + self.by


def prototype_autoencoder(shape: Sequence[int], latent_size: int | None) -> FlatAutoencoder:
    """The slides name no network, so this has Alibi's sizes for MNIST.

    The latent is a flattened grid of half the image's side, or a linear map of that to `latent_size` numbers.
    """
    channels = shape[2]
    grid = (channels, math.ceil(shape[0] / 2), math.ceil(shape[1] / 2))
    encoder = [
        _Shift(shape, -0.5),
        conv3(channels, PROTOTYPE_WIDTH),
        nn.ReLU(),
        conv3(PROTOTYPE_WIDTH, PROTOTYPE_WIDTH),
        nn.ReLU(),
    ]
    encoder += [nn.MaxPool2d(2, ceil_mode=True), conv3(PROTOTYPE_WIDTH, channels), nn.Flatten()]
    decoder = [nn.Unflatten(1, grid), conv3(channels, PROTOTYPE_WIDTH), nn.ReLU(), nn.Upsample(scale_factor=2)]
    decoder += [
        conv3(PROTOTYPE_WIDTH, PROTOTYPE_WIDTH),
        nn.ReLU(),
        conv3(PROTOTYPE_WIDTH, channels),
        _Shift(shape, 0.5),
    ]
    if latent_size:
        encoder += [nn.ReLU(), nn.Linear(math.prod(grid), latent_size)]
        decoder[:0] = [nn.Linear(latent_size, math.prod(grid)), nn.ReLU()]
    return FlatAutoencoder(nn.Sequential(*encoder), nn.Sequential(*decoder), latent_size or math.prod(grid))


class LatentHead(nn.Module):
    """An MLP on an autoencoder's latents. It takes images, or latents [N, L] that are at hand already."""

    def __init__(self, autoencoder: FlatAutoencoder, hidden: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.autoencoder, self.head = autoencoder, mlp(autoencoder.latent_size, *hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x if x.ndim == 2 else self.autoencoder.encode(x))


def build_classifier(settings: Mapping[str, Any], shape: Sequence[int], outputs: int) -> nn.Module:
    name, latent_size = settings["network"], settings.get("latent_size")
    if name == "thesis":
        return build_encoder(shape, outputs)
    if name == "thesis-latent":
        return LatentHead(flat_autoencoder(shape, latent_size or 256).freeze(), (100, 50), outputs)
    return LatentHead(prototype_autoencoder(shape, latent_size), (256,), outputs)
