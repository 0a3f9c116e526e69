"""`cfx train`: checks on the driver, then the run on Ray Train."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias

from cfx_dist import console
from cfx_dist.config.classifier import FROM_PYTHON
from cfx_dist.config.recipes import load_settings
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.data.manifest import Manifest
from cfx_dist.distributed import cluster
from cfx_dist.distributed.places import check_storage, lasting, run_inputs
from cfx_dist.distributed.resources import Demand, plan_run, working_gpus
from cfx_dist.errors import UserError
from cfx_dist.evaluation.summary import describe
from cfx_dist.locks import locked
from cfx_dist.storage import Location

if TYPE_CHECKING:
    from torch import nn

ClassifierSource: TypeAlias = "str | os.PathLike[str] | nn.Module | Callable[..., Any] | None"


def train(recipe: str | os.PathLike[str], classifier: ClassifierSource = None, **overrides: Any) -> dict[str, Any]:
    """Train `recipe`, or resume it, and return the contents of its `scores.json`.

    `overrides` are the command's `key=value` settings; pass dotted ones as `**{"classifier.mean": 0.5}`. `classifier`
    may also be a `torch.nn.Module`, which is copied, or a function of float32 [N, C, H, W] numpy images in [0, 1].
    """
    given = name_classifier(classifier, overrides)
    settings = load_settings(recipe, overrides)
    out = lasting(settings.out)
    Manifest.read(Location.of(settings.data))
    if given is not None:
        _check_sendable(given)
    with locked(out) as confirm_lock, cluster.connected():
        plan_run(settings, settings.gpus_per_worker)  # refuses what can never start
        check_storage(out, run_inputs(settings))

        # These import torch, which the checks above should not wait for.
        from cfx_dist.training.folders import finished_scores
        from cfx_dist.training.preflight import prepare

        gpus = cache(partial(working_gpus, settings.gpus_per_worker))
        confirm_lock()
        settings = prepare(settings, given, gpus)
        if scores := finished_scores(out, settings):
            console.say(f"{out} is already finished, with these settings.")
        else:
            scores = _on_workers(settings, given, plan_run(settings, gpus()))
    assert scores is not None
    console.say(describe(scores))
    console.say(f"Report: {out / 'report.html'}" if isinstance(settings, GeneratorSettings) else f"Model: {out}")
    return scores


def name_classifier(classifier: ClassifierSource, overrides: dict[str, Any]) -> Any:
    """Put `classifier` among the `overrides`. Returns it if it is a Python object, which settings cannot hold."""
    given = classifier if callable(classifier) else None
    if classifier is not None:
        overrides["classifier"] = FROM_PYTHON if given is not None else classifier
    return given


def _on_workers(settings: RunSettings, given: Any, demand: Demand) -> dict[str, Any] | None:
    from cfx_dist.distributed.workers import on_workers
    from cfx_dist.training.run import execute, execute_scoring, execute_training

    out, retries = Location.of(settings.out), settings.max_failures
    console.say(f"Starting {demand}.")
    if not (demand.gpus and demand.workers > 1 and isinstance(settings, GeneratorSettings)):
        return on_workers(partial(execute, settings, given), demand, out, retries)
    on_workers(partial(execute_training, settings, given), demand, out, retries)
    console.say("Training is done. One worker scores and exports, and the other GPUs are free.")
    return on_workers(partial(execute_scoring, settings, given), replace(demand, workers=1), out, retries)


def _check_sendable(classifier: object) -> None:
    from ray import cloudpickle

    try:
        cloudpickle.dumps(classifier)
    except Exception as error:  # the user's own object may raise anything
        raise UserError(
            f"classifier cannot be copied to the workers: {error}. Give its file, or `module:function` that builds it."
        ) from None
