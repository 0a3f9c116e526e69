"""`cfx check`: on workers when there is a cluster or several are asked for, and otherwise in this process."""

import os
import tempfile
import uuid
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cfx_dist import console
from cfx_dist.classifiers.description import Description, describe_classifier
from cfx_dist.classifiers.formats import PythonModel, check_weights
from cfx_dist.classifiers.import_path import absolute
from cfx_dist.commands.train import ClassifierSource, name_classifier
from cfx_dist.config.recipes import load_settings
from cfx_dist.config.run import ClassifierRunSettings, UnresolvedSettings
from cfx_dist.data.dataset import Split
from cfx_dist.distributed import cluster
from cfx_dist.distributed.resources import plan_run, working_gpus
from cfx_dist.errors import UserError
from cfx_dist.gpu import gpu_present
from cfx_dist.runs.context import RunContext
from cfx_dist.runs.diagnostics import CheckedPart, describe_device, try_parts
from cfx_dist.runs.estimate import Estimate, estimate
from cfx_dist.runs.preflight import check_inputs
from cfx_dist.training.dist import DistEnv, fork_rng


@dataclass(frozen=True)
class CheckResult:
    """`classifier` and `estimate` are None unless data was given."""

    device: str
    parts: list[CheckedPart]
    classifier: Description | None = field(default=None, repr=False)
    estimate: Estimate | None = None


def check(
    recipe: str | os.PathLike[str] = "joint", classifier: ClassifierSource = None, **overrides: Any
) -> CheckResult:
    """Try each part of the fast path, and with `data`, describe the classifier and estimate a run of `recipe`.

    The arguments are those of `train`, which needs no `out` here. A part that fails is a UserError.
    """
    model = name_classifier(classifier, overrides)
    nowhere = f"{tempfile.gettempdir()}/cfx-unused-{uuid.uuid4().hex}"
    with_data = recipe != "joint" or any(key.startswith(("data", "classifier")) for key in overrides)
    unused = dict.fromkeys(["out"] if with_data else ["out", "data", "classifier"], nowhere)
    settings = load_settings(recipe, unused | overrides).with_paths(absolute)
    work, asked = partial(_check, settings, with_data, model), settings.gpus_per_worker
    if not cluster.available() and settings.workers == 1:
        # A GPU that is there counts as asked for: a run would go on without it, but a check must not pass.
        env = DistEnv.single(1 if asked is None and gpu_present() else asked)
        with cluster.environment(cluster.ON_LOOPBACK), fork_rng(env.device):
            result = work(env)
    else:
        with cluster.connected():
            from cfx_dist.distributed.ray_train import on_workers

            working_gpus((spec := plan_run(settings, asked)).gpus)
            result = on_workers(work, spec, lambda: None, max_failures=0)
    if failed := [part.name for part in result.parts if part.status == "failed"]:
        raise UserError(f"The fast path does not work on {result.device}. Failed: {', '.join(failed)}.")
    return result


def _check(requested: UnresolvedSettings, with_data: bool, model: PythonModel | None, env: DistEnv) -> CheckResult:
    """It stores nothing, and reads no path unless `with_data`."""
    device = describe_device(env)
    console.say(f"Trying the fast path on {device}.")
    parts = try_parts(env, requested.precision, requested.compile is not False)
    if not with_data:
        return CheckResult(device, parts)
    with env.sync_errors():
        info, description = Split.open(requested.data, "train").info, None
        ctx = RunContext.open(requested.resolve(info, env.on_gpu), env, model)
        if isinstance(ctx.settings, ClassifierRunSettings):
            check_weights(ctx.settings.classifier, model)
            description = describe_classifier(ctx.classifier, ctx.settings.classifier, ctx.val)
        console.say(f"\n{description}\n" if description else "")
        # After the description, which shows what is misread when this stops with an error.
        with console.redirected(lambda _: None):
            settings = check_inputs(requested, model)[0].resolve(info, env.on_gpu)
        expected = estimate(replace(ctx, settings=settings))
    console.say(f"A `{settings.method}` run at {settings.effort} effort takes {settings.steps:,} steps.\n{expected}")
    return CheckResult(device, parts, description, expected)
