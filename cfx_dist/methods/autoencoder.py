"""The autoencoder alone."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cfx_dist.config.methods import AutoencoderSettings, AutoencoderShape
from cfx_dist.data.loaders import Batch
from cfx_dist.methods.base import Method, Task, Tensors
from cfx_dist.nets.autoencoder import Autoencoder


def build_autoencoder(settings: AutoencoderShape, task: Task) -> Autoencoder:
    assert settings.stem and settings.widths and settings.latent_channels
    return Autoencoder(task.shape, settings.stem, settings.widths, settings.latent_channels)


class Reconstruction(Method):
    def __init__(self, settings: AutoencoderSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.settings = settings
        self.autoencoder = build_autoencoder(settings, task)

    def prepare(self, batch: Batch) -> Tensors:
        x = self.pixels(batch)
        return {"x": x, "latent_noise": torch.randn(len(x), *self.autoencoder.latent_shape, device=x.device)}

    def weights(self, progress: float) -> dict[str, float]:
        return {"reconstruction": self.settings.reconstruction_weight}

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        z = self.autoencoder.encode(inputs["x"]) + self.settings.latent_noise * inputs["latent_noise"]
        return {"reconstruction": F.mse_loss(self.autoencoder.decode(z), inputs["x"])}

    def preview(self, x: Tensor) -> list[Tensor]:
        return [x, self.autoencoder(x)]

    def measure(self, batches: Iterable[Batch]) -> dict[str, Any]:
        errors = [(self.autoencoder(x) - x).square().mean((1, 2, 3)) for x in map(self.pixels, batches)]
        return {"reconstruction_mse": torch.cat(errors).mean().item()}
