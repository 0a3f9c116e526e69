"""The steady state of `joint`, with every loss switched on, against a small CNN."""

import tempfile
import time
from dataclasses import replace

import numpy as np
import torch
from case import CORES
from common import cfx, claimed, train
from data import Files
from torch.utils.data import DataLoader

from cfx_dist.data.loader import Batch
from cfx_dist.data.transforms import to_bytes
from cfx_dist.methods.base import build_method
from cfx_dist.runs.stages import training_data
from cfx_dist.storage.location import Location
from cfx_dist.training.dist import DistEnv
from cfx_dist.training.step import TrainStep
from cfx_dist.training.tracking import read_history

CPU_BATCH_PIXELS = 2**20  # a CPU gains nothing from a larger batch, and a step would outlast the timing
NETWORKS = {8: (100e9, 5e-6), 64: (12.5e9, 20e-6)}  # bytes a second and latency: inside one node, and 100 Gbit/s


def classifier(case):
    train("classifier", case.folder / "classifier", data=case.shards, steps=60, batch_size=16)
    return case.folder / "classifier"


def joint_settings(case, out, **changes):
    settings = {"data": case.shards, "classifier": classifier(case), "classifier.check_accuracy": False, "out": out}
    settings["effort"] = "high"  # so that a CPU and a GPU time the same networks
    if case.side > 96 and not torch.cuda.is_available():
        settings["batch_size"] = min(32, CPU_BATCH_PIXELS // case.side**2)
    return settings | changes


def started(case, **changes):
    with tempfile.TemporaryDirectory() as out:
        ctx = claimed("joint", **joint_settings(case, out, **changes))
        method = build_method(ctx.settings, ctx.task)
        return ctx, method, method.setup(training_data(ctx)).sampling_weights


def step(case):
    env = DistEnv.single()

    def finished(loss, count):
        loss.item()
        return count

    ctx, method, weights = started(case, compile=env.device.type == "cuda")
    size, train_step = ctx.settings.batch_size, TrainStep(method, ctx.settings, env)
    batches, repeats = ctx.train.endless(weights, size, 0, 0, 0), 10 if env.device.type == "cuda" else 1

    def ours():
        for _ in range(repeats):
            losses = train_step.update(next(batches), ctx.settings.steps - 1)
        return finished(losses["loss"], repeats * size)

    ours()
    fast = case.rate(ours)

    _, plain, _ = started(case, precision="fp32")
    for module in (plain, plain.classifier.network.module):
        module.to(memory_format=torch.contiguous_format)
    plain.classifier = replace(plain.classifier, mixed_precision=False)
    plain.task = replace(plain.task, classifier=plain.classifier)
    optimiser, final = torch.optim.AdamW(plain.parameters(), 1e-5), plain.loss_weights(1)
    files = iter(DataLoader(Files(case.files, "L" if case.channels == 1 else "RGB"), size, num_workers=CORES))

    def baseline():
        with torch.no_grad():
            inputs = plain.prepare(Batch(to_bytes(next(files).to(env.device)), torch.empty(0), torch.empty(0)))
        inputs["x"] = torch.empty(inputs["x"].shape, device=env.device).copy_(inputs["x"])
        total = sum(final[name] * loss for name, loss in plain(inputs, ("consistency",)).items())
        optimiser.zero_grad()
        total.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        optimiser.step()
        return finished(total, size)

    baseline()
    yield f"Training, batch {size}", fast, "eager float32 with a file loader", case.rate(baseline)
    gradients = sum(4 * parameter.numel() for parameter in train_step.parameters)
    yield "Gradients in a step, MB", gradients / 1e6, "", 0
    for workers, link in NETWORKS.items():
        # Each of more than two workers has half of the batch.
        compute = size / 2 / fast
        speed_up = workers * compute / (compute + all_reduce_seconds(gradients, workers, *link))
        yield f"A model, not a timing: speed-up with {workers} such workers", speed_up, "", 0


def all_reduce_seconds(size, workers, bytes_a_second, latency):
    """A ring, none of which is hidden behind the backward pass."""
    return 2 * (workers - 1) * (size / workers / bytes_a_second + latency)


def through_ray(case):
    rates = {}
    for way in ("bare", "ray"):
        with tempfile.TemporaryDirectory() as out:
            settings = joint_settings(case, out, steps=300, twin_steps=1, test_images=8)
            began = time.perf_counter()
            if way == "ray":
                cfx("train", "joint", *(f"{key}={value}" for key, value in settings.items()))
            else:
                train("joint", **settings)
            steady = np.median([record["images_per_second"] for record in read_history(Location.of(out))[-7:]])
            rates[way] = float(steady), time.perf_counter() - began
    yield "Training through Ray Train", rates["ray"][0], "the bare loop", rates["bare"][0]
    yield "Seconds that Ray adds to a run", rates["ray"][1] - rates["bare"][1], "", 0
