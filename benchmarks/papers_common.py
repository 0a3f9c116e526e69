"""What the papers' benchmarks share. Each keeps its pieces in `--work`, and does only those that are missing."""

import json
import time
from pathlib import Path

import numpy as np
from common import quietly

from cfx_dist.config.recipes import load_settings
from cfx_dist.training.preflight import prepare
from cfx_dist.training.run import save_model, train
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World

OUT_OF_TIME = "Out of time. The same command goes on from here."


def is_trained(out):
    return (Path(out) / "model.safetensors").exists()


def trained(recipe, out, **overrides):
    """The workbench and the method of a run that is trained, or resumed, but neither scored nor exported."""
    with quietly():
        bench = Workbench(prepare(load_settings(recipe, {"out": out, **overrides})), World.single())
        method = train(bench)
    if not is_trained(out):
        save_model(method, bench.settings)
    return bench, method


class Pieces:
    """Results by name, each computed once. After `seconds`, no further one is begun."""

    def __init__(self, folder, seconds=None):
        self.folder, self.deadline = Path(folder) / "results", time.monotonic() + (seconds or np.inf)
        self.folder.mkdir(parents=True, exist_ok=True)

    def get(self, name, compute, *arguments):
        file = self.folder / f"{name}.json"
        if not file.exists():
            if time.monotonic() > self.deadline:
                raise SystemExit(OUT_OF_TIME)
            began = time.monotonic()
            file.write_text(json.dumps(compute(*arguments), default=lambda array: array.tolist()))
            print(f"{name}: {time.monotonic() - began:.0f} s", flush=True)
        return json.loads(file.read_text())


def with_spread(values, style):
    return f"{np.mean(values):{style}} ± {np.std(values):{style}}"
