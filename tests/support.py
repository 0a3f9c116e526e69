"""Helpers for tests that train."""

from cfx_dist.config.recipes import load_settings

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
}
"""Settings under which the default method takes moments."""


def run(recipe, given=None, **overrides):
    """A whole run in this process. Returns its scores."""
    from cfx_dist.training.run import run_here

    return run_here(load_settings(recipe, overrides), given)


def workbench(recipe, given=None, world=None, **overrides):
    """The workbench of a run that has been checked and has claimed its folder."""
    from cfx_dist.training.preflight import prepare
    from cfx_dist.training.workbench import Workbench
    from cfx_dist.training.world import World

    return Workbench(prepare(load_settings(recipe, overrides), given), world or World.on_cpu(), given)


def images_of(shards, split="test"):
    """A packed split as one array."""
    from cfx_dist.data.loaders import Loader
    from cfx_dist.data.split import Split
    from cfx_dist.training.world import World

    return Loader(Split.open(shards, split), World.on_cpu().device).first(10**6).images.numpy()
