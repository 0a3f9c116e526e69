"""The autoencoder alone."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfx_dist.config.methods import AutoencoderSettings
from cfx_dist.data.loader import Batch
from cfx_dist.errors import UserError
from cfx_dist.methods.base import Method, Task, Tensors, squared_errors
from cfx_dist.nets.autoencoder import Autoencoder
from cfx_dist.nets.pretrained import perceptual_loss
from cfx_dist.storage.location import Location
from cfx_dist.storage.tensors import load_model, strip_prefix


def build_autoencoder(settings: AutoencoderSettings, task: Task) -> Autoencoder:
    return Autoencoder(task.shape, settings.stem, settings.widths, settings.latent_channels)


class ReconstructionLosses:
    """The only losses that ever train the autoencoder."""

    def __init__(self, autoencoder: Autoencoder, settings: AutoencoderSettings, task: Task) -> None:
        self.autoencoder, self.noise = autoencoder, settings.latent_noise
        self.weights = {"reconstruction": settings.reconstruction_weight, "perceptual": settings.perceptual_weight}
        needed = settings.perceptual_weight and task.fresh
        self.perceptual = perceptual_loss(settings.lpips_weights, task.shape, task.device) if needed else None

    def __call__(self, z: Tensor, inputs: Tensors) -> Tensors:
        rebuilt = self.autoencoder.decode(z + self.noise * inputs["latent_noise"])
        losses = {"reconstruction": F.mse_loss(rebuilt, inputs["x"])}
        return losses | ({"perceptual": self.perceptual(rebuilt, inputs["x"])} if self.perceptual else {})


class Autoencoding(Method):
    """A method that is shown and scored by its autoencoder's reconstructions."""

    autoencoder: Any

    def preview(self, x: Tensor) -> list[Tensor]:
        return [x, self.autoencoder(x)]

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, Any]:
        errors = [squared_errors(self.autoencoder(x), x).mean(1) for x in map(self.pixels, batches)]
        return {"reconstruction_mse": torch.cat(errors).mean().item()}


class Reconstruction(Autoencoding):
    def __init__(self, settings: AutoencoderSettings, task: Task) -> None:
        super().__init__(task, settings.augment)
        self.autoencoder = build_autoencoder(settings, task)
        self.losses = ReconstructionLosses(self.autoencoder, settings, task)

    def muon_parameters(self) -> list[nn.Parameter]:
        return self.autoencoder.kernels()

    def prepare(self, batch: Batch) -> Tensors:
        x = self.pixels(batch)
        return {"x": x, "latent_noise": torch.randn(len(x), *self.autoencoder.latent_shape, device=x.device)}

    def loss_weights(self, progress: float) -> dict[str, float]:
        return self.losses.weights

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        return self.losses(self.autoencoder.encode(inputs["x"]), inputs)


def load_autoencoder(into: nn.Module, run: Location) -> None:
    tensors, header = load_model(run)
    try:
        into.load_state_dict(strip_prefix("autoencoder.", tensors) or strip_prefix("network.autoencoder.", tensors))
    except RuntimeError:
        raise UserError(
            f"autoencoder={run} is a run of `{header['settings']['method']}`, which has another design. "
            "`cfx recipes RECIPE` says which run to give; or omit it, and one is trained first."
        ) from None
