"""Two processes over gloo against one, without Ray."""

import os
import sys

import torch
from support import TINY, run_context
from torch import distributed, multiprocessing

from cfx_dist.methods.base import build_method
from cfx_dist.runs.context import RunContext
from cfx_dist.runs.stages import training_data
from cfx_dist.runs.train import train
from cfx_dist.training.dist import DistEnv
from cfx_dist.training.step import TrainStep


def updates(settings, env, steps):
    """The state after updates on this rank's share of fixed inputs."""
    ctx = RunContext.open(settings, env)
    method = build_method(settings, ctx.task)
    method.setup(training_data(ctx))
    method.prepare = lambda inputs: inputs
    train_step = TrainStep(method, settings, env)
    for step, inputs in enumerate(steps):
        train_step.update({name: value.chunk(env.world_size)[env.rank] for name, value in inputs.items()}, step)
    return train_step.state()


def rank_main(rank, settings, steps, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    env = DistEnv(torch.device("cpu"), rank, 2)
    states = updates(settings, env, steps), train(RunContext.open(settings, env)).state_dict()
    torch.save(states, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_workers_make_the_same_updates_as_one_and_stay_equal(shards, classifier_run, tmp_path):
    changes = {"precision": "fp32", "augment": True, "learning_rate": 1e-3, "workers": 2}
    ctx = run_context("joint", data=shards, classifier=classifier_run, out=tmp_path / "run", **TINY | changes)
    method = build_method(ctx.settings, ctx.task)
    method.setup(training_data(ctx))
    with torch.no_grad():
        steps = [method.prepare(ctx.train.first(16)) for _ in range(ctx.settings.steps)]
    alone = updates(ctx.settings, ctx.env, steps)
    (tmp_path / "run" / "survey.safetensors").unlink()  # so that the two share that work as well

    multiprocessing.spawn(rank_main, (ctx.settings, steps, tmp_path), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for ours, theirs in zip(first, second, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    torch.testing.assert_close(first[0], alone, rtol=1e-3, atol=1e-4)
    assert (alone["method.residual.head.weight"] - method.residual.head.weight).abs().max() > 1e-3
    assert alone["method.spread"] != 1
