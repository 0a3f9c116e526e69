"""The settings of the slides' systems (Guyomard et al., 2021): two autoencoders, and the search that they guide."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from cfx_dist.config.methods import ClassifierTrainingSettings
from cfx_dist.config.run import DataFacts, GeneratorSettings, RunSettings
from cfx_dist.errors import UserError


class SlidesShape(RunSettings):
    SHAPE: ClassVar = ("latent_size",)

    latent_size: PositiveInt | None = None
    """Squeeze the latent into this many numbers, such as 2. Default: keep a grid of half the image's side."""

    input_noise: NonNegativeFloat = 0.6
    """The autoencoder learns to remove noise of up to this deviation. Without that, the search draws stripes."""

    def defaults(self, data: DataFacts) -> dict[str, Any]:
        if not data.side:
            raise UserError(f"data holds vectors, and `{self.method}` needs images. Use `vector-cae` instead.")
        return super().defaults(data) | {"steps": 1000, "learning_rate": 2e-3}


class PlainAutoencoderSettings(SlidesShape):
    method: Literal["plain-autoencoder"] = "plain-autoencoder"
    """Which networks and losses to train."""


class SupervisedAutoencoderSettings(SlidesShape, ClassifierTrainingSettings):
    method: Literal["supervised-autoencoder"] = "supervised-autoencoder"  # type: ignore[assignment]
    """Which networks and losses to train."""
    network: Literal["supervised-autoencoder"] = "supervised-autoencoder"
    """The plain autoencoder, with a classifier on its latent."""
    reconstruction_weight: NonNegativeFloat = 10
    """Of the mean squared error of a pixel, beside the classification loss: the slides' λ."""


class SearchSettings(SlidesShape, GeneratorSettings):
    """The defaults are those of Van Looveren and Klaise for MNIST. Every norm is a sum over an image."""

    OPERATIONAL: ClassVar = RunSettings.OPERATIONAL | {"search_seconds"}

    method: Literal["prototype-search"] = "prototype-search"
    """Which networks and losses to train."""
    autoencoder: str | None = None
    """A run of `plain-autoencoder` or `supervised-autoencoder`. Default: train a plain one first, inside `out`."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`bf16` speeds up the search's gradients where the device has it. Iterates are judged in fp32 regardless."""
    test_images: PositiveInt = 200
    """Score on at most this many held-out images. Each costs two searches."""
    search_steps: PositiveInt = 1000
    """FISTA steps in a round."""
    search_rounds: PositiveInt = 2
    """Searches for each image, between which the weight of the classifier's term is adjusted."""
    search_rate: PositiveFloat = 0.01
    """The size of the first gradient step."""
    search_seconds: PositiveFloat = 300
    """The most time for one batch of `batch_size` images. The best found by then is kept."""
    prediction_weight: PositiveFloat = 1
    """Of the classifier's term in the first round: c."""
    margin: NonNegativeFloat = 0
    """How far the new class's probability must lead the old one's: κ."""
    sparsity_weight: NonNegativeFloat = 0.1
    """Each step shrinks every pixel's change by this: β."""
    reconstruction_weight: NonNegativeFloat = 100
    """Of the autoencoder's squared error on the counterfactual: γ."""
    prototype_weight: NonNegativeFloat = 100
    """Of the squared distance from the counterfactual's latent to the prototype: θ."""
    neighbours: PositiveInt | None = None
    """A prototype is the mean of this many of a class's nearest latents. Default: of the whole class."""

    def first_stage(self) -> type[RunSettings]:
        return PlainAutoencoderSettings
