"""Autoencoders that one run trains and another one uses, and the latents that they give."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from cfx_dist.config.recipes import build_settings
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.data.augment import to_float
from cfx_dist.data.loaders import Loader
from cfx_dist.data.loaders.cache import CacheReader
from cfx_dist.data.tensors import load_model, under
from cfx_dist.errors import UserError
from cfx_dist.methods.base import Method, Task
from cfx_dist.methods.registry import build_method
from cfx_dist.storage import Location
from cfx_dist.training.workbench import PASS_BATCH, Workbench


def autoencoder_settings(bench: Workbench) -> RunSettings:
    """Those of the autoencoder that a run trains first. Its folder is named after the ones that decide its weights."""
    stage = bench.settings.first_stage()
    assert stage is not None
    values = bench.settings.model_dump(include=set(stage.model_fields) - {"method"})
    # `effort` only chooses other settings' defaults, and stored runs name the folder without it.
    lasting = {key: value for key, value in values.items() if key not in RunSettings.OPERATIONAL | {"effort"}}
    name = f"autoencoder-{hashlib.sha256(json.dumps(lasting).encode()).hexdigest()[:8]}"
    return stage.parse(values | {"out": str(bench.shared / name)})


def load_autoencoder(into: nn.Module, run: Location) -> None:
    tensors, header = load_model(run)
    try:
        into.load_state_dict(under("autoencoder.", tensors) or under("network.autoencoder.", tensors))
    except RuntimeError:
        raise UserError(
            f"autoencoder={run} is a run of `{header['settings']['method']}`, which has another design. "
            "`cfx recipes RECIPE` says which run to give; or omit it, and one is trained first."
        ) from None


def open_autoencoder(address: str, bench: Workbench, option: str) -> nn.Module:
    """The autoencoder of a run that needs no classifier, frozen. `option` is what the user called it."""
    run, shape = Location.of(address), list(bench.task.shape)
    _, header = load_model(run)
    stored = header["settings"] | {"data": "-", "out": "-"}
    # A classifier's autoencoder is built as the one that it started from, so that its labels are not needed.
    plain = {"supervised-autoencoder": "plain-autoencoder", "thesis-latent-classifier": "thesis-autoencoder"}
    if stored["method"] in plain:
        stored = {key: stored[key] for key in ("data", "out", "latent_size")} | {"method": plain[stored["method"]]}
    settings = build_settings(stored)
    if isinstance(settings, GeneratorSettings) or "autoencoder" not in settings.method or header["shape"] != shape:
        raise UserError(
            f"{option} {run} is a run of `{settings.method}` on {header['shape']}. Give an autoencoder's run, such as "
            f"`plain-autoencoder` or `supervised-autoencoder`, on {shape}."
        )
    autoencoder = build_method(settings, Task(shape, fresh=False), bench.world.device).get_submodule("autoencoder")
    load_autoencoder(autoencoder, run)
    return autoencoder.eval().requires_grad_(False)


def images_of(loader: Loader, most: int | None = None) -> Iterator[Tensor]:
    """A split as batches of float images, which are read only when asked for."""
    for batch in loader.read(np.arange(len(loader.split))[:most], PASS_BATCH):
        yield to_float(batch.images)


def as_latents(loader: Loader, method: Method) -> Loader:
    """A loader whose batches hold `method`'s latents in place of images. Each image is encoded once."""
    encode: Callable[[Tensor], Tensor] = torch.no_grad()(method.latent)  # type: ignore[assignment]

    def encoded(rows: np.ndarray, batch_size: int) -> Iterator[Tensor]:
        return (encode(to_float(images)) for images in loader.reader.read(rows, batch_size))

    latents = copy.copy(loader)
    latents.reader = CacheReader(encoded, len(loader.split), loader.device)
    return latents
