"""Two processes over gloo against one, without Ray."""

import os
import sys

import torch
from support import TINY, workbench
from torch import distributed, multiprocessing

from cfx_dist.training.run import train
from cfx_dist.training.updater import Updater
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World


def updates(settings, world, steps):
    """The state after updates on this rank's share of fixed inputs."""
    bench = Workbench(settings, world)
    method = bench.build(settings)
    method.start(bench.survey)
    updater = Updater(method, settings, world)
    for step, inputs in enumerate(steps):
        updater.update({name: value.chunk(world.size)[world.rank] for name, value in inputs.items()}, step)
    return updater.state()


def rank_main(rank, settings, steps, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    world = World(torch.device("cpu"), rank, 2)
    states = updates(settings, world, steps), train(Workbench(settings, world)).state_dict()
    torch.save(states, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_workers_make_the_same_updates_as_one_and_stay_equal(shards, classifier_run, tmp_path):
    changes = {"precision": "fp32", "augment": True, "learning_rate": 1e-3, "workers": 2}
    bench = workbench("joint", data=shards, classifier=classifier_run, out=tmp_path / "run", **TINY | changes)
    method = bench.build(bench.settings)
    method.start(bench.survey)
    with torch.no_grad():
        steps = [method.prepare(bench.loader("train").first(16)) for _ in range(bench.settings.steps)]
    alone = updates(bench.settings, bench.world, steps)
    (tmp_path / "run" / "survey.safetensors").unlink()  # so that the two share that work as well

    multiprocessing.spawn(rank_main, (bench.settings, steps, tmp_path), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for ours, theirs in zip(first, second, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    torch.testing.assert_close(first[0], alone, rtol=1e-3, atol=1e-4)
    assert (alone["method.residual.head.weight"] - method.residual.head.weight).abs().max() > 1e-3
    assert alone["method.spread"] != 1
