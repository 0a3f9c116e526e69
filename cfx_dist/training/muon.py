"""AdamW, with orthogonalised updates (Muon; Jordan et al., 2024) for the weight matrices that a method names."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from cfx_dist import compat

MOMENTUM = 0.9
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
ADAM_RMS = 0.2  # of a typical AdamW update, so that both kinds share one rate


def orthogonalised(matrices: Tensor) -> Tensor:
    """[N, rows, columns] with every singular value brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class MuonAdamW(torch.optim.AdamW):
    """torch's own Muon takes no convolutions, and does one matrix at a time. This does all of one shape at once."""

    def __init__(self, parameters: list[nn.Parameter], matrices: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
        rate = parameters[0].new_full((), 1e-3)  # a tensor, so that a CUDA graph follows its schedule
        super().__init__(parameters, rate, betas=(MOMENTUM, 0.99), weight_decay=0, fused=True)
        self.dtype = dtype
        self.by_shape: dict[torch.Size, list[nn.Parameter]] = {}
        for matrix in matrices:
            self.by_shape.setdefault(matrix.shape, []).append(matrix)
        if self.by_shape:
            compat.let_scaler_skip_steps(self)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        group["capturable"] = group["lr"].is_cuda and torch.cuda.is_current_stream_capturing()
        for weights in self.by_shape.values():
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight] = {"step": weight.new_zeros(()), "exp_avg": torch.zeros_like(weight)}
            momenta = [self.state[weight]["exp_avg"] for weight in weights]
            gradients: list[Any] = [weight.grad for weight in weights]
            compat.foreach("lerp_")(momenta, gradients, 1 - MOMENTUM)
            compat.foreach("lerp_")(gradients, momenta, MOMENTUM)
            stacked = torch.stack([_channels_last(gradient) for gradient in gradients])
            updates = orthogonalised(stacked.flatten(2).to(self.dtype))
            rate = group["lr"] * (-ADAM_RMS * math.sqrt(max(updates.shape[1:])))
            views = [_channels_last(weight) for weight in weights]
            compat.foreach("add_")(views, (rate * updates.float()).reshape(stacked.shape).unbind())
            for weight in weights:
                weight.grad = None  # AdamW passes over it
        super().step()


def _channels_last(weight: Tensor) -> Tensor:
    """A view in the order of memory. The order of a matrix's columns does not change its orthogonalisation."""
    return weight.movedim(1, -1)
