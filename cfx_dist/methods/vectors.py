"""The thesis' conditional autoencoder for vectors in any units: every feature, and a regressor's value, count alike."""

from collections.abc import Iterable

import torch
from torch import Tensor

from cfx_dist.config.thesis import VectorSettings
from cfx_dist.methods.base import Task, Tensors
from cfx_dist.methods.conditional import Conditional
from cfx_dist.nets import thesis

UNITS_PER_DEVIATION = 3  # of a regressor's log-odds; see `Outputs`


class Standardised(thesis.Codec):
    centre: Tensor
    spread: Tensor

    def __init__(self, size: int, latent_size: int, conditions: int) -> None:
        parts = thesis.encoder([size], latent_size), thesis.decoder([size], latent_size + conditions)
        super().__init__(*parts, latent_size)
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def standard(self, x: Tensor) -> Tensor:
        """A feature that never varies is 0 here, and comes out of `decode` as it was."""
        return (x - self.centre) / torch.where(self.spread > 0, self.spread, 1)

    def encode(self, x: Tensor) -> Tensor:
        return super().encode(self.standard(x))

    def decode(self, z: Tensor, condition: Tensor | None = None) -> Tensor:
        return super().decode(z, condition) * self.spread + self.centre


class VectorCae(Conditional):
    network: Standardised

    def __init__(self, settings: VectorSettings, task: Task) -> None:
        super().__init__(settings, task)
        assert settings.latent_size
        self.network = Standardised(task.shape[0], settings.latent_size, self.conditions)

    def study(self, images: Iterable[Tensor]) -> None:
        values = torch.cat(list(images))
        self.network.centre.copy_(values.mean(0))
        self.network.spread.copy_(values.std(0))

    def condition(self, t: Tensor) -> Tensor:
        regression = self.classifier.outputs.kind == "regression"
        return t[:, self.targets.explained] / UNITS_PER_DEVIATION if regression else super().condition(t)

    def fidelity(self, rebuilt: Tensor, x: Tensor, wanted: tuple[str, ...]) -> Tensors:
        return super().fidelity(self.network.standard(rebuilt), self.network.standard(x), wanted)
