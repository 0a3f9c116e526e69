"""The papers' autoencoders, alone or under a classifier: the slides' supervised one, and the thesis' of 4.4."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from cfx_dist.config.registry import settings_class
from cfx_dist.data.loader import Batch
from cfx_dist.errors import UserError
from cfx_dist.methods.autoencoder import Autoencoding, load_autoencoder
from cfx_dist.methods.base import Task, Tensors, TrainingData
from cfx_dist.methods.supervised import Supervised
from cfx_dist.nets.autoencoder import Autoencoder
from cfx_dist.papers.nets import FlatAutoencoder, LatentHead, flat_autoencoder, prototype_autoencoder
from cfx_dist.papers.settings import DenoisingSettings, SupervisedSettings, ThesisAutoencoderSettings
from cfx_dist.storage.location import Location
from cfx_dist.storage.tensors import load_model

_NETWORKS: dict[str, Callable[..., FlatAutoencoder]] = {
    **dict.fromkeys(["thesis-autoencoder", "thesis-latent-classifier"], flat_autoencoder),
    **dict.fromkeys(["plain-autoencoder", "supervised-autoencoder"], prototype_autoencoder),
}


def on_latents(data: TrainingData, frozen: FlatAutoencoder) -> TrainingData:
    return replace(data, train=data.train.encoded(frozen.encode), validation=data.validation.encoded(frozen.encode))


def with_noise(inputs: Tensors, most: float) -> Tensors:
    """Adds `noisy`: each of the images `x` with Gaussian noise, whose deviation is uniform up to `most`."""
    x = inputs["x"]
    if not most:
        return inputs | {"noisy": x}
    return inputs | {"noisy": x + most * torch.rand(len(x), 1, 1, 1, device=x.device) * torch.randn_like(x)}


class FlatReconstruction(Autoencoding):
    def __init__(self, settings: ThesisAutoencoderSettings | DenoisingSettings, task: Task) -> None:
        super().__init__(task, settings.augment)
        self.autoencoder = _NETWORKS[settings.method](task.shape, settings.latent_size)
        self.noise = getattr(settings, "input_noise", 0.0)

    def prepare(self, batch: Batch) -> Tensors:
        return with_noise(super().prepare(batch), self.noise)

    def loss_weights(self, progress: float) -> dict[str, float]:
        return {"reconstruction": 1.0}

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        return {"reconstruction": F.mse_loss(self.autoencoder(inputs["noisy"]), inputs["x"])}


class _WithAutoencoder(Supervised):
    network: LatentHead

    @property
    def autoencoder(self) -> FlatAutoencoder:
        return self.network.autoencoder


class LatentClassifier(_WithAutoencoder):
    """The autoencoder is frozen."""

    def setup(self, data: TrainingData) -> TrainingData:
        return on_latents(super().setup(data), self.autoencoder)


class SupervisedAutoencoder(Autoencoding, _WithAutoencoder):
    """Classification and reconstruction train one encoder, which sorts its latents by class."""

    def __init__(self, settings: SupervisedSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.reconstruction_weight, self.noise = settings.reconstruction_weight, settings.input_noise

    def prepare(self, batch: Batch) -> Tensors:
        return with_noise(super().prepare(batch), self.noise)

    def loss_weights(self, progress: float) -> dict[str, float]:
        return super().loss_weights(progress) | {"reconstruction": self.reconstruction_weight}

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        z = self.autoencoder.encode(inputs["noisy"])
        reconstruction = F.mse_loss(self.autoencoder.decode(z), inputs["x"])
        return super().forward(inputs | {"x": z}, wanted) | {"reconstruction": reconstruction}

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, Any]:
        held = list(batches)
        return Supervised.evaluate(self, held) | Autoencoding.evaluate(self, held)


def open_autoencoder(run: Location, task: Task, option: str) -> nn.Module:
    """The autoencoder of a run that needs no classifier, frozen. `option` is what the user called it."""
    header, shape = load_model(run)[1], list(task.shape)
    stored = header["settings"]
    if stored["method"] not in (*_NETWORKS, "autoencoder") or header["shape"] != shape:
        raise UserError(
            f"{option} {run} is a run of `{stored['method']}` on {header['shape']}. Give an autoencoder's run, such as "
            f"`plain-autoencoder` or `supervised-autoencoder`, on {shape}."
        )
    build: Any = _NETWORKS.get(stored["method"], Autoencoder)
    autoencoder = build(shape, *(stored[key] for key in settings_class(stored["method"]).SHAPE))
    load_autoencoder(autoencoder, run)
    return autoencoder.to(task.device, memory_format=torch.channels_last).eval().requires_grad_(False)
