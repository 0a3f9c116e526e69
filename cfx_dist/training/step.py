"""One update of a method's weights: mixed precision, compilation, CUDA graphs, DDP and clipping.

The host never waits for the device here, except once a step under fp16, to learn whether the gradients overflowed.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cfx_dist import compat, console
from cfx_dist.classifiers.frozen import autocast
from cfx_dist.config.run import RunSettings
from cfx_dist.data.loader import Batch
from cfx_dist.errors import first_line
from cfx_dist.methods.base import Method, Tensors
from cfx_dist.storage.tensors import strip_prefix
from cfx_dist.training.cuda_graph import StepGraph
from cfx_dist.training.dist import DistEnv, keep_freed_memory
from cfx_dist.training.muon import MuonAdamW

STEPS_THAT_REPAY_COMPILING = 5000


@contextmanager
def tuned_convolutions() -> Iterator[None]:
    """Let cuDNN search for the fastest kernels. It does so for each new batch size, which only training repays."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


class Compiled(nn.Module):
    """A method's losses through `torch.compile`. It belongs inside DDP, so that one rank can give that up alone."""

    def __init__(self, method: Method, own_graphs: bool) -> None:
        super().__init__()
        self.method = method
        mode = "reduce-overhead" if own_graphs else None
        self.compiled: Any = torch.compile(method.forward, mode=mode, dynamic=False)
        self.problem: str | None = None

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        if self.problem is None:
            try:
                with compat.compiling_backward_early():
                    return self.compiled(inputs, wanted)
            except Exception as error:  # compilers fail in many ways, and a fault of the method's own recurs below
                self.problem = first_line(error)
                console.warn(f"Compilation failed: {self.problem} Going on without it, which is slower.")
        return self.method(inputs, wanted)


class TrainStep:
    def __init__(self, method: Method, settings: RunSettings, env: DistEnv, may_compile: bool = True) -> None:
        self.method, self.settings, self.env = method, settings, env
        self.parameters, self.precision = method.trainable, method.task.precision
        muon_precision = torch.bfloat16 if self.precision == torch.bfloat16 else torch.float32
        self.optimiser = MuonAdamW(self.parameters, method.muon_parameters(), muon_precision)
        self.scaler = torch.amp.GradScaler(env.device.type, enabled=self.precision == torch.float16)
        keep_freed_memory(env.device)
        # DDP's exchange and the scaler's check both need the host in mid-step.
        alone = env.world_size == 1 and not self.scaler.is_enabled()
        self.graphed = env.on_gpu and alone and bool(settings.compile)
        self.graphs: dict[tuple[str, ...], StepGraph] = {}  # only the latest, since each holds a step's memory
        # What changes from step to step is held in tensors, where a graph reads it.
        self.weights = {name: torch.zeros((), device=env.device) for name in method.loss_weights(1)}
        classifier, repays = method.task.classifier, env.on_gpu and settings.steps >= STEPS_THAT_REPAY_COMPILING
        by_default = settings.compile is None and repays and (not classifier or classifier.network.compiles)
        compiles = may_compile and (settings.compile or by_default)
        self.losses: nn.Module = Compiled(method, env.on_gpu and not self.graphed) if compiles else method
        if env.world_size > 1:
            # Batch normalisation is the only thing whose buffers the ranks do not keep equal themselves.
            normalises = any(hasattr(module, "running_mean") for module in method.modules())
            self.losses = compat.ddp(self.losses, sync_buffers=normalises)

    def rate(self, step: int) -> float:
        steps = self.settings.steps
        warm_up = min(100, max(1, steps // 20))
        decay = 0.5 + 0.5 * math.cos(math.pi * step / steps) if self.settings.schedule == "cosine" else 1
        return self.settings.learning_rate * min(1, (step + 1) / warm_up) * decay

    def objective(
        self, losses: Callable[..., Tensors], inputs: Tensors, weights: Mapping[str, Any], wanted: tuple[str, ...]
    ) -> tuple[Tensor, Tensors]:
        """The weighted total, and the losses that are `wanted`."""
        with autocast(self.env.device, self.precision):
            named = losses(inputs, self.method.computed(wanted))
        # Losses of weight 0 stay in the sum, since DDP needs a gradient for every weight.
        total = torch.stack([weights[name] * loss for name, loss in named.items()]).sum()
        return total, {name: named[name].detach() for name in wanted}

    @torch.no_grad()
    def final_loss(self, batch: Batch) -> Tensor:
        """Under the weights that the losses have at the end of training."""
        method = self.method
        return self.objective(method, method.prepare(batch), method.loss_weights(1), method.active_losses(1))[0]

    def update(self, batch: Batch, step: int) -> Tensors:
        """Make update number `step`, counted from 0. Returns the losses, on the device and valid until the next."""
        progress = step / self.settings.steps
        for name, weight in self.method.loss_weights(progress).items():
            self.weights[name].fill_(weight)
        self.optimiser.param_groups[0]["lr"].fill_(self.rate(step))
        descend = partial(self._descend, wanted := self.method.active_losses(progress))
        if self.graphed and wanted not in self.graphs:
            self.graphs = {wanted: StepGraph()}
        losses = self.graphs[wanted](descend, batch) if self.graphed else descend(batch)
        with torch.no_grad():
            self.method.after_step(step + 1, self.env.all_mean)
        return losses

    def _descend(self, wanted: tuple[str, ...], batch: Batch) -> Tensors:
        if self.env.on_gpu:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            inputs = self.method.prepare(batch)
        total, named = self.objective(self.losses, inputs, self.weights, wanted)
        self.scaler.scale(total).backward()
        self.scaler.unscale_(self.optimiser)
        nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        return {"loss": total.detach(), **named}

    def state(self) -> Tensors:
        tensors = {f"method.{name}": value for name, value in self.method.state_dict().items()}
        for number, moments in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser.{number}.{name}": value for name, value in moments.items()}
        scaler = self.scaler.state_dict()
        return tensors | {f"scaler.{name}": torch.tensor(value) for name, value in scaler.items()}

    def restore(self, tensors: Tensors) -> None:
        self.method.load_state_dict(strip_prefix("method.", tensors))
        state = {}
        for number, parameter in enumerate(self.parameters):
            # The fused optimiser walks memory in order, so moments need their parameter's layout.
            moments = strip_prefix(f"optimiser.{number}.", tensors)
            state[number] = {
                name: value if name == "step" else torch.empty_like(parameter).copy_(value)
                for name, value in moments.items()
            }
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})
        if scaler := strip_prefix("scaler.", tensors):
            self.scaler.load_state_dict({name: value.item() for name, value in scaler.items()})
