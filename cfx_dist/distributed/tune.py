"""`cfx tune`: a search over a recipe's settings on Ray Tune."""

import json
import logging
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from cfx_dist import console
from cfx_dist.config.commands import SweepSettings
from cfx_dist.config.recipes import build_settings, load_settings
from cfx_dist.config.spaces import load_space
from cfx_dist.data.manifest import Manifest
from cfx_dist.distributed import cluster
from cfx_dist.distributed.resources import Demand, check_storage, plan_run, run_inputs, supply
from cfx_dist.errors import UserError, WorkersLostError
from cfx_dist.evaluation.summary import describe
from cfx_dist.storage import Location
from cfx_dist.training.preflight import inspect
from cfx_dist.training.trials import Sweep
from cfx_dist.training.world import World

MOST_AT_ONCE = 8  # more would leave Optuna nothing to learn from
_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
}


def tune(recipe: str, space: str, overrides: Mapping[str, Any]) -> None:
    options = SweepSettings.parse({k: v for k, v in overrides.items() if k in SweepSettings.model_fields})
    base = load_settings(recipe, {k: v for k, v in overrides.items() if k not in SweepSettings.model_fields})
    dimensions = load_space(space, base)
    Manifest.read(Location.of(base.data))
    with cluster.connected():
        from cfx_dist.distributed.searcher import distribution

        for key, dimension in dimensions.items():
            allowed: Any = distribution(key, dimension, base)
            for value in allowed.choices if dimension.choices else (allowed.low, allowed.high):
                build_settings(base.model_dump(), {key: value})
        each, whole = plan_run(base, copies=min(options.trials, MOST_AT_ONCE)), plan_run(base)
        check_storage(Location.of(base.out), run_inputs(base))
        base, fingerprints = inspect(base)
        sweep = Sweep(base, dimensions, options)
        sweep.claim(fingerprints)
        _search(sweep, each, whole)
        if (best := sweep.summarise()) is None:
            raise UserError(
                f"No trial finished: see {sweep.out / 'trials.csv'}. With more minutes, the same command goes on."
            )
        console.say(f"The best is trial {best['trial']}. Scoring it on the test split, with fresh twins.")
        winner = sweep.prepared(best)
        scores = _work(partial(sweep.crown, winner), whole, sweep)
    console.say(describe(scores))
    console.say(
        f"Its run: {winner.out}\nIts settings: {sweep.out / 'best.yaml'}\nAll trials: {sweep.out / 'trials.csv'}"
    )


def _work(work: Callable[[World], Any], demand: Demand, sweep: Sweep) -> Any:
    from cfx_dist.distributed.workers import on_workers

    return on_workers(work, demand, sweep.out, sweep.base.max_failures)


def _trial(sweep: Sweep, demand: Demand, config: dict[str, Any]) -> None:
    """One worker trains inside the trial. Several are started for each rung, so a stopped trial holds nothing."""
    from ray import tune

    from cfx_dist.distributed.searcher import RUNGS

    trial = json.loads(config["trial"])
    try:
        with console.redirected(lambda _: None):
            settings = sweep.prepared(trial)
            for percent in RUNGS:
                work = partial(sweep.advance, settings, percent / 100)
                world = World.single() if demand.gpus else World.on_cpu()
                scores = work(world) if demand.workers == 1 else _work(work, demand, sweep)
                assert scores is not None
                news = json.dumps(scores | {"percent": percent})
                tune.report({"percent": percent, "score": scores["score"], "news": news})
    except (UserError, WorkersLostError) as error:
        tune.report({"done": True, "percent": 0, "news": json.dumps({"problem": str(error)})})


def _search(sweep: Sweep, each: Demand, whole: Demand) -> None:
    from ray import tune

    from cfx_dist.distributed.searcher import SweepScheduler, SweepSearcher

    searcher = SweepSearcher(sweep)
    if not searcher.remaining:
        return
    _work(partial(sweep.share, sweep.prepared({"trial": 0, "values": {}})), whole, sweep)
    at_once = min(each.room(supply()) // each.workers, MOST_AT_ONCE)
    console.say(f"Running {searcher.remaining} trials, {at_once} at a time, each on {each}.")
    # A trial of several workers takes no CPU itself, and Tune refuses an empty request.
    resources: Any = {"CPU": each.cpus, "GPU": each.gpus} if each.workers == 1 else {"CPU": 0, "memory": 1}
    scratch = cluster.private_folder()
    state = Location.of(scratch / "tune") if scratch else sweep.out / ".ray"
    filesystem, path = state.arrow
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    tuner = tune.Tuner(
        tune.with_resources(lambda config: _trial(sweep, each, config), resources),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=SweepScheduler(),
            num_samples=searcher.remaining,
            max_concurrent_trials=at_once,
            time_budget_s=sweep.options.minutes and 60 * sweep.options.minutes,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=uuid.uuid4().hex[:12],
            storage_path=path,
            storage_filesystem=filesystem,
            failure_config=tune.FailureConfig(max_failures=sweep.base.max_failures),
            verbose=0,
        ),
    )
    try:
        with cluster.environment(_TUNE):
            tuner.fit()
    finally:
        with suppress(UserError):
            state.delete()
