"""The thesis' generators (Martinsson, 2026), as published: they redraw an image from its latent and a condition.

The condition is the classifier's answer, as a probability or a regressor's value. Given the true answer they learn to
reconstruct, and given a random one, to make the classifier repeat it (equation 3.1). See docs/papers.md.
"""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cfx_dist.config.thesis import ConditionalSettings, ImageSpaceSettings, LatentSpaceSettings
from cfx_dist.data.loaders import Batch
from cfx_dist.errors import UserError
from cfx_dist.methods.base import Generator, Survey, Task, Tensors
from cfx_dist.methods.perceptual import perceptual_loss
from cfx_dist.methods.targets import pick
from cfx_dist.nets import thesis
from cfx_dist.nets.published import OnLatent


class Conditional(Generator):
    """`network` works on images, or on their latents in a subclass."""

    network: thesis.Codec | thesis.ResidualCodec
    bounds: Tensor  # [2, K]: the least and the greatest answer that there is

    def __init__(self, settings: ConditionalSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.keep_detail, self.conditions = settings.keep_detail, len(self.targets.explained)
        self.loss_weights = {
            "reconstruction": settings.reconstruction_weight,
            "consistency": settings.consistency_weight,
        }
        self.register_buffer("bounds", torch.tensor([[0.0], [1.0]]).repeat(1, len(self.classifier.outputs.names)))

    def start(self, survey: Survey) -> np.ndarray:
        if self.classifier.outputs.kind == "regression":
            self.bounds.copy_(torch.stack(self.classifier.readout.to_value(survey.log_odds).aminmax(dim=0)))
        return super().start(survey)

    def answer(self, x: Tensor) -> Tensor:
        """Log-odds for what `network` takes and draws."""
        return self.classifier(x)

    def condition(self, t: Tensor) -> Tensor:
        return self.classifier.readout.to_value(t)[:, self.targets.explained]

    def prepare(self, batch: Batch) -> Tensors:
        x = self.pixels(batch)
        t0, (turn, share) = self.answer(x), torch.rand(2, len(x), device=x.device)
        return {"x": x, "y0": self.condition(t0), "y1": self.condition(self._ask(t0, turn, share)[0])}

    def _ask(self, t0: Tensor, turn: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Log-odds to ask for, and their output, as chosen by the uniform draws `turn` and `share` [N]."""
        output = self.targets.explained[(turn * self.conditions).long()]
        goal = pick(self.classifier.readout.from_value(self.bounds[0].lerp(self.bounds[1], share[:, None])), output)
        if self.targets.softmax:
            return self.targets.towards(t0, output, goal), output
        return torch.where(self.targets.chosen(output), goal[:, None], t0), output

    def weights(self, progress: float) -> dict[str, float]:
        return self.loss_weights

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        x, y0, y1 = inputs["x"], inputs["y0"], inputs["y1"]
        z = self.network.encode(x)
        if "consistency" not in wanted:
            return self.fidelity(self.network.decode(z, y0), x, wanted)
        # One pass for both, so that batch normalisation sees the same mixture as its running statistics.
        rebuilt, redrawn = self.network.decode(torch.cat([z, z]), torch.cat([y0, y1])).chunk(2)
        return self.fidelity(rebuilt, x, wanted) | {"consistency": F.mse_loss(self.condition(self.answer(redrawn)), y1)}

    def fidelity(self, rebuilt: Tensor, x: Tensor, wanted: tuple[str, ...]) -> Tensors:
        return {"reconstruction": F.mse_loss(rebuilt, x)}

    def latent(self, x: Tensor) -> Tensor:
        return self.network.encode(x)

    def draw(self, x: Tensor, t: Tensor) -> Tensor:
        """Images `x`, redrawn for the log-odds `t`."""
        return self.network.decode(self.network.encode(x), self.condition(t))

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.draw(x, self.classifier(x))

    def edit(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor) -> Tensor:
        return self.draw(x, t1) - (self.draw(x, t0) if self.keep_detail else x)

    def readings(self, x: Tensor, turn: Tensor, share: Tensor) -> Tensors:
        t0 = self.answer(x)
        t1, output = self._ask(t0, turn, share)
        z, value = self.network.encode(x), self.classifier.readout.to_value
        return {
            "latent": z,
            "condition": self.condition(t0),
            "asked": pick(value(t1), output),
            "answered": pick(value(self.answer(self.network.decode(z, self.condition(t1)))), output),
            "reconstruction_loss": _error(self.network.decode(z, self.condition(t0)), x),
        }


def _error(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square().flatten(1).mean(1)


class InImageSpace(Conditional):
    """The conditional autoencoder (3.1), and the residual whose losses are on images (5.1, 5.2)."""

    def __init__(self, settings: ImageSpaceSettings, task: Task) -> None:
        super().__init__(settings, task)
        assert settings.latent_size
        if settings.method == "thesis-cae":
            self.network = thesis.autoencoder(task.shape, settings.latent_size, self.conditions)
        else:
            autoencoder = thesis.autoencoder(task.shape, settings.latent_size)
            frozen = settings.first_stage() is not None
            self.network = thesis.ResidualCodec(autoencoder.freeze() if frozen else autoencoder, self.conditions)
        self.loss_weights["perceptual"], self.few = settings.perceptual_weight, slice(settings.perceptual_images)
        if settings.perceptual_weight and task.fresh:
            self.perceptual = perceptual_loss(settings.lpips_weights, task)

    @property
    def autoencoder(self) -> thesis.Codec | None:
        return self.network.autoencoder if isinstance(self.network, thesis.ResidualCodec) else None

    def fidelity(self, rebuilt: Tensor, x: Tensor, wanted: tuple[str, ...]) -> Tensors:
        losses = super().fidelity(rebuilt, x, wanted)
        if "perceptual" in wanted:
            losses["perceptual"] = self.perceptual(rebuilt[self.few], x[self.few])
        return losses

    def readings(self, x: Tensor, turn: Tensor, share: Tensor) -> Tensors:
        found = super().readings(x, turn, share)
        if isinstance(self.network, thesis.ResidualCodec):
            moved = self.network.move(found["latent"], found["condition"])
            found["latent_reconstruction_loss"] = _error(moved, found["latent"])
        return found


class InLatentSpace(Conditional):
    """4.4: both losses are on the latents of the classifier's own autoencoder, so training sees no image."""

    on_latents = True

    def __init__(self, settings: LatentSpaceSettings, task: Task) -> None:
        super().__init__(settings, task)
        owners = [part for part in self.classifier.network.module.modules() if isinstance(part, OnLatent)]
        if not owners or self.classifier.network.hints.get("size") != list(task.shape[:2]):
            raise UserError(
                f"classifier={settings.classifier.path} does not classify the latents of images of this size. "
                "Train `thesis/latent-classifier` on this data, and give that run."
            )
        self.autoencoder = copy.deepcopy(owners[0].autoencoder).freeze()
        build = thesis.latent_autoencoder if settings.design == "cae" else thesis.latent_residual
        self.network = build(self.autoencoder.latent_size, self.conditions)

    def answer(self, x: Tensor) -> Tensor:
        return self.classifier.readout(self.classifier.network(x))

    def latent(self, x: Tensor) -> Tensor:
        return self.autoencoder.encode(x)

    def draw(self, x: Tensor, t: Tensor) -> Tensor:
        return self.autoencoder.decode(super().draw(self.latent(x), t))

    def preview(self, x: Tensor) -> list[Tensor]:
        return super().preview(self.autoencoder.decode(x))

    def readings(self, x: Tensor, turn: Tensor, share: Tensor) -> Tensors:
        found = super().readings(self.latent(x), turn, share)
        return found | {
            "latent_reconstruction_loss": found["reconstruction_loss"],
            "reconstruction_loss": _error(self.reconstruct(x), x),
        }
