"""The autoencoder alone."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfx_dist.config.methods import AutoencoderSettings, AutoencoderShape
from cfx_dist.data.loaders import Batch
from cfx_dist.methods.base import Method, Task, Tensors
from cfx_dist.methods.perceptual import perceptual_loss
from cfx_dist.nets.autoencoder import Autoencoder


def build_autoencoder(settings: AutoencoderShape, task: Task) -> Autoencoder:
    assert settings.stem and settings.widths and settings.latent_channels
    return Autoencoder(task.shape, settings.stem, settings.widths, settings.latent_channels)


class ReconstructionLosses:
    """The only losses that ever train the autoencoder."""

    def __init__(self, autoencoder: Autoencoder, settings: AutoencoderShape, task: Task) -> None:
        self.autoencoder, self.noise = autoencoder, settings.latent_noise
        self.weights = {"reconstruction": settings.reconstruction_weight, "perceptual": settings.perceptual_weight}
        needed = settings.perceptual_weight and task.fresh
        self.perceptual = perceptual_loss(settings.lpips_weights, task) if needed else None

    def __call__(self, z: Tensor, inputs: Tensors) -> Tensors:
        rebuilt = self.autoencoder.decode(z + self.noise * inputs["latent_noise"])
        losses = {"reconstruction": F.mse_loss(rebuilt, inputs["x"])}
        return losses | ({"perceptual": self.perceptual(rebuilt, inputs["x"])} if self.perceptual else {})


class Reconstruction(Method):
    def __init__(self, settings: AutoencoderSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.autoencoder = build_autoencoder(settings, task)
        self.losses = ReconstructionLosses(self.autoencoder, settings, task)

    def matrices(self) -> list[nn.Parameter]:
        return self.autoencoder.kernels()

    def prepare(self, batch: Batch) -> Tensors:
        x = self.pixels(batch)
        return {"x": x, "latent_noise": torch.randn(len(x), *self.autoencoder.latent_shape, device=x.device)}

    def weights(self, progress: float) -> dict[str, float]:
        return self.losses.weights

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        return self.losses(self.autoencoder.encode(inputs["x"]), inputs)

    def preview(self, x: Tensor) -> list[Tensor]:
        return [x, self.autoencoder(x)]

    def measure(self, batches: Iterable[Batch]) -> dict[str, Any]:
        errors = [(self.autoencoder(x) - x).square().mean((1, 2, 3)) for x in map(self.pixels, batches)]
        return {"reconstruction_mse": torch.cat(errors).mean().item()}
