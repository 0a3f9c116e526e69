"""What the training loop, the evaluation and the export ask of a method."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfx_dist.classifiers.frozen import Classifier, autocast
from cfx_dist.config.registry import method_class
from cfx_dist.config.run import RunSettings
from cfx_dist.data.loader import Batch, Loader
from cfx_dist.data.manifest import Label
from cfx_dist.data.transforms import to_float, warp
from cfx_dist.methods.marks import MarkEditor
from cfx_dist.methods.targets import TargetSampler

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Task:
    """What a method is built for."""

    shape: Sequence[int]  # [H, W, C], or [D]
    labels: Sequence[Label] = ()
    finding: str | None = None
    classifier: Classifier | None = None
    precision: torch.dtype = torch.float32  # of training
    fresh: bool = True  # False when stored weights are about to be loaded
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """The classifier's log-odds, in the precision of training."""
        assert self.classifier is not None
        with autocast(self.device, self.precision):
            return self.classifier(x)


@dataclass(frozen=True)
class TrainingData:
    train: Loader
    validation: Loader
    log_odds: Tensor = field(default_factory=lambda: torch.empty(0))  # the classifier's for `train`, [N, K]
    sampling_weights: np.ndarray | None = None  # how often to draw each row. Default: all alike
    setup_rows: int | None = None  # the most images that `Method.setup` may read. Default: all
    marks: Tensors = field(default_factory=dict)  # the state of a MarkEditor, if an audit found marks


class Method(nn.Module):
    """Networks and their named losses. All randomness belongs in `prepare`, so that `forward` is a pure function."""

    def __init__(self, task: Task, augment: bool = False) -> None:
        super().__init__()
        self.task, self.augment = task, augment

    @property
    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def muon_parameters(self) -> list[nn.Parameter]:
        """The weights that get orthogonalised updates, which learn faint features (a colour, a rib) far sooner."""
        return []

    def setup(self, data: TrainingData) -> TrainingData:
        """Learn what is needed from the data before the first step, without gradients. Returns what to train on."""
        return data

    def pixels(self, batch: Batch) -> Tensor:
        """A batch as float images, augmented while training."""
        return self.augmented(to_float(batch.images))

    def augmented(self, x: Tensor) -> Tensor:
        return warp(x) if self.augment and self.training and x.ndim == 4 else x

    def prepare(self, batch: Batch) -> Tensors:
        """A step's images, targets and noise, each with the batch first. Runs without gradients."""
        return {"x": self.pixels(batch)}

    def loss_weights(self, progress: float) -> dict[str, float]:
        """The weight of each loss when `progress` of the steps are done."""
        raise NotImplementedError

    def active_losses(self, progress: float) -> tuple[str, ...]:
        """The names of the losses whose weight is not 0."""
        return tuple(name for name, weight in self.loss_weights(progress).items() if weight)

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        """Each loss in `wanted`, unweighted, as a mean over the batch. Others may be left out to save time."""
        raise NotImplementedError

    def computed(self, wanted: tuple[str, ...]) -> tuple[str, ...]:
        """What to pass to `forward` for the losses `wanted`. Each different value is compiled separately."""
        return wanted

    def after_step(self, step: int, average: Callable[[Tensor], Tensor]) -> None:
        """Update running statistics. `average` takes the mean of a tensor over all workers."""

    def preview(self, x: Tensor) -> list[Tensor]:
        """Rows of pictures that show how training is going."""
        return []

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, Any]:
        """Scores of its own on held-out data, for `scores.json`."""
        return {}

    def metadata(self) -> dict[str, Any]:
        """Facts to store beside the weights."""
        return {}


class Generator(Method):
    """A method that explains a classifier."""

    clipping_limit = 1.0
    """The share of an image's pixels that the strength search may turn black or white."""

    def __init__(self, task: Task, augment: bool = False) -> None:
        super().__init__(task, augment)
        assert task.classifier is not None
        self.classifier = task.classifier
        self.targets = TargetSampler(task.classifier.outputs)
        self.marks: MarkEditor | None = None

    def setup(self, data: TrainingData) -> TrainingData:
        return replace(data, sampling_weights=self.targets.calibrate(data.log_odds))

    def prepare(self, batch: Batch) -> Tensors:
        x = self.pixels(batch)
        t0 = self.task.predict(x)
        t1, output = self.targets.draw(t0)
        return {"x": x, "t0": t0, "t1": t1, "output": output}

    def edit(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor) -> Tensor:
        """What to add to images `x`, with log-odds `t0` [N, K], for the classifier to say `t1` of `output` [N]."""
        raise NotImplementedError

    def edits(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        """`edit` and then, if the method has marks, their part of it and how much of each [N] that is."""
        return (self.edit(x, t0, t1, output),)

    def metadata(self) -> dict[str, Any]:
        return {"outputs": self.classifier.outputs.model_dump()}

    def reconstruct(self, x: Tensor) -> Tensor | None:
        """`x` through the method's autoencoder, if it has one."""
        autoencoder = getattr(self, "autoencoder", None)
        return None if autoencoder is None else autoencoder(x)

    def preview(self, x: Tensor) -> list[Tensor]:
        t0 = self.classifier(x)
        edit = self.edit(x, t0, *self.targets.flip(t0, self.targets.explained[0].expand(len(x))))
        return [x, x + edit, 0.5 + 2 * edit]


def build_method(settings: RunSettings, task: Task, implementation: type[Method] | None = None) -> Any:
    """The method, by default the registry's, with its first weights, which depend on the seed alone."""
    torch.default_generator.manual_seed(settings.seed)
    if task.device.type == "cuda":
        torch.cuda.manual_seed(settings.seed)
    build: Any = implementation or method_class(settings.method)
    return build(settings, task).to(task.device, memory_format=torch.channels_last)


def squared_errors(first: Tensor, second: Tensor) -> Tensor:
    """[N, values]."""
    return (first - second).square().flatten(1)
