"""A method's losses through `torch.compile`, or without it where that fails."""

from typing import Any

import torch
from torch import nn

from cfx_dist import console
from cfx_dist.errors import first_line
from cfx_dist.methods.base import Method, Tensors


class Compiled(nn.Module):
    """It belongs inside DDP, so that one rank can give up compiling while the others go on."""

    def __init__(self, method: Method, on_gpu: bool) -> None:
        super().__init__()
        self.method = method
        self.compiled: Any = torch.compile(method.forward, mode="reduce-overhead" if on_gpu else None, dynamic=False)
        self.problem: str | None = None

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        if self.problem is None:
            from torch._functorch import config

            try:
                # The backward pass is otherwise compiled when it first runs, where nothing can take its place.
                with config.patch(force_non_lazy_backward_lowering=True):
                    return self.compiled(inputs, wanted)
            except Exception as error:  # compilers fail in many ways, and a fault of the method's own recurs below
                self.problem = first_line(error)
                console.warn(f"Compilation failed: {self.problem} Going on without it, which is slower.")
        return self.method(inputs, wanted)
