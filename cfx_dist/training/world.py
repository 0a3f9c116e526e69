"""Where a process stands among those that train together."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, distributed

from cfx_dist.errors import UserError
from cfx_dist.gpu import ON_CPUS, torch_device


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @staticmethod
    def single(gpus: float | None = None) -> "World":
        """One process, with as many `gpus` as were asked for or, if none were, with a GPU if it has one that works."""
        return World(torch_device(None if gpus is None else gpus > 0, ON_CPUS))

    @staticmethod
    def on_cpu() -> "World":
        return World(torch.device("cpu"))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def alone(self) -> "World":
        """For work that this rank does without the others."""
        return replace(self, rank=0, size=1)

    def total(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.clone()
            distributed.all_reduce(tensor)
        return tensor

    def average(self, tensor: Tensor) -> Tensor:
        return self.total(tensor) / self.size if self.size > 1 else tensor

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks after the block, and stop them all if one met a UserError, such as a full disk."""
        problems: list[str | None] = [None] * self.size
        try:
            yield
        except UserError as error:
            problems[self.rank] = str(error)
        if self.size > 1:
            distributed.all_gather_object(problems, problems[self.rank])
        if problem := next(filter(None, problems), None):
            raise UserError(problem)


def own_randomness(device: torch.device) -> AbstractContextManager[None]:
    """For work in a caller's process, whose random generators are left as they were."""
    return torch.random.fork_rng([device] if device.type == "cuda" and torch.cuda.is_initialized() else [])


def choose_precision(wanted: str, device: torch.device) -> torch.dtype:
    if wanted != "auto":
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[wanted]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
