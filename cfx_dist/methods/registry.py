"""Every method, by the name that a recipe gives as `method`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from cfx_dist.config.run import RunSettings
from cfx_dist.methods.autoencoder import Reconstruction
from cfx_dist.methods.base import Method, Task
from cfx_dist.methods.classifier import Supervised
from cfx_dist.methods.conditional import InImageSpace, InLatentSpace
from cfx_dist.methods.distillation import Distillation
from cfx_dist.methods.flat_autoencoder import FlatReconstruction
from cfx_dist.methods.on_latents import LatentClassifier, SupervisedAutoencoder
from cfx_dist.methods.prototypes import PrototypeSearch
from cfx_dist.methods.residual import Residual
from cfx_dist.methods.vectors import VectorCae

METHODS: dict[str, Callable[[Any, Task], Method]] = {
    "classifier": Supervised,
    "autoencoder": Reconstruction,
    "joint": Residual,
    "image-residual": Residual,
    "distillation": Distillation,
    "thesis-classifier": Supervised,
    "thesis-autoencoder": FlatReconstruction,
    "thesis-cae": InImageSpace,
    "vector-cae": VectorCae,
    "thesis-joint": InImageSpace,
    "thesis-image-residual": InImageSpace,
    "thesis-latent-classifier": LatentClassifier,
    "thesis-latent": InLatentSpace,
    "plain-autoencoder": FlatReconstruction,
    "supervised-autoencoder": SupervisedAutoencoder,
    "prototype-search": PrototypeSearch,
}


def build_method(settings: RunSettings, task: Task, device: torch.device) -> Method:
    """The method with its first weights, which depend on the seed alone."""
    torch.default_generator.manual_seed(settings.seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(settings.seed)
    return METHODS[settings.method](settings, replace(task, device=device)).to(
        device, memory_format=torch.channels_last
    )  # type: ignore[call-overload]
