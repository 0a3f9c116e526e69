"""The file format of models and checkpoints: safetensors, with a JSON header that carries a format version."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor

from cfx_dist.errors import DamagedFileError, UserError, require_version
from cfx_dist.storage import checksums
from cfx_dist.storage.location import Location

FORMAT_VERSION = 2
MODEL = "model.safetensors"
RETRAIN = "Repeat the `cfx train` or `cfx tune` command that wrote it, which restores it."


def encode_tensors(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata = json.dumps({"format_version": FORMAT_VERSION, checksums.KEY: checksums.PLACEHOLDER, **header})
    return checksums.with_checksum(safetensors.torch.save(plain, {"cfx": metadata}))


def load_tensors(file: Location) -> tuple[dict[str, Tensor], dict[str, Any]]:
    content = file.read()
    if not checksums.is_intact(content):
        raise DamagedFileError(file, RETRAIN)
    try:
        tensors = safetensors.torch.load(content)
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["cfx"])
        require_version(header["format_version"], FORMAT_VERSION, file)
    except safetensors.SafetensorError, KeyError, TypeError, ValueError:
        raise DamagedFileError(file, RETRAIN) from None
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


def strip_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
