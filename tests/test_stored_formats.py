"""What each format version stored still opens, in another folder than the one that it was made in.

The later folders differ only in their weights and settings, so their runs use version 1's shards and classifier.
"""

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
EACH_VERSION = pytest.mark.parametrize("stored", sorted(V1.parent.iterdir()), ids=lambda folder: folder.name)


def check(stored, counterfactuals):
    expected = np.load(stored / "expected.npz")["counterfactuals"].astype(int)
    assert np.abs(expected - images_of(V1 / "shards")).max() > 20
    assert np.abs(expected - counterfactuals).max() <= 1


def test_the_onnx_file_draws_what_it_drew():
    result = Explainer(V1 / "joint" / "model.onnx").explain(images_of(V1 / "shards"), search=False)
    assert result.before == pytest.approx(np.load(V1 / "expected.npz")["before"], abs=1e-4)
    check(V1, result.counterfactuals)


@EACH_VERSION
def test_the_runs_weights_draw_the_same(stored):
    _, generator = open_generator(
        Location.of(stored / "joint"), World.on_cpu(), str(V1 / "shards"), str(V1 / "classifier")
    )
    images = images_of(V1 / "shards")
    flips = TorchEngine(generator).propose(images, np.full(len(images), np.nan), np.zeros(len(images), int))
    check(stored, flips.counterfactuals)


@EACH_VERSION
def test_the_run_resumes_from_its_checkpoint(stored, tmp_path):
    run = shutil.copytree(stored / "joint", tmp_path / "joint")
    (run / "scores.json").unlink()
    method = train(workbench(run / "config.yaml", data=V1 / "shards", classifier=V1 / "classifier", out=run))
    assert all(value.equal(method.state_dict()[name]) for name, value in load_file(run / "model.safetensors").items())


@EACH_VERSION
def test_a_run_that_was_cut_short_trains_on(stored, tmp_path):
    run = shutil.copytree(stored / "joint", tmp_path / "joint")
    (run / "scores.json").unlink()
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("\nsteps: 150", "\nsteps: 160"))
    train(workbench(run / "config.yaml", data=V1 / "shards", classifier=V1 / "classifier", out=run))
    *_, before, after = read_history(Location.of(run))
    assert (before["step"], after["step"]) == (150, 160)
    assert after["loss"] == pytest.approx(before["loss"], rel=0.2)
