"""`cfx check`: on workers when there is a cluster or several are asked for, and otherwise in this process."""

import os
import tempfile
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from cfx_dist.config.recipes import load_settings
from cfx_dist.config.run import RunSettings
from cfx_dist.distributed import cluster
from cfx_dist.distributed.resources import plan_run, working_gpus
from cfx_dist.distributed.train import ClassifierSource, name_classifier
from cfx_dist.errors import UserError
from cfx_dist.gpu import gpu_present
from cfx_dist.training.checking import CheckResult, check_here
from cfx_dist.training.preflight import anchor
from cfx_dist.training.world import World


def check(
    recipe: str | os.PathLike[str] = "joint", classifier: ClassifierSource = None, **overrides: Any
) -> CheckResult:
    """Try each part of the fast path, and with `data`, describe the classifier and estimate a run of `recipe`.

    The arguments are those of `train`, which needs no `out` here. A part that fails is a UserError.
    """
    given = name_classifier(classifier, overrides)
    nowhere = f"{tempfile.gettempdir()}/cfx-unused-{uuid.uuid4().hex}"
    with_data = recipe != "joint" or any(key.startswith(("data", "classifier")) for key in overrides)
    unused = dict.fromkeys(["out"] if with_data else ["out", "data", "classifier"], nowhere)
    settings = anchor(load_settings(recipe, unused | overrides))
    result = _on_workers(partial(check_here, settings, with_data, given), settings)
    if failed := [part.name for part in result.parts if part.status == "failed"]:
        raise UserError(f"The fast path does not work on {result.device}. Failed: {', '.join(failed)}.")
    return result


def _on_workers(work: Callable[[World], CheckResult], settings: RunSettings) -> CheckResult:
    """A GPU that is there counts as asked for: a run would go on without it, but a check must not pass."""
    asked = settings.gpus_per_worker
    if not cluster.available() and settings.workers == 1:
        with cluster.environment(cluster.ON_LOOPBACK):
            return work(World.single(1 if asked is None and gpu_present() else asked))
    with cluster.connected():
        from cfx_dist.distributed.workers import on_checked_workers

        demand = plan_run(settings, asked)
        working_gpus(demand.gpus)
        return on_checked_workers(work, demand, lambda: None, max_failures=0)
