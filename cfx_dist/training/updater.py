"""One update of a method's weights: mixed precision, DDP and clipping.

The host never waits for the device here, except once a step under fp16, to learn whether the gradients overflowed.
"""

import ctypes
import inspect
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cfx_dist.classifiers.devices import autocast
from cfx_dist.config.run import RunSettings
from cfx_dist.data.tensors import under
from cfx_dist.methods.base import Method, Tensors
from cfx_dist.training.compiled import Compiled
from cfx_dist.training.optimiser import Optimiser
from cfx_dist.training.world import World, choose_precision

STEPS_THAT_REPAY_COMPILING = 5000
_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"  # older torch


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every step would then fault its tensors in again."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 1 << 25)


@contextmanager
def tuned_convolutions() -> Iterator[None]:
    """Let cuDNN search for the fastest kernels. It does so for each new batch size, which only training repays."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


class Updater:
    def __init__(self, method: Method, settings: RunSettings, world: World) -> None:
        assert settings.steps and settings.learning_rate
        self.method, self.settings, self.world = method, settings, world
        self.steps, self.peak_rate = settings.steps, settings.learning_rate
        self.on_gpu = world.on_gpu
        method.precision = choose_precision(settings.precision, world.device)
        self.parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
        self.optimiser = Optimiser(
            self.parameters, method.matrices(), torch.bfloat16 if method.precision == torch.bfloat16 else torch.float32
        )
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=method.precision == torch.float16)
        self.losses: Callable[[Tensors, tuple[str, ...]], Tensors] = method
        if not self.on_gpu and platform.libc_ver()[0] == "glibc":
            _keep_freed_memory()
        classifier = method.task.classifier
        repays = self.on_gpu and self.steps >= STEPS_THAT_REPAY_COMPILING
        if settings.compile or (
            settings.compile is None and repays and (not classifier or classifier.network.compiles)
        ):
            self.losses = Compiled(method, self.on_gpu)
        if world.size > 1:
            assert isinstance(self.losses, nn.Module)
            # Batch normalisation is the only thing whose buffers the ranks do not keep equal themselves.
            shares = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in method.modules())
            self.losses = DistributedDataParallel(self.losses, **{_SYNC_BUFFERS: shares})  # type: ignore[arg-type]

    def rate(self, step: int) -> float:
        warm_up = min(100, max(1, self.steps // 20))
        decay = 0.5 + 0.5 * math.cos(math.pi * step / self.steps) if self.settings.schedule == "cosine" else 1
        return self.peak_rate * min(1, (step + 1) / warm_up) * decay

    def objective(self, losses: Callable[..., Tensors], inputs: Tensors, progress: float) -> tuple[Tensor, Tensors]:
        """The weighted total, and the losses that have a weight."""
        weights, wanted = self.method.weights(progress), self.method.active_losses(progress)
        with autocast(self.world.device, self.method.precision):
            named = losses(inputs, self.method.computed(wanted))
        # Losses of weight 0 stay in the sum, since DDP needs a gradient for every weight.
        total = torch.stack([weights[name] * loss for name, loss in named.items()]).sum()
        return total, {name: named[name].detach() for name in wanted}

    def update(self, inputs: Tensors, step: int) -> Tensors:
        """Make update number `step`, counted from 0. Returns the losses, still on the device."""
        if self.on_gpu:
            torch.compiler.cudagraph_mark_step_begin()
        total, named = self.objective(self.losses, inputs, step / self.steps)
        self.scaler.scale(total).backward()
        self.scaler.unscale_(self.optimiser)
        nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.optimiser.param_groups[0]["lr"] = self.rate(step)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        with torch.no_grad():
            self.method.after_step(step + 1, self.world.average)
        return {"loss": total.detach(), **named}

    def state(self) -> Tensors:
        tensors = {f"method.{name}": value for name, value in self.method.state_dict().items()}
        for number, moments in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser.{number}.{name}": value for name, value in moments.items()}
        scaler = self.scaler.state_dict()
        return tensors | {f"scaler.{name}": torch.tensor(value) for name, value in scaler.items()}

    def restore(self, tensors: Tensors) -> None:
        self.method.load_state_dict(under("method.", tensors))
        state = {}
        for number, parameter in enumerate(self.parameters):
            # The fused optimiser walks memory in order, so moments need their parameter's layout.
            moments = under(f"optimiser.{number}.", tensors)
            state[number] = {
                name: value if name == "step" else torch.empty_like(parameter).copy_(value)
                for name, value in moments.items()
            }
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})
        if scaler := under("scaler.", tensors):
            self.scaler.load_state_dict({name: value.item() for name, value in scaler.items()})
