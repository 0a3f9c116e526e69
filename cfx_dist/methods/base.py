"""What the training loop, the evaluation and the export ask of a method."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfx_dist.classifiers.classifier import Classifier
from cfx_dist.classifiers.devices import autocast
from cfx_dist.config.run import RunSettings
from cfx_dist.data.augment import to_float, warp
from cfx_dist.data.loaders import Batch
from cfx_dist.data.manifest import Label
from cfx_dist.methods.targets import Targets

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Task:
    """What a method is built for."""

    shape: Sequence[int]  # [H, W, C], or [D]
    labels: Sequence[Label] = ()
    finding: str | None = None
    classifier: Classifier | None = None
    fresh: bool = True  # False when stored weights are about to be loaded
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


@dataclass(frozen=True)
class Survey:
    """What is known about each training row before training starts."""

    labels: np.ndarray  # [N, L]
    log_odds: Tensor = field(default_factory=lambda: torch.empty(0))  # [N, K], when there is a classifier


class Method(nn.Module):
    """Networks and their named losses. All randomness belongs in `prepare`, so that `forward` is a pure function."""

    on_latents = False
    """Whether the batches of training and validation hold `latent` of each image, which is computed once."""

    def __init__(self, settings: RunSettings, task: Task) -> None:
        super().__init__()
        self.task, self.augment = task, bool(settings.augment)
        self.precision = torch.float32  # set by the loop, for networks that `prepare` runs

    def matrices(self) -> list[nn.Parameter]:
        """The weights that get orthogonalised updates, which learn faint features (a colour, a rib) far sooner."""
        return []

    def start(self, survey: Survey) -> np.ndarray:
        """Learn what is needed from the survey. Returns how often to draw each training row."""
        return np.ones(len(survey.labels))

    def pixels(self, batch: Batch) -> Tensor:
        """A batch as float images, augmented while training."""
        return self.augmented(to_float(batch.images))

    def augmented(self, x: Tensor) -> Tensor:
        return warp(x) if self.augment and self.training and x.ndim == 4 else x

    def prepare(self, batch: Batch) -> Tensors:
        """A step's images, targets and noise, each with the batch first. Runs without gradients."""
        return {"x": self.pixels(batch)}

    def weights(self, progress: float) -> dict[str, float]:
        """The weight of each loss when `progress` of the steps are done."""
        raise NotImplementedError

    def active_losses(self, progress: float) -> tuple[str, ...]:
        """The names of the losses whose weight is not 0."""
        return tuple(name for name, weight in self.weights(progress).items() if weight)

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        """Each loss in `wanted`, unweighted, as a mean over the batch. Others may be left out to save time."""
        raise NotImplementedError

    def computed(self, wanted: tuple[str, ...]) -> tuple[str, ...]:
        """What to pass to `forward` for the losses `wanted`. Each different value is compiled separately."""
        return wanted

    def after_step(self, step: int, average: Callable[[Tensor], Tensor]) -> None:
        """Update running statistics. `average` takes the mean of a tensor over all workers."""

    def study(self, images: Iterable[Tensor]) -> None:
        """Learn what needs a pass over the training images, before the first step."""

    def latent(self, x: Tensor) -> Tensor | None:
        """The flat latents of images `x`, if the method has an autoencoder."""
        autoencoder = getattr(self, "autoencoder", None)
        return None if autoencoder is None else autoencoder.encode(x).flatten(1)

    def preview(self, x: Tensor) -> list[Tensor]:
        """Rows of pictures that show how training is going."""
        return []

    def measure(self, batches: Iterable[Batch]) -> dict[str, Any]:
        """Scores of its own on held-out data, for `scores.json`."""
        return {}

    def header(self) -> dict[str, Any]:
        """Facts to store beside the weights."""
        return {}


class Generator(Method):
    """A method that explains a classifier."""

    searches = False
    """Whether it optimises each image by itself. It then has nothing to train, and no ONNX file."""
    clipping_limit = 1.0
    """The share of an image's pixels that the strength search may turn black or white."""

    def __init__(self, settings: RunSettings, task: Task) -> None:
        super().__init__(settings, task)
        assert task.classifier is not None
        self.classifier = task.classifier
        self.targets = Targets(task.classifier.outputs)

    def start(self, survey: Survey) -> np.ndarray:
        return self.targets.calibrate(survey.log_odds)

    def prepare(self, batch: Batch) -> Tensors:
        x = self.pixels(batch)
        with autocast(x.device, self.precision):
            t0 = self.classifier(x)
        t1, output = self.targets.draw(t0)
        return {"x": x, "t0": t0, "t1": t1, "output": output}

    def edit(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor) -> Tensor:
        """What to add to images `x`, with log-odds `t0` [N, K], for the classifier to say `t1` of `output` [N]."""
        raise NotImplementedError

    def header(self) -> dict[str, Any]:
        return {"outputs": self.classifier.outputs.model_dump()}

    def readings(self, x: Tensor, turn: Tensor, share: Tensor) -> Tensors:
        """What the thesis' metrics are made from, for its own generators. `turn` and `share` [N] are uniform draws."""
        return {}

    def reconstruct(self, x: Tensor) -> Tensor | None:
        """`x` through the method's autoencoder, if it has one."""
        return None

    def preview(self, x: Tensor) -> list[Tensor]:
        t0 = self.classifier(x)
        edit = self.edit(x, t0, *self.targets.flip(t0, self.targets.explained[0].expand(len(x))))
        return [x, x + edit, 0.5 + 2 * edit]
