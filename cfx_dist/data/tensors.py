"""The file format of models and checkpoints: safetensors, with a JSON header that carries a format version."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor

from cfx_dist.errors import UserError
from cfx_dist.storage import Location

FORMAT_VERSION = 2
MODEL = "model.safetensors"


class DamagedFileError(UserError):
    pass


def save_tensors(file: Location, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    file.write(safetensors.torch.save(plain, {"cfx": json.dumps({"format_version": FORMAT_VERSION, **header})}))


def load_tensors(file: Location) -> tuple[dict[str, Tensor], dict[str, Any]]:
    content = file.read()
    try:
        tensors = safetensors.torch.load(content)
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["cfx"])
    except (safetensors.SafetensorError, KeyError):
        raise DamagedFileError(f"{file} is damaged, or cfx-dist did not write it. Restore it or train again.") from None
    if header["format_version"] > FORMAT_VERSION:
        raise UserError(f"{file} was written by a newer cfx-dist. Upgrade cfx-dist to read it.")
    return tensors, header


def load_model(run: Location) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not (run / MODEL).exists():
        raise UserError(f"{run} has no {MODEL}, so it is not a finished run. Give the `out` of a `cfx train`.")
    return load_tensors(run / MODEL)


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
