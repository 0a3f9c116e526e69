"""Tries each part of the fast path on a worker's device, and compares its result with the CPU's in float32."""

import copy
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, distributed

from cfx_dist import console
from cfx_dist.classifiers.classifier import Network
from cfx_dist.classifiers.runtime import open_session, provider_problem
from cfx_dist.config.methods import AutoencoderSettings
from cfx_dist.config.pack import PackSettings
from cfx_dist.config.run import DataFacts
from cfx_dist.data.loaders import Batch, Loader, dali_installed
from cfx_dist.data.pack import pack
from cfx_dist.data.split import Split
from cfx_dist.errors import first_line
from cfx_dist.gpu import describe_gpu
from cfx_dist.methods.base import Method, Task, Tensors
from cfx_dist.methods.registry import build_method
from cfx_dist.training.compiled import Compiled
from cfx_dist.training.updater import Updater
from cfx_dist.training.world import World, choose_precision

SIDE, IMAGES = 64, 12
DECODER_TOLERANCE = 1.5  # grey levels on average: JPEG decoders round, and enlarge colour, each in their own way
GRADIENT_TOLERANCE = 0.05
OUTPUT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Part:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str

    def __str__(self) -> str:
        return f"{self.name:<17}{self.status:<9}{self.detail}"


class _SkippedError(Exception):
    """The part is not on this machine."""


class _FailedError(Exception):
    """The part ran, and its result is wrong."""


def describe_device(world: World) -> str:
    return describe_gpu(world.device.index or 0) if world.on_gpu else f"the CPU, with {torch.get_num_threads()} threads"


def try_parts(world: World, precision: str, compiles: bool) -> list[Part]:
    """Every worker of `world` must call it. A part fails if it fails on any of them."""
    trials: dict[str, Callable[[], str]] = {
        "DALI's decoder": lambda: _decoder(world),
        "Mixed precision": lambda: _mixed_precision(world, precision),
        "Compilation": lambda: _compilation(world, precision, compiles),
        "All-reduce": lambda: _all_reduce(world),
        "ONNX Runtime": lambda: _onnx_runtime(world),
    }
    parts = []
    for name, trial in trials.items():
        everywhere = [_outcome(name, trial)] * world.size
        if world.size > 1:
            distributed.all_gather_object(everywhere, everywhere[0])
        rank = next((rank for rank, part in enumerate(everywhere) if part.status == "failed"), 0)
        part = everywhere[rank]
        parts.append(Part(name, part.status, f"on worker {rank}: {part.detail}") if rank else part)
        console.say(str(parts[-1]))
    return parts


def _outcome(name: str, trial: Callable[[], str]) -> Part:
    try:
        with console.redirected(lambda _: None):
            return Part(name, "passed", trial())
    except _SkippedError as reason:
        return Part(name, "skipped", str(reason))
    except Exception as error:  # drivers and compilers fail in many ways, and the other parts are still to be tried
        return Part(name, "failed", first_line(error))


def _within(tolerance: float, error: float, detail: str) -> str:
    if not error <= tolerance:
        raise _FailedError(detail)
    return detail


def _images() -> np.ndarray:
    """Smooth random colours, [N, H, W, 3]."""
    coarse = np.random.default_rng(0).integers(0, 256, (IMAGES, 3, 3, 3), np.uint8)
    return np.array([Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.BICUBIC) for image in coarse])


def _decoder(world: World) -> str:
    if not dali_installed():
        raise _SkippedError("nvidia-dali is not installed")
    errors = []
    with tempfile.TemporaryDirectory(prefix="cfx-check-") as scratch:
        Path(scratch, "images").mkdir()
        for number, image in enumerate(_images()):
            Image.fromarray(image).save(Path(scratch, "images", f"{number}.png"))
        for codec, channels in (("jpg", "grey"), ("jpg", "colour"), ("png", "colour")):
            out, options = Path(scratch, codec + channels), {"codec": codec, "channels": channels, "size": SIDE}
            pack(Path(scratch, "images"), out, PackSettings.parse(options), map)
            split = Split.open(str(out), "train")
            found = Loader(split, world.device, "dali", cache_gb=0).first(IMAGES).images
            expected = Loader(split, torch.device("cpu"), "webdataset", cache_gb=0).first(IMAGES).images
            errors.append((found.cpu().float() - expected).abs().mean().item())
    detail = f"on the {'GPU' if found.is_cuda else 'CPU'}, JPEG and PNG are {max(errors):.2f} grey levels from Pillow's"
    return _within(DECODER_TOLERANCE, max(errors), detail)


def _small_method() -> tuple[Method, AutoencoderSettings, Tensors]:
    """An autoencoder on the CPU that compiles in seconds, and one step's inputs."""
    images = torch.from_numpy(_images())
    settings = AutoencoderSettings(data="unused", out="unused", widths=[16, 16], augment=False)
    settings = settings.resolved(DataFacts(images.shape[1:], IMAGES))
    method = build_method(settings, Task(images.shape[1:]), torch.device("cpu"))
    return method, settings, method.prepare(Batch(images, torch.empty(IMAGES, 0), torch.arange(IMAGES)))


def _gradient_error(world: World, precision: str, compiled: bool) -> float:
    """How far a step's gradient on the device is from the CPU's in float32, as a share of its length."""
    method, settings, inputs = _small_method()

    def gradient(updater: Updater, calls: int) -> Tensor:
        placed = {name: value.to(updater.world.device) for name, value in inputs.items()}
        for _ in range(calls):
            updater.optimiser.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            updater.objective(updater.losses, placed, 0)[0].backward()
        if isinstance(updater.losses, Compiled) and updater.losses.problem:
            raise _FailedError(f"{updater.losses.problem} Runs go on without it, which is slower.")
        found = torch.cat([weight.grad.flatten().cpu() for weight in updater.parameters if weight.grad is not None])
        updater.update(placed, 0)
        if not all(weight.isfinite().all() for weight in updater.parameters):
            raise _FailedError("the weights are not finite after one update")
        return found

    there = copy.deepcopy(method).to(world.device)
    expected = gradient(Updater(method, settings.but(precision="fp32", compile=False), World.on_cpu()), 1)
    # A CUDA graph is recorded on the second call, and replayed on the third.
    found = gradient(Updater(there, settings.but(precision=precision, compile=compiled), world.alone()), 3)
    return ((found - expected).norm() / expected.norm()).item()


def _mixed_precision(world: World, precision: str) -> str:
    if (dtype := choose_precision(precision, world.device)) == torch.float32:
        raise _SkippedError("precision=fp32" if precision == "fp32" else "this CPU has no bf16, so runs use float32")
    error = _gradient_error(world, precision, compiled=False)
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return _within(GRADIENT_TOLERANCE, error, f"a {name} step's gradient is {error:.1%} from the CPU's in float32")


def _compilation(world: World, precision: str, wanted: bool) -> str:
    if not wanted:
        raise _SkippedError("compile=false")
    if not world.on_gpu and not shutil.which(os.environ.get("CXX", "c++")):
        raise _SkippedError("no C++ compiler is installed, and runs on a CPU do not compile by default")
    error = _gradient_error(world, precision, compiled=True)
    graphs = " as a CUDA graph" if world.on_gpu else ""
    return _within(GRADIENT_TOLERANCE, error, f"a compiled step's gradient{graphs} is {error:.1%} from the CPU's")


def _all_reduce(world: World) -> str:
    alone = not distributed.is_initialized()
    if alone:
        backend = "nccl" if world.on_gpu else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        ramp = torch.arange(2**16, dtype=torch.float32)
        total = (ramp * (world.rank + 1)).to(world.device)
        distributed.all_reduce(total)
        backend = distributed.get_backend()
        if not torch.allclose(total.cpu(), ramp * sum(range(world.size + 1))):
            raise _FailedError(f"{backend} gave a wrong sum")
    finally:
        if alone:
            distributed.destroy_process_group()
    among = f"{world.size} workers" if world.size > 1 else "one worker; add workers=2 to try the link between two"
    return f"{backend} sums rightly over {among}"


def _onnx_runtime(world: World) -> str:
    if missing := [name for name in ("onnxruntime", "onnx", "onnxscript") if not find_spec(name)]:
        raise _SkippedError(f"{missing[0]} is not installed")
    from cfx_dist.inference.export import export_network

    gpu = (world.device.index or 0) if world.on_gpu else None
    if gpu is not None and (problem := provider_problem(gpu)):
        raise _FailedError(problem)
    method, _, inputs = _small_method()
    autoencoder, x = method.get_submodule("autoencoder").eval(), inputs["x"].contiguous()
    with torch.no_grad():
        expected = autoencoder(x).flatten(1).numpy()
    if (model := export_network(Network(autoencoder.to(world.device), ""), x.to(world.device))) is None:
        raise _FailedError("torch could not export an autoencoder")
    session = open_session(model.SerializeToString(), gpu, 8)
    (found,) = session.run(["scores"], {"images": x.numpy()})
    error = float(np.abs(found - expected).max())
    provider = "CPU" if gpu is None else "CUDA"
    return _within(OUTPUT_TOLERANCE, error, f"the {provider} provider's output is {error:.0e} from torch's on the CPU")
