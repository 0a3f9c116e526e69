"""The settings of the thesis' systems (Martinsson, 2026). The numbers in brackets are its sections."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveInt

from cfx_dist.config.methods import ClassifierTrainingSettings
from cfx_dist.config.run import DataFacts, GeneratorSettings, RunSettings
from cfx_dist.errors import UserError

LEAST_STEPS = 1000


class ThesisSchedule(RunSettings):
    """Trains for the published number of epochs, and validates after each."""

    EPOCHS: ClassVar[dict[str, tuple[int, int]]]
    """The most epochs and the patience, for each kind of data that the system takes."""

    schedule: Literal["cosine", "constant"] = "constant"
    """How the rate changes after its warm-up. The noise of a constant one drives the condition out of the latent."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "fp32"
    """`auto` is bf16 where the device has it: faster, but too coarse for a consistency R² of 0.9999."""

    def defaults(self, data: DataFacts) -> dict[str, Any]:
        kind = "images" if data.side else "vectors"
        if kind not in self.EPOCHS:
            other, instead = ("vectors", "joint") if data.side else ("images", "vector-cae")
            raise UserError(f"data holds {kind}, and `{self.method}` needs {other}. Use `{instead}` instead.")
        epochs, patience = self.EPOCHS[kind]
        batch_size = self.batch_size or 32
        epoch = math.ceil(data.count / batch_size)
        return super().defaults(data) | {
            "steps": max(epochs * epoch, LEAST_STEPS),
            "batch_size": batch_size,
            "learning_rate": 1e-3,
            "patience": patience,
            "validate_every": epoch,
            "augment": False,
        }

    def resolved(self, data: DataFacts, on_gpu: bool = False) -> Self:
        # An epoch's length follows from the batch, and the batch from the workers.
        first = super().resolved(data, on_gpu)
        return RunSettings.resolved(self.but(effort=first.effort, batch_size=first.batch_size), data)


class ThesisClassifierSettings(ThesisSchedule, ClassifierTrainingSettings):
    EPOCHS: ClassVar = {"vectors": (200, 50), "images": (10, 2)}

    method: Literal["thesis-classifier"] = "thesis-classifier"  # type: ignore[assignment]
    """Which networks and losses to train."""
    network: Literal["thesis"] = "thesis"
    """An MLP for vectors (A.1.1), and a CNN for images (A.2.1)."""


class FlatLatent(ThesisSchedule):
    SHAPE: ClassVar = ("latent_size",)

    latent_size: PositiveInt | None = None
    """Numbers in the latent. Default: 5 for vectors, and 256 for images."""

    def defaults(self, data: DataFacts) -> dict[str, Any]:
        return super().defaults(data) | {"latent_size": 256 if data.side else 5}


class ThesisAutoencoderSettings(FlatLatent):
    EPOCHS: ClassVar = {"vectors": (1000, 100), "images": (10, 2)}

    method: Literal["thesis-autoencoder"] = "thesis-autoencoder"
    """Which networks and losses to train."""


class OnThesisAutoencoder(FlatLatent):
    autoencoder: str | None = None
    """A run of `thesis/autoencoder`. Default: train one first, inside `out`, for as many steps as this run."""

    def first_stage(self) -> type[RunSettings]:
        return ThesisAutoencoderSettings


class LatentClassifierSettings(OnThesisAutoencoder, ClassifierTrainingSettings):
    EPOCHS: ClassVar = {"images": (100, 10)}

    method: Literal["thesis-latent-classifier"] = "thesis-latent-classifier"  # type: ignore[assignment]
    """Which networks and losses to train."""
    network: Literal["thesis-latent"] = "thesis-latent"
    """An MLP on the latents of a frozen autoencoder (A.2.6)."""


class ConditionalSettings(ThesisSchedule, GeneratorSettings):
    reconstruction_weight: NonNegativeFloat = 1
    """Of the squared error when the condition is the classifier's own answer: the thesis' 1 − α."""
    consistency_weight: NonNegativeFloat = 1
    """Of the squared gap between a random condition and the classifier's answer: the thesis' α or β."""
    keep_detail: bool = False
    """Add the difference of two redrawn images to the original (figure 4.13), instead of replacing the original."""


class ImageSpaceSettings(FlatLatent, ConditionalSettings):
    EPOCHS: ClassVar = {"vectors": (1000, 100), "images": (6, 2)}

    perceptual_weight: NonNegativeFloat = 0
    """Of LPIPS between an image and its reconstruction: the thesis' γ."""
    lpips_weights: str | None = None
    """A file or Hub id with torchvision's AlexNet or VGG-16. Default: AlexNet, from torchvision's cache."""
    perceptual_images: PositiveInt | None = None
    """Compute LPIPS on this many images of a worker's batch, to save time. Default: on all."""


class CaeSettings(ImageSpaceSettings):
    method: Literal["thesis-cae"] = "thesis-cae"
    """Which networks and losses to train."""


class VectorSettings(FlatLatent, ConditionalSettings):
    EPOCHS: ClassVar = {"vectors": (1000, 100)}

    method: Literal["vector-cae"] = "vector-cae"
    """Which networks and losses to train."""


class ThesisJointSettings(ImageSpaceSettings):
    method: Literal["thesis-joint"] = "thesis-joint"
    """Which networks and losses to train."""


class ThesisImageResidualSettings(OnThesisAutoencoder, ImageSpaceSettings):
    method: Literal["thesis-image-residual"] = "thesis-image-residual"
    """Which networks and losses to train."""


class LatentSpaceSettings(ConditionalSettings):
    EPOCHS: ClassVar = {"images": (100, 10)}

    method: Literal["thesis-latent"] = "thesis-latent"
    """Which networks and losses to train. `classifier` must be a run of `thesis/latent-classifier`."""
    design: Literal["cae", "residual"] = "residual"
    """The network that moves a latent: a conditional autoencoder (A.2.7) or a residual MLP (A.2.8)."""
