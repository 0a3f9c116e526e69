"""The steady state of `joint`, with every loss switched on."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from case import CORES
from common import claimed, settings
from data import Files, resized_files
from torch.utils.data import DataLoader

from cfx_dist.data.loader import Batch
from cfx_dist.data.transforms import to_bytes, to_float
from cfx_dist.methods.base import build_method
from cfx_dist.runs.stages import training_data
from cfx_dist.storage.location import Location
from cfx_dist.training.dist import DistEnv
from cfx_dist.training.run_log import read_history
from cfx_dist.training.step import TrainStep

STEPS = 80
WITHOUT_RAY = """
import sys
from cfx_dist.config.base import parse_overrides
from cfx_dist.config.recipes import load_settings
from cfx_dist.runs.train import run_here
run_here(load_settings(sys.argv[1], parse_overrides(sys.argv[2:])))
"""


def started(case, **changes):
    with tempfile.TemporaryDirectory() as out:
        ctx = claimed("joint", **case.inputs, out=out, **changes)
        method = build_method(ctx.settings, ctx.task)
        return ctx, method, method.setup(training_data(ctx)).sampling_weights


def step(case):
    env = DistEnv.single()
    torch.backends.cudnn.benchmark = True  # as in training, and for the baselines too

    def finished(loss, count):
        loss.item()
        return count

    def timed(**changes):
        ctx, method, weights = started(case, **changes)
        train_step, repeats = TrainStep(method.train(), ctx.settings, env), 10 if env.on_gpu else 1
        batches = ctx.train.endless(weights, ctx.settings.batch_size, 0, 0, 0)

        def ours():
            for _ in range(repeats):
                losses = train_step.update(next(batches), ctx.settings.steps - 1)
            return finished(losses["loss"], repeats * ctx.settings.batch_size)

        ours()
        return ctx, batches, case.rate(ours)

    ctx, batches, fast = timed()
    size = ctx.settings.batch_size

    _, plain, _ = started(case, precision="fp32")
    for module in (plain, plain.classifier.network.module):
        module.to(memory_format=torch.contiguous_format)
    plain.classifier = replace(plain.classifier, mixed_precision=False, folded=None)
    plain.task = replace(plain.task, classifier=plain.classifier)
    optimiser, final = torch.optim.AdamW(plain.parameters(), 1e-5), plain.loss_weights(1)
    files = iter(
        DataLoader(Files(resized_files(case), "L" if ctx.task.shape[2] == 1 else "RGB"), size, num_workers=CORES)
    )

    @torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True)  # torch's default, which ours turns off
    def baseline():
        with torch.no_grad():
            inputs = plain.prepare(Batch(to_bytes(next(files).to(env.device)), torch.empty(0), torch.arange(size)))
        inputs["x"] = torch.empty(inputs["x"].shape, device=env.device).copy_(inputs["x"])
        total = sum(final[name] * loss for name, loss in plain(inputs, ("consistency",)).items())
        optimiser.zero_grad()
        total.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        optimiser.step()
        return finished(total, size)

    baseline()
    yield case.paired(f"Training, batch {size}", fast, "eager float32 with a file loader", case.rate(baseline))

    for compiled in (False, True) if env.on_gpu else ():
        yield case.paired(
            f"The same, `compile={str(compiled).lower()}`", timed(compile=compiled)[2], "the default", fast
        )

    def classifier_alone():
        x = to_float(next(batches).images).contiguous().requires_grad_()
        (loss := plain.classifier(x).sum()).backward()
        return finished(loss, size)

    yield case.paired(
        f"Training, batch {size}", fast, "the classifier, forward and backward", case.rate(classifier_alone)
    )


def through_ray(case):
    """The rate of steps that run every loss, in a new process each time. Each is stopped before it would score."""

    def steady(*program):
        with tempfile.TemporaryDirectory() as out:
            given = settings(**case.inputs, out=out, steps=STEPS, marks=False)
            command = [sys.executable, *program, "joint", *given]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                next(line for line in process.stdout if "Training surrogates" in line)
                process.terminate()
            return np.median([record["images_per_second"] for record in read_history(Location.of(out))[-6:]])

    ray, bare = partial(steady, "-m", "cfx_dist", "train"), partial(steady, "-c", WITHOUT_RAY)
    yield case.paired("Training through Ray Train", ray, "the bare loop", bare)
