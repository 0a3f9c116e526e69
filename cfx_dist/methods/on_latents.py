"""Classifiers that read an autoencoder's latents: the slides' supervised autoencoder, and the thesis' of 4.4."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from cfx_dist.config.slides import SupervisedAutoencoderSettings
from cfx_dist.data.loaders import Batch
from cfx_dist.methods.base import Task, Tensors
from cfx_dist.methods.classifier import Supervised
from cfx_dist.methods.flat_autoencoder import reconstruction_error, with_noise
from cfx_dist.nets.published import OnLatent
from cfx_dist.nets.thesis import Codec


class _WithAutoencoder(Supervised):
    network: OnLatent

    @property
    def autoencoder(self) -> Codec:
        return self.network.autoencoder


class LatentClassifier(_WithAutoencoder):
    """The autoencoder is frozen."""

    on_latents = True


class SupervisedAutoencoder(_WithAutoencoder):
    """Classification and reconstruction train one encoder, which sorts its latents by class."""

    def __init__(self, settings: SupervisedAutoencoderSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.reconstruction_weight, self.noise = settings.reconstruction_weight, settings.input_noise

    def prepare(self, batch: Batch) -> Tensors:
        return with_noise(super().prepare(batch), self.noise)

    def weights(self, progress: float) -> dict[str, float]:
        return super().weights(progress) | {"reconstruction": self.reconstruction_weight}

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        z = self.autoencoder.encode(inputs["noisy"])
        reconstruction = F.mse_loss(self.autoencoder.decode(z), inputs["x"])
        return super().forward(inputs | {"x": z}, wanted) | {"reconstruction": reconstruction}

    def preview(self, x: Tensor) -> list[Tensor]:
        return [x, self.autoencoder(x)]

    def measure(self, batches: Iterable[Batch]) -> dict[str, Any]:
        held = list(batches)
        return super().measure(held) | reconstruction_error(self.autoencoder, map(self.pixels, held))
