"""The papers' autoencoders, trained for reconstruction alone."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cfx_dist.config.slides import PlainAutoencoderSettings
from cfx_dist.config.thesis import ThesisAutoencoderSettings
from cfx_dist.data.loaders import Batch
from cfx_dist.methods.base import Method, Task, Tensors
from cfx_dist.nets import slides, thesis

_NETWORKS = {"thesis-autoencoder": thesis.autoencoder, "plain-autoencoder": slides.autoencoder}


def reconstruction_error(autoencoder: thesis.Codec, images: Iterable[Tensor]) -> dict[str, float]:
    errors = [(autoencoder(x) - x).square().flatten(1).mean(1) for x in images]
    return {"reconstruction_mse": torch.cat(errors).mean().item()}


def with_noise(inputs: Tensors, most: float) -> Tensors:
    """Adds `noisy`: each of the images `x` with Gaussian noise, whose deviation is uniform up to `most`."""
    x = inputs["x"]
    if not most:
        return inputs | {"noisy": x}
    return inputs | {"noisy": x + most * torch.rand(len(x), 1, 1, 1, device=x.device) * torch.randn_like(x)}


class FlatReconstruction(Method):
    def __init__(self, settings: ThesisAutoencoderSettings | PlainAutoencoderSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.autoencoder = _NETWORKS[settings.method](task.shape, settings.latent_size)  # type: ignore[operator]
        self.noise = getattr(settings, "input_noise", 0.0)

    def prepare(self, batch: Batch) -> Tensors:
        return with_noise(super().prepare(batch), self.noise)

    def weights(self, progress: float) -> dict[str, float]:
        return {"reconstruction": 1.0}

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        return {"reconstruction": F.mse_loss(self.autoencoder(inputs["noisy"]), inputs["x"])}

    def preview(self, x: Tensor) -> list[Tensor]:
        return [x, self.autoencoder(x)]

    def measure(self, batches: Iterable[Batch]) -> dict[str, Any]:
        return reconstruction_error(self.autoencoder, map(self.pixels, batches))
