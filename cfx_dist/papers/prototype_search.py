"""The prototype search (Van Looveren and Klaise, 2021), as the slides use it, for a whole batch at once.

It learns nothing. For each image it descends on the pixels, towards the mean latent of another class, and keeps the
smallest change that the classifier accepts. It needs gradients, so it runs on torch, from a file of its own.
"""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cfx_dist.classifiers.factory import reload_classifier
from cfx_dist.classifiers.formats import PythonModel
from cfx_dist.classifiers.probes import probe_images
from cfx_dist.classifiers.stored import StoredClassifier, probe_of
from cfx_dist.config.classifier import FROM_PYTHON
from cfx_dist.config.commands import EvaluateSettings
from cfx_dist.config.recipes import build_settings, restore_settings
from cfx_dist.config.run import RunSettings
from cfx_dist.data.loader import Loader
from cfx_dist.data.transforms import to_bytes, to_float
from cfx_dist.errors import UserError
from cfx_dist.gpu import torch_device
from cfx_dist.inference.engine import ModelCard
from cfx_dist.inference.onnx_export import export_generator
from cfx_dist.inference.torch_engine import TorchEngine, engine_for
from cfx_dist.methods.base import Generator, Task, TrainingData, squared_errors
from cfx_dist.methods.targets import gather
from cfx_dist.ort import Device
from cfx_dist.papers.autoencoder import open_autoencoder
from cfx_dist.papers.nets import prototype_autoencoder
from cfx_dist.papers.settings import SearchSettings
from cfx_dist.storage.location import Location
from cfx_dist.storage.tensors import encode_tensors, load_tensors

MEMBERS = 512  # of each group, among which `neighbours` are found
GRADIENT_LIMIT = 1000.0
FAR = 1e9  # where the members lie that a group lacks
TIMED_STEPS = 4


@dataclass(frozen=True)
class SearchTarget:
    """What each image is searched for. A group is a softmax's class, or either class of another kind of output."""

    allowed: Tensor  # bool [N, groups]: where it may end
    rivals: Tensor  # bool [N, groups]: what those must beat
    prototype: Tensor  # [N, L]
    group: Tensor  # [N]: the prototype's

    def rows(self, chosen: Tensor) -> SearchTarget:
        return SearchTarget(self.allowed[chosen], self.rivals[chosen], self.prototype[chosen], self.group[chosen])


@dataclass(frozen=True)
class SearchResult:
    images: Tensor  # the best counterfactuals, or the last tries
    valid: Tensor  # bool [N]
    out_of_time: bool


class PrototypeSearch(Generator):
    members: Tensor  # [groups, M, L]: latents of training images, or with M of 1, their mean

    def __init__(self, settings: SearchSettings, task: Task, autoencoder: Any = None) -> None:
        super().__init__(task, settings.augment)
        if autoencoder is None and not self.classifier.network.differentiable:
            raise UserError(
                "classifier has no gradient, and the search needs one for every image. Give a torch or ONNX model, "
                "or use `cfx evaluate RUN --baselines prototypes`, where the run's student supplies it."
            )
        self.settings = settings
        self.autoencoder = autoencoder or prototype_autoencoder(task.shape, settings.latent_size).freeze()
        groups = len(self.classifier.outputs.names) * (1 if self.targets.softmax else 2)
        height, width, channels = task.shape
        blank = torch.zeros(1, channels, height, width, device=next(self.parameters()).device)
        size = self.autoencoder.encode(blank).numel()
        self.register_buffer("members", blank.new_full((groups, MEMBERS if settings.neighbours else 1, size), FAR))

    def setup(self, data: TrainingData) -> TrainingData:
        self.gather_latents(data.train.floats(data.setup_rows))
        return super().setup(data)

    @torch.no_grad()
    def gather_latents(self, images: Iterable[Tensor]) -> None:
        """Those of each group, by the classifier's predictions."""
        totals, counts = torch.zeros_like(self.members[:, 0]), [0] * len(self.members)
        for x in images:
            z, p = self.autoencoder.encode(x).flatten(1), self._probabilities(x)
            inside = p == p.amax(1, keepdim=True) if self.targets.softmax else p > 0.5
            for group, rows in enumerate(inside.T):
                own, room = z[rows], self.members[group, counts[group] :]
                room[: len(own)] = own[: len(room)]
                totals[group] += own.sum(0)
                counts[group] += len(own)
        for group, count in enumerate(counts):
            if count and not self.settings.neighbours:
                self.members[group] = totals[group] / count

    def _probabilities(self, x: Tensor) -> Tensor:
        """The probability of each group."""
        t = self.classifier(x)
        return (t if self.targets.softmax else torch.stack([-t, t], 2).flatten(1)).sigmoid()

    def aim(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor, free: Tensor) -> SearchTarget:
        """Where `free` [N] is set, any other class of a softmax will do, and the nearest one gives the prototype."""
        groups = torch.arange(len(self.members), device=x.device)
        if self.targets.softmax:
            named = ~free & (gather(t1, output) > gather(t0, output))
            others = ~self.targets.chosen(torch.where(free, t0.argmax(1), output))
            allowed = torch.where(named[:, None], self.targets.chosen(output), others)
            allowed &= torch.isin(groups, self.targets.explained)
            rivals = ~allowed
        else:
            allowed = groups == (2 * output + (gather(t1, output) > 0))[:, None]
            rivals = (groups // 2 == output[:, None]) & ~allowed
        z = self.autoencoder.encode(x).flatten(1)
        distances = torch.cdist(z, self.members.flatten(0, 1)).unflatten(1, self.members.shape[:2])
        nearest, which = distances.topk(min(self.settings.neighbours or 1, MEMBERS), largest=False)
        real = nearest < FAR / 2
        shares = real / real.sum(2, keepdim=True).clamp(min=1)
        group = (nearest * shares).sum(2).masked_fill(~(allowed & real.any(2)), torch.inf).argmin(1)
        rows = torch.arange(len(x), device=x.device)
        prototype = (self.members[group[:, None], which[rows, group]] * shares[rows, group, :, None]).sum(1)
        return SearchTarget(allowed, rivals, prototype, group)

    def _shortfall(self, x: Tensor, aim: SearchTarget) -> Tensor:
        """Negative once the classifier accepts `x`."""
        p = self._probabilities(x)
        return (p * aim.rivals).amax(1) - (p * aim.allowed).amax(1) + self.settings.margin

    def loss(self, at: Tensor, x: Tensor, aim: SearchTarget, weight: Tensor) -> Tensor:
        """The smooth part of each image's cost. The L1 part is the shrinking in `_descend`."""
        z = self.autoencoder.encode(at)
        return (
            weight * F.relu(self._shortfall(at, aim))
            + squared_errors(at, x).sum(1)
            + self.settings.reconstruction_weight * squared_errors(self.autoencoder.decode(z), at).sum(1)
            + self.settings.prototype_weight * squared_errors(z.flatten(1), aim.prototype).sum(1)
        )

    def _descend(self, x: Tensor, aim: SearchTarget, weight: Tensor) -> Iterator[Tensor]:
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
    def search(self, x: Tensor, aim: SearchTarget) -> SearchResult:
        settings, deadline = self.settings, time.monotonic() + self.settings.search_seconds
        best, tried, least = x.clone(), x, x.new_full((len(x),), torch.inf)
        weight = torch.full_like(least, settings.prediction_weight)
        low, high, late = torch.zeros_like(least), least.clone(), False
        for number in range(settings.search_rounds):
            succeeded = torch.zeros_like(least, dtype=torch.bool)
            for iterate in self._descend(x, aim, weight):
                # The best iterate lies on the boundary, so it is judged as it will be stored: in 8 bits.
                tried = (iterate * 255).round() / 255
                size = settings.sparsity_weight * (tried - x).abs().sum((1, 2, 3)) + squared_errors(tried, x).sum(1)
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
        return SearchResult(torch.where(least.isinf().view(-1, 1, 1, 1), tried, best), least.isfinite(), late)

    def edit(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor) -> Tensor:
        return self.search(x, self.aim(x, t0, t1, output, torch.zeros_like(output, dtype=torch.bool))).images - x


@engine_for.register(PrototypeSearch)
class SearchEngine(TorchEngine):
    def __init__(self, generator: PrototypeSearch) -> None:
        super().__init__(generator)
        self.search, self.batch_size = generator, generator.settings.batch_size

    def forward(self, image: Tensor, target: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        x, classifier, targets = to_float(image), self.search.classifier, self.search.targets
        t0 = classifier(x)
        t1, moved, flip = self.graph.aim(target, output, t0, classifier.readout.to_value(t0))
        aim = self.search.aim(x, t0, t1, moved, flip)
        found = self.search.search(x, aim)
        asked = (t1 != t0).any(1)
        redrawn = torch.where(asked.view(-1, 1, 1, 1), found.images, x)
        after, goal = classifier(redrawn), gather(t1, moved)
        if targets.softmax:
            # A flip may end in any other class, and not only in the runner-up.
            moved = torch.where(flip, torch.where(found.valid, after.argmax(1), aim.group), moved)
        edit = (redrawn - x).permute(0, 2, 3, 1)
        return to_bytes(redrawn), edit, t0, after, goal, moved, *x.new_empty(2, 0), asked & found.out_of_time

    def seconds_for_an_image(self, timed: Callable[[TorchEngine], float]) -> float:
        """A few steps of the search, scaled up to all of them or to its time limit."""
        settings, brief = self.search.settings, copy.copy(self.search)
        brief.settings = settings.replace(search_steps=TIMED_STEPS, search_rounds=1)
        whole = timed(SearchEngine(brief)) / TIMED_STEPS * settings.search_steps * settings.search_rounds
        return min(whole, settings.search_seconds / settings.batch_size)


@export_generator.register
def _export(search: PrototypeSearch, card: ModelCard, images: np.ndarray, *_: Any) -> bytes:
    """All that `StoredSearch` needs, apart from the classifier, which the settings name and the header identifies."""
    settings, classifier = search.settings, search.classifier
    probe = probe_of(classifier, settings.classifier, images[:0], search.task.device)
    own = settings.without_paths() | {"data": "-", "out": "-", "classifier": settings.classifier.model_dump()}
    stated = card.model_dump() | {"classifier_inside": False, "probe": probe}
    header = {"settings": own, "card": stated, "classifier": classifier.network.fingerprint}
    return encode_tensors(search.state_dict(), header)


class StoredSearch(SearchEngine):
    def __init__(self, file: Location, named: PythonModel | str | None, device: Device, seconds: float | None) -> None:
        tensors, header = load_tensors(file)
        if "card" not in header:
            raise UserError(f"{file} holds weights alone. Give a generator's model.onnx, or a `prototype-search` run.")
        place = torch_device(None if device == "auto" else device == "cuda", "Use the device cpu.")
        self.card, self.on_gpu = ModelCard.model_validate(header["card"]), place.type == "cuda"
        settings: Any = restore_settings(header["settings"], {"search_seconds": seconds} if seconds else {})
        model, path = (None, named) if isinstance(named, str | None) else (named, FROM_PYTHON)
        stored, images = StoredClassifier.find(file.parent, settings.classifier, path), probe_images(self.card.shape)
        classifier = reload_classifier(stored.settings, torch.tensor(images, device=place), self.card.outputs, model)
        self.probe = probe_of(classifier, stored.settings, images[:0], place)
        stored.require_same(classifier, header["classifier"], self.card.probe, self.probe)
        if not classifier.network.differentiable:
            raise UserError(
                f"The search needs a gradient, and {stored.settings.path} has none. Name the classifier's torch form "
                "with --classifier."
            )
        search = PrototypeSearch(settings, Task(self.card.shape, classifier=classifier))
        search.load_state_dict(tensors)
        super().__init__(search.to(place, memory_format=torch.channels_last).eval())  # type: ignore[call-overload]


def search_baseline(
    task: Task, rival: Generator, rivals_settings: RunSettings, train: Loader, options: EvaluateSettings
) -> Generator:
    """The search with its published settings, for the targets of `rival`."""
    autoencoder = getattr(rival, "autoencoder", None)
    if options.autoencoder:
        autoencoder = open_autoencoder(Location.of(options.autoencoder), task, "--autoencoder")
    if autoencoder is None or len(task.shape) == 1:
        raise UserError("`prototypes` needs images and their autoencoder. Name such a run with --autoencoder.")
    own = {"method": "prototype-search", "batch_size": 64, "search_seconds": options.search_seconds}
    settings: Any = build_settings(rivals_settings.model_dump(include={"data", "out", "classifier"}), own)
    search = PrototypeSearch(settings.resolve(train.split.info), task, autoencoder)
    search.targets.load_state_dict(rival.targets.state_dict())
    search.gather_latents(train.floats())
    return search.to(task.device)
