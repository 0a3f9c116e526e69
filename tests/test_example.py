"""The example in export/ needs onnxruntime and numpy alone."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from cfx_dist import Explainer
from cfx_dist.data.dataset import Split
from cfx_dist.data.loader import Loader

EXAMPLE = Path(__file__).parent.parent / "export/batch_inference.py"
ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "cfx_dist", "onnx", "PIL", "ray"]))  # Importing these now raises.
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_the_example_gives_the_explainers_single_pass(generator_run, shards, tmp_path):
    images = Loader(Split.open(str(shards), "train"), torch.device("cpu")).first(70).images.numpy()
    np.save(tmp_path / "images.npy", images)
    arguments = [EXAMPLE, generator_run / "model.onnx", "images.npy", "out.npz"]
    subprocess.run([sys.executable, "-c", ALONE, *arguments], cwd=tmp_path, check=True)

    found, expected = np.load(tmp_path / "out.npz"), Explainer(generator_run).explain(images, search=False)
    np.testing.assert_allclose(found["counterfactuals"], expected.counterfactuals, atol=1)
    np.testing.assert_allclose(found["after"], expected.after, atol=0.01)
    assert found["flipped"].any() and (found["flipped"] == expected.reached).all()
