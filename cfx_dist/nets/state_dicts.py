"""Weights files, as training scripts save them."""

import zipfile
from collections.abc import Collection, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from cfx_dist.errors import UserError, first_line
from cfx_dist.storage.location import Location

CHECKPOINT_ENTRIES = ("state_dict", "model_state_dict", "model", "net")


def read_weights(address: str) -> dict[str, Tensor]:
    file = Location.of(address)
    try:
        if not zipfile.is_zipfile(file.local()) and file.suffix not in (".pt", ".pth"):
            stored: dict[str, Any] = safetensors.torch.load_file(file.local())
        else:
            stored = torch.load(file.local(), map_location="cpu", weights_only=True)
        return dict(next((stored[key] for key in CHECKPOINT_ENTRIES if isinstance(stored.get(key), Mapping)), stored))
    except Exception as error:  # each loader has errors of its own
        raise UserError(
            f"classifier.weights={file} cannot be read: {first_line(error)} Save `model.state_dict()` as safetensors."
        ) from None


def _unwrapped(name: str) -> str:
    """`torch.compile` and DataParallel put a level of their own into the names, at any depth."""
    *parents, leaf = name.split(".")
    return ".".join([*(part for part in parents if part not in ("_orig_mod", "module")), leaf])


def renamed(weights: Mapping[str, Tensor], own: Collection[str]) -> dict[str, Tensor]:
    """`weights` under a model's `own` names, where they differ only by wrappers and a prefix such as `model.`."""
    if not own or set(own) <= set(weights):
        return dict(weights)
    wanted, found = ({_unwrapped(name): name for name in names} for names in (own, weights))
    first = next(iter(wanted))
    prefixes = [name.removesuffix(first) for name in found if f".{name}".endswith(f".{first}")]
    prefix = next((prefix for prefix in prefixes if all(name.startswith(prefix) for name in found)), "")
    return {wanted.get(name.removeprefix(prefix), name): weights[stored] for name, stored in found.items()}


def load_weights(model: nn.Module, address: str, architecture: str) -> None:
    try:
        model.load_state_dict(renamed(read_weights(address), model.state_dict()))
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"classifier.weights={address} do not fit {architecture}: {reason}") from None
