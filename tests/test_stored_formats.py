"""What was stored in format version 1 still opens, in another folder than the one that it was made in."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from support import images_of, workbench

from cfx_dist import Explainer
from cfx_dist.inference.graph import TorchEngine
from cfx_dist.storage import Location
from cfx_dist.training.exporting import open_generator
from cfx_dist.training.run import train
from cfx_dist.training.tracking import read_history
from cfx_dist.training.world import World

V1 = Path(__file__).parent / "fixtures" / "v1"


def check(counterfactuals):
    expected = np.load(V1 / "expected.npz")["counterfactuals"].astype(int)
    assert np.abs(expected - images_of(V1 / "shards")).max() > 20
    assert np.abs(expected - counterfactuals).max() <= 1


def test_the_onnx_file_draws_what_it_drew():
    result = Explainer(V1 / "joint" / "model.onnx").explain(images_of(V1 / "shards"), search=False)
    assert result.before == pytest.approx(np.load(V1 / "expected.npz")["before"], abs=1e-4)
    check(result.counterfactuals)


def test_the_runs_weights_draw_the_same():
    _, generator = open_generator(Location.of(V1 / "joint"), World.on_cpu(), str(V1 / "shards"), str(V1 / "classifier"))
    images = images_of(V1 / "shards")
    check(
        TorchEngine(generator).propose(images, np.full(len(images), np.nan), np.zeros(len(images), int)).counterfactuals
    )


def test_the_run_resumes_from_its_checkpoint(tmp_path):
    run = shutil.copytree(V1 / "joint", tmp_path / "joint")
    (run / "scores.json").unlink()
    method = train(workbench(run / "config.yaml", data=V1 / "shards", classifier=V1 / "classifier", out=run))
    assert all(value.equal(method.state_dict()[name]) for name, value in load_file(run / "model.safetensors").items())


def test_a_run_that_was_cut_short_trains_on(tmp_path):
    run = shutil.copytree(V1 / "joint", tmp_path / "joint")
    (run / "scores.json").unlink()
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("\nsteps: 150", "\nsteps: 160"))
    train(workbench(run / "config.yaml", data=V1 / "shards", classifier=V1 / "classifier", out=run))
    *_, before, after = read_history(Location.of(run))
    assert (before["step"], after["step"]) == (150, 160)
    assert after["loss"] == pytest.approx(before["loss"], rel=0.2)
