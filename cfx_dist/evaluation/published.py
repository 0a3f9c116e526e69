"""The two papers' scores, by their own definitions. They stand in `scores.json` under `thesis` and `slides`."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cfx_dist.config.classifier import Outputs
from cfx_dist.evaluation import latents, metrics
from cfx_dist.evaluation.evidence import Evidence
from cfx_dist.inference.engine import pick
from cfx_dist.inference.graph import TorchEngine
from cfx_dist.inference.search import Result
from cfx_dist.methods.base import Generator

Readings = dict[str, np.ndarray]


@torch.no_grad()
def read(generator: Generator, images: Iterable[Tensor]) -> Readings:
    """`generator.readings` of batches of float images. Every generator is asked for the same values."""
    rng, parts = torch.Generator().manual_seed(0), []
    for x in images:
        if not (part := generator.readings(x, *torch.rand(2, len(x), generator=rng).to(x.device))):
            return {}
        parts.append(part)
    return {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}


def thesis_scores(generator: Generator, train: Iterable[Tensor], test: Iterable[Tensor]) -> dict[str, float]:
    """3.2.2 and 4.4.3: one pass, unrounded, in the space that the generator works in. Empty for other generators."""
    if not (found := read(generator, test)):
        return {}
    seen = read(generator, train)
    pairs = [(each["latent"], each["condition"]) for each in (seen, found)]
    return {name: float(values.mean()) for name, values in found.items() if name.endswith("_loss")} | {
        "consistency_loss": float(np.square(found["answered"] - found["asked"]).mean()),
        "consistency_r2": metrics.r_squared(found["asked"], found["answered"]),
        "latent_conditional_correlation": latents.latent_correlation(*pairs[1]),
        "conditional_accuracy": latents.conditional_accuracy(*pairs),
    }


def gain(outputs: Outputs, result: Result) -> np.ndarray:
    """For each image: how much likelier the answer that it was sent to has become."""
    rises = (result.wanted == 1) | (outputs.kind == "softmax")
    return np.nan_to_num(pick(result.after - result.before, result.output)) * np.where(rises, 1, -1)


def actionability(images: np.ndarray, counterfactuals: np.ndarray) -> np.ndarray:
    """The L1 norm of each change, where black to white is 1."""
    return np.abs(metrics.as_float(counterfactuals) - metrics.as_float(images)).reshape(len(images), -1).sum(1)


def realism(autoencoder: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The squared L2 norm of an autoencoder's error on each of the float images `x`. Lower is more realistic."""
    return (autoencoder(x) - x).square().flatten(1).sum(1)


def slides_values(
    engine: TorchEngine, images: np.ndarray, result: Result, autoencoder: Callable[[Tensor], Tensor] | None
) -> dict[str, np.ndarray]:
    """The slides' metrics for each image that flipped. Realism needs an `autoencoder` that no method has used."""
    values = {"actionability": actionability(images, result.counterfactuals)}
    if engine.outputs.kind != "regression":
        values["gain"] = gain(engine.outputs, result)
    if autoencoder is not None:
        for name, shown in (("realism", result.counterfactuals), ("realism_of_real", images)):
            values[name] = engine.run(partial(realism, autoencoder), shown)
    return {name: each[result.reached] for name, each in values.items()}


def slides_scores(evidence: Evidence, autoencoder: Callable[[Tensor], Tensor] | None) -> dict[str, dict[str, float]]:
    values = slides_values(evidence.engine, evidence.images, evidence.result, autoencoder)
    return {name: {"mean": float(each.mean()), "std": float(each.std())} for name, each in values.items() if len(each)}
