"""`cfx tune`: a search over a recipe's settings on Ray Tune."""

import json
import logging
import os
import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from cfx_dist import console
from cfx_dist.config.commands import SweepSettings
from cfx_dist.config.recipes import load_settings
from cfx_dist.config.run import GeneratorSettings
from cfx_dist.config.spaces import load_space
from cfx_dist.data.manifest import Manifest
from cfx_dist.distributed import cluster
from cfx_dist.distributed.places import check_storage, lasting, run_inputs, shared
from cfx_dist.distributed.resources import Demand, plan_run, supply, working_gpus
from cfx_dist.errors import UserError, WorkerError
from cfx_dist.evaluation.summary import describe
from cfx_dist.locks import locked
from cfx_dist.storage import Location

if TYPE_CHECKING:
    from cfx_dist.training.trials import Sweep

MOST_AT_ONCE = 8  # more would leave Optuna nothing to learn from
_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner whatever `verbose` says.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
}


def tune(recipe: str, space: str, overrides: Mapping[str, Any]) -> None:
    options = SweepSettings.parse({k: v for k, v in overrides.items() if k in SweepSettings.model_fields})
    base = load_settings(recipe, {k: v for k, v in overrides.items() if k not in SweepSettings.model_fields})
    dimensions, out = load_space(space, base), lasting(base.out)
    Manifest.read(Location.of(base.data))
    # When a trial of several workers is lost, Ray asks the dashboard before it frees what the workers held.
    with locked(out) as confirm_lock, cluster.connected(dashboard=base.workers > 1):
        plan_run(base, base.gpus_per_worker)  # refuses what can never start
        check_storage(out, run_inputs(base))

        # These import torch, which the checks above should not wait for.
        from cfx_dist.distributed.workers import on_workers
        from cfx_dist.training.folders import finished_scores
        from cfx_dist.training.trials import Sweep

        gpus = cache(partial(working_gpus, base.gpus_per_worker))
        confirm_lock()
        sweep = Sweep.claim(base, dimensions, options, gpus)
        each, whole = plan_run(base, gpus(), copies=min(options.trials, MOST_AT_ONCE)), plan_run(base, gpus())
        _search(sweep, each, whole)
        if (best := sweep.summarise()) is None:
            raise UserError(
                f"No trial has finished: see {out / 'trials.csv'}. If the minutes ran out, the same command goes on."
            )
        console.say(f"The best is trial {best['trial']}. Scoring it on the test split.")
        winner = sweep.folder(best["trial"])
        scores = finished_scores(winner, sweep.prepared(best)) or on_workers(
            partial(sweep.crown, best), replace(whole, workers=1), out, base.max_failures
        )
    console.say(describe(scores))
    console.say(f"Its run: {winner}\nIts settings: {out / 'best.yaml'}\nAll trials: {out / 'trials.csv'}")


def _trial(sweep: "Sweep", demand: Demand, sees_out: Callable[[], None], config: dict[str, Any]) -> None:
    """One worker trains inside the trial, and several under it. `tune.report` ends a trial that is stopped."""
    from ray import tune

    from cfx_dist.distributed.workers import ABORT_SECONDS, on_checked_workers
    from cfx_dist.training.trials import RUNGS, Rung
    from cfx_dist.training.world import World

    notices: list[str] = []

    def report(percent: int, scores: dict[str, Any]) -> None:
        own = {"scores": json.dumps(scores), "notices": "\n".join(notices)}
        tune.report({"percent": percent, "score": scores["score"], **own})

    def listen(event: console.Event) -> None:
        if isinstance(event, console.Notice):
            notices.append(event.text)
        elif isinstance(event, Rung) and event.percent in rungs:  # Replaced workers pass earlier rungs again.
            rungs.remove(event.percent)
            report(event.percent, event.scores)

    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = str(2 * ABORT_SECONDS)  # for a stopped trial to end its workers
    try:
        sees_out()
        trial = sweep.recorded(config["number"])
        rungs = [percent for percent in RUNGS[:-1] if str(percent) not in trial["rungs"]]
        with console.redirected(listen):
            work = partial(sweep.run, sweep.prepared(trial), tuple(rungs))
            if demand.workers > 1:
                scores = on_checked_workers(work, demand, sees_out, sweep.base.max_failures)
            else:
                scores = work(World.single(demand.gpus))
    except Exception as error:  # Such as a network too large for the GPU, which another attempt would not cure.
        problem = str(error) if isinstance(error, UserError | WorkerError) else repr(error)
        tune.report({"done": True, "problem": problem})
    else:
        assert scores is not None
        report(RUNGS[-1], scores)


def _search(sweep: "Sweep", each: Demand, whole: Demand) -> None:
    import ray
    from ray import tune

    from cfx_dist.distributed.searcher import SweepScheduler, SweepSearcher
    from cfx_dist.distributed.workers import on_workers, placement_groups

    searcher = SweepSearcher(sweep)
    if not searcher.remaining:
        return
    if (isinstance(sweep.base, GeneratorSettings) or sweep.base.first_stage()) and not searcher.trials:
        on_workers(sweep.share, whole, sweep.out, sweep.base.max_failures)
    at_once = min(each.room(supply()) // each.workers, MOST_AT_ONCE, searcher.remaining)
    console.say(f"Trials to run: {searcher.remaining}, {at_once} at a time, each on {each}.")
    # A trial of several workers takes no CPU itself, and Tune refuses an empty request.
    resources: Any = {"CPU": each.cpus, "GPU": each.gpus} if each.workers == 1 else {"CPU": 0, "memory": 1}
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with shared(sweep.out) as sees_out, cluster.environment(_TUNE), warnings.catch_warnings(action="ignore"):
        tuner = tune.Tuner(
            tune.with_resources(lambda config: _trial(sweep, each, sees_out, config), resources),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=SweepScheduler(searcher.trials),
                num_samples=searcher.remaining,
                max_concurrent_trials=at_once,
                time_budget_s=sweep.options.minutes and 60 * sweep.options.minutes,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                name=uuid.uuid4().hex[:12],
                storage_path=cluster.state_folder(),
                failure_config=tune.FailureConfig(max_failures=sweep.base.max_failures),
                verbose=0,
            ),
        )
        try:
            tuner.fit()
        finally:
            for group in placement_groups("PENDING", "PREPARED", "CREATED", "RESCHEDULING"):
                ray.util.remove_placement_group(group)  # of the workers under trials that were cut short
    if searcher.problem:
        raise searcher.problem
