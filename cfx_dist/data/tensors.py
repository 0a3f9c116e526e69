"""The file format of models and checkpoints: safetensors, with a JSON header that carries a format version."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor

from cfx_dist import checksums
from cfx_dist.errors import DamagedFileError, UserError
from cfx_dist.storage import Location

FORMAT_VERSION = 2
MODEL = "model.safetensors"
RETRAIN = "Repeat the `cfx train` or `cfx tune` command that wrote it, which restores it."


def save_tensors(file: Location, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata = json.dumps({"format_version": FORMAT_VERSION, checksums.KEY: checksums.PLACEHOLDER, **header})
    file.write(checksums.with_checksum(safetensors.torch.save(plain, {"cfx": metadata})))


def load_tensors(file: Location) -> tuple[dict[str, Tensor], dict[str, Any]]:
    content = file.read()
    if not checksums.is_intact(content):
        raise DamagedFileError(file, RETRAIN)
    try:
        tensors = safetensors.torch.load(content)
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["cfx"])
        newer = header["format_version"] > FORMAT_VERSION
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise DamagedFileError(file, RETRAIN) from None
    if newer:
        raise UserError(f"{file} was written by a newer cfx-dist. Upgrade cfx-dist to read it.")
    return tensors, header


def is_whole(file: Location) -> bool:
    try:
        return file.exists() and bool(load_tensors(file))
    except DamagedFileError:
        return False


def load_model(run: Location) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not (run / MODEL).exists():
        raise UserError(f"{run} has no {MODEL}, so it is not a finished run. Give the `out` of a `cfx train`.")
    return load_tensors(run / MODEL)


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
