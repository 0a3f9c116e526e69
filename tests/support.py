"""Helpers for tests that train."""

from pathlib import Path

import numpy as np

from cfx_dist.config.recipes import load_settings

ROOT = Path(__file__).parent.parent
V1 = ROOT / "tests/fixtures/v1"
TINY = {
    "steps": 8,
    "batch_size": 16,
    "stem": 2,
    "widths": "8,16",
    "latent_channels": 4,
    "trunk_width": 16,
    "trunk_blocks": 1,
    "transport_steps": 1,
    "follow_weight": 3,
    "edit_weight": 0,
    "twin_steps": 4,
    "marks": False,
}
"""Settings under which the default method takes moments."""
SMALL = TINY | {"steps": 4, "twin_steps": 2, "test_images": 8}


def bright_or_dark(count, channels=3, side=16):
    """Noise whose mean is about 0.31 in class 0, and 0.47 in class 1."""
    labels = np.arange(count) % 2
    images = np.random.default_rng(0).integers(60, 100, (count, side, side, channels), np.uint8)
    images[labels == 1, : side // 2] += 80
    return images, labels


def net_source(shift=0.0, head=""):
    """A module whose `Net` reads the brightness of a grey image. Its weights are random unless `head` sets them."""
    return f"""
import pathlib, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(1, 1)
        {head}
        pathlib.Path(__file__).with_suffix(".ran").touch()

    def forward(self, x):
        return self.head(x.mean((2, 3)) - {shift})
"""


def run(recipe, given=None, **overrides):
    """A whole run in this process. Returns its scores."""
    from cfx_dist.runs.train import run_here

    return run_here(load_settings(recipe, overrides), given)


def run_context(recipe, given=None, env=None, **overrides):
    """The context of a run that has been checked and has claimed its folder."""
    from cfx_dist.runs.context import RunContext
    from cfx_dist.runs.preflight import preflight
    from cfx_dist.training.dist import DistEnv

    return RunContext.open(preflight(load_settings(recipe, overrides), given), env or DistEnv(), given)


def images_of(shards, split="test"):
    """A packed split as one array."""
    from cfx_dist.data.dataset import Split
    from cfx_dist.data.loader import Loader
    from cfx_dist.training.dist import DistEnv

    return Loader(Split.open(shards, split), DistEnv().device).first(10**6).images.numpy()
