"""The settings that every recipe takes."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from cfx_dist.config.base import Settings
from cfx_dist.config.classifier import ClassifierSettings

PASSES_OVER_DATA = 3
SMALL_SIDE = 96  # Images up to this size train in minutes on a CPU, so `effort` changes nothing for them.
TWIN_SIDE = 64

Path = Annotated[str, Field(min_length=1)]


@dataclass(frozen=True)
class DataFacts:
    """What the defaults depend on."""

    shape: tuple[int, ...]  # [H, W, C], or [D]
    count: int  # of training images

    @property
    def side(self) -> int:
        """The longer side of an image; 0 for vectors."""
        return max(self.shape[:2]) if len(self.shape) == 3 else 0


class RunSettings(Settings):
    OPERATIONAL: ClassVar[frozenset[str]] = frozenset(
        {"data", "out", "workers", "gpus_per_worker", "cpus_per_worker", "precision", "compile", "loader"}
        | {"cache_gb", "checkpoint_seconds", "max_failures", "classifier.path", "classifier.weights", "autoencoder"}
    )
    """Keys that may change when a run resumes. Data and models may move: their contents are compared instead."""
    SHAPE: ClassVar[tuple[str, ...]] = ()
    """Keys that decide the shape of the method's autoencoder."""

    method: str
    """Which networks and losses to train."""
    data: Path
    """The folder or URI that `cfx pack` wrote."""
    out: Path
    """The run's folder or URI."""
    effort: Literal["low", "high"] | None = None
    """Above 96 px, `low` means smaller networks and fewer steps. Default: `high` on a GPU, and `low` without one."""
    steps: PositiveInt | None = None
    """Updates to make. Default: by image size and effort, and more for a large data set."""
    batch_size: PositiveInt | None = None
    """Images in one update, over all workers. Default: the image size's own, or half of it for each worker if more."""
    learning_rate: PositiveFloat | None = None
    """The optimiser's peak rate. Default: by image size."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """How the rate changes after its warm-up."""
    patience: PositiveInt | None = None
    """Stop after this many validations without a lower loss, and keep the best weights. Default: never stop early."""
    validate_every: PositiveInt | None = None
    """With `patience`: the steps between validations. Default: as often as the losses are logged."""
    augment: bool | None = None
    """Shift, zoom and turn half of the images a little. Default: on above 40 px."""
    seed: NonNegativeInt = 0
    """Decides the first weights, the order of the images and all noise."""
    workers: PositiveInt = 1
    """Processes that train together."""
    gpus_per_worker: Annotated[float, Field(ge=0, le=1)] | None = None
    """Default: 1 if the cluster has or can start GPUs, otherwise 0."""
    cpus_per_worker: PositiveInt | None = None
    """Default: an even share of a node."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`auto` is bf16 where the device has it, fp16 with loss scaling on older GPUs, and fp32 on other CPUs."""
    compile: bool | None = None
    """Compile the step, with CUDA graphs on a GPU. Default: on a GPU, when enough steps remain to repay it."""
    loader: Literal["auto", "dali", "webdataset"] = "auto"
    """What decodes the shards. `auto` is DALI, but webdataset with Pillow for data that a CPU caches."""
    cache_gb: NonNegativeFloat | None = None
    """Keep the splits that fit in this decoded on the device. Default: 2 on a CPU, or 30% of a worker's GPU."""
    checkpoint_seconds: NonNegativeFloat = 60
    """Time between checkpoints."""
    max_failures: NonNegativeInt = 3
    """How often lost workers are replaced before the run gives up."""

    def defaults(self, data: DataFacts) -> dict[str, Any]:
        """Values for the settings left at None. `steps` and `batch_size` are those for one worker and little data."""
        return {"steps": 1000, "batch_size": 64, "learning_rate": 2e-3, "augment": data.side > 40}

    def reduced(self, data: DataFacts) -> bool:
        """Whether the defaults are cut down so that large images finish on a CPU."""
        return self.effort == "low" and data.side > SMALL_SIDE

    def without_paths(self) -> dict[str, Any]:
        """For files that get passed on. A path may hold a user's or a hospital's name."""
        paths: Any = dict.fromkeys(("data", "out", "autoencoder", "lpips_weights"), True)
        return self.model_dump(exclude=paths | {"classifier": {"path", "weights"}})

    def first_stage(self) -> "type[RunSettings] | None":
        """The settings of the frozen autoencoder that the method needs, unless `autoencoder` names a run."""
        return None

    def resolved(self, data: DataFacts, on_gpu: bool = False) -> Self:
        """These settings with every default that follows from the data and the device filled in."""
        if self.effort is None:
            return self.but(effort="high" if on_gpu else "low").resolved(data)
        values = self.defaults(data)
        each = math.ceil(max(values["batch_size"] / self.workers, values["batch_size"] / 2))
        values["batch_size"] = self.batch_size or each * self.workers
        passes = 1 if self.reduced(data) else PASSES_OVER_DATA
        values["steps"] = max(values["steps"], math.ceil(passes * data.count / values["batch_size"]))
        return self.but(**{key: value for key, value in values.items() if getattr(self, key) is None})


class GeneratorSettings(RunSettings):
    """What every recipe that explains a classifier takes."""

    classifier: ClassifierSettings
    """The model to explain. `classifier=…` is short for `classifier.path=…`."""
    twin_steps: PositiveInt | None = None
    """Updates for the twins that confirm flips. Default: ten passes over the data, kept between 600 and 2,000."""
    twin_size: NonNegativeInt | None = None
    """The twins see images shrunk to this side, or with 0, as packed. Default: 64 at low effort above 96 px."""
    test_images: PositiveInt = 2000
    """Score on at most this many held-out images."""
    report_images: bool = True
    """With `false`, the report and TensorBoard hold no picture made from the data."""

    @field_validator("classifier", mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    def defaults(self, data: DataFacts) -> dict[str, Any]:
        return super().defaults(data) | {
            "twin_steps": min(max(10 * data.count // 64, 600), 2000),
            "twin_size": TWIN_SIDE if self.reduced(data) else 0,
        }
