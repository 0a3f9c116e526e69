"""The prototype search (Van Looveren and Klaise, 2021), as the slides use it, for a whole batch at once.

It learns nothing. For each image it descends on the pixels, towards the mean latent of another class, and keeps the
smallest change that the classifier accepts.
"""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from cfx_dist.config.slides import SearchSettings
from cfx_dist.errors import UserError
from cfx_dist.methods.base import Generator, Task
from cfx_dist.methods.targets import pick
from cfx_dist.nets import slides

MEMBERS = 512  # of each group, among which `neighbours` are found
GRADIENT_LIMIT = 1000.0
FAR = 1e9  # where the members lie that a group lacks


class Guide(Protocol):
    """Any autoencoder of images in [0, 1]."""

    def encode(self, x: Tensor) -> Tensor: ...

    def decode(self, z: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Aim:
    """What each image is searched for. A group is a softmax's class, or one side of another kind of output."""

    allowed: Tensor  # bool [N, groups]: where it may end
    rivals: Tensor  # bool [N, groups]: what those must beat
    prototype: Tensor  # [N, L]
    group: Tensor  # [N]: the prototype's

    def rows(self, chosen: Tensor) -> "Aim":
        return Aim(self.allowed[chosen], self.rivals[chosen], self.prototype[chosen], self.group[chosen])


@dataclass(frozen=True)
class Found:
    images: Tensor  # the best counterfactuals, or the last tries
    valid: Tensor  # bool [N]
    out_of_time: bool


class PrototypeSearch(Generator):
    searches = True
    members: Tensor  # [groups, M, L]: latents of training images, or with M of 1, their mean

    def __init__(self, settings: SearchSettings, task: Task, autoencoder: Guide | None = None) -> None:
        super().__init__(settings, task)
        if autoencoder is None and not self.classifier.network.differentiable:
            raise UserError(
                "classifier has no gradient, and the search needs one for every image. Give a torch or ONNX model, "
                "or use `cfx evaluate RUN --baselines prototypes`, where the run's student supplies it."
            )
        self.settings = settings
        self.autoencoder: Guide = autoencoder or slides.autoencoder(task.shape, settings.latent_size).freeze()
        groups = len(self.classifier.outputs.names) * (1 if self.targets.softmax else 2)
        height, width, channels = task.shape
        blank = torch.zeros(1, channels, height, width, device=next(self.parameters()).device)
        size = self.autoencoder.encode(blank).numel()
        self.register_buffer("members", blank.new_full((groups, MEMBERS if settings.neighbours else 1, size), FAR))

    def study(self, images: Iterable[Tensor]) -> None:
        """Gather each group's latents, by the classifier's answers."""
        totals, counts = torch.zeros_like(self.members[:, 0]), [0] * len(self.members)
        for x in images:
            z, chances = self.autoencoder.encode(x).flatten(1), self._chances(x)
            inside = chances == chances.amax(1, keepdim=True) if self.targets.softmax else chances > 0.5
            for group, rows in enumerate(inside.T):
                own, room = z[rows], self.members[group, counts[group] :]
                room[: len(own)] = own[: len(room)]
                totals[group] += own.sum(0)
                counts[group] += len(own)
        for group, count in enumerate(counts):
            if count and not self.settings.neighbours:
                self.members[group] = totals[group] / count

    def _chances(self, x: Tensor) -> Tensor:
        """The probability of each group."""
        t = self.classifier(x)
        return (t if self.targets.softmax else torch.stack([-t, t], 2).flatten(1)).sigmoid()

    def aim(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor, free: Tensor) -> Aim:
        """Where `free` [N] is set, any other class of a softmax will do, and the nearest one gives the prototype."""
        groups = torch.arange(len(self.members), device=x.device)
        if self.targets.softmax:
            named = ~free & (pick(t1, output) > pick(t0, output))
            others = ~self.targets.chosen(torch.where(free, t0.argmax(1), output))
            allowed = torch.where(named[:, None], self.targets.chosen(output), others)
            allowed &= torch.isin(groups, self.targets.explained)
            rivals = ~allowed
        else:
            allowed = groups == (2 * output + (pick(t1, output) > 0))[:, None]
            rivals = (groups // 2 == output[:, None]) & ~allowed
        z = self.autoencoder.encode(x).flatten(1)
        distances = torch.cdist(z, self.members.flatten(0, 1)).unflatten(1, self.members.shape[:2])
        nearest, which = distances.topk(min(self.settings.neighbours or 1, MEMBERS), largest=False)
        real = nearest < FAR / 2
        shares = real / real.sum(2, keepdim=True).clamp(min=1)
        group = (nearest * shares).sum(2).masked_fill(~(allowed & real.any(2)), torch.inf).argmin(1)
        rows = torch.arange(len(x), device=x.device)
        prototype = (self.members[group[:, None], which[rows, group]] * shares[rows, group, :, None]).sum(1)
        return Aim(allowed, rivals, prototype, group)

    def _shortfall(self, x: Tensor, aim: Aim) -> Tensor:
        """Negative once the classifier accepts `x`."""
        chances = self._chances(x)
        return (chances * aim.rivals).amax(1) - (chances * aim.allowed).amax(1) + self.settings.margin

    def loss(self, at: Tensor, x: Tensor, aim: Aim, weight: Tensor) -> Tensor:
        """The smooth part of each image's cost. The L1 part is the shrinking in `_descend`."""
        z = self.autoencoder.encode(at)
        return (
            weight * F.relu(self._shortfall(at, aim))
            + _squares(at - x)
            + self.settings.reconstruction_weight * _squares(self.autoencoder.decode(z) - at)
            + self.settings.prototype_weight * _squares(z.flatten(1) - aim.prototype)
        )

    def _descend(self, x: Tensor, aim: Aim, weight: Tensor) -> Iterator[Tensor]:
        """FISTA's iterates."""
        settings, current, ahead = self.settings, x, x
        for step in range(settings.search_steps):
            at = ahead.detach().requires_grad_()
            with torch.enable_grad(), torch.autocast(x.device.type, torch.bfloat16, settings.precision == "bf16"):
                loss = self.loss(at, x, aim, weight).sum()
            (slope,) = torch.autograd.grad(loss, at)
            rate = settings.search_rate * math.sqrt(1 - step / settings.search_steps)
            change = ahead - rate * slope.clamp(-GRADIENT_LIMIT, GRADIENT_LIMIT) - x
            previous, current = current, (x + F.softshrink(change, settings.sparsity_weight)).clamp(0, 1)
            ahead = (current + step / (step + 3) * (current - previous)).clamp(0, 1)
            yield current

    @torch.no_grad()
    def search(self, x: Tensor, aim: Aim) -> Found:
        settings, deadline = self.settings, time.monotonic() + self.settings.search_seconds
        best, tried, least = x.clone(), x, x.new_full((len(x),), torch.inf)
        weight = torch.full_like(least, settings.prediction_weight)
        low, high, late = torch.zeros_like(least), least.clone(), False
        for number in range(settings.search_rounds):
            succeeded = torch.zeros_like(least, dtype=torch.bool)
            for iterate in self._descend(x, aim, weight):
                # The best iterate lies on the boundary, so it is judged as it will be stored: in 8 bits.
                tried = (iterate * 255).round() / 255
                size = settings.sparsity_weight * (tried - x).abs().sum((1, 2, 3)) + _squares(tried - x)
                rows = ((size < least) | ~succeeded).nonzero()[:, 0]
                if len(rows):
                    rows = rows[self._shortfall(tried[rows], aim.rows(rows)) < 0]
                    succeeded[rows] = True
                    rows = rows[size[rows] < least[rows]]
                    best[rows], least[rows] = tried[rows], size[rows]
                if late := time.monotonic() > deadline:
                    break
            if late or number + 1 == settings.search_rounds:
                break
            low, high = torch.where(succeeded, low, weight), torch.where(succeeded, weight, high)
            weight = torch.where(high.isinf(), 10 * weight, (low + high) / 2)
        return Found(torch.where(least.isinf().view(-1, 1, 1, 1), tried, best), least.isfinite(), late)

    def edit(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor) -> Tensor:
        return self.search(x, self.aim(x, t0, t1, output, torch.zeros_like(output, dtype=torch.bool))).images - x

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.autoencoder.decode(self.autoencoder.encode(x))


def _squares(values: Tensor) -> Tensor:
    return values.square().flatten(1).sum(1)
