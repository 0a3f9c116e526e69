"""`cfx evaluate` and `cfx export`: on a worker when there is a cluster, and otherwise in this process."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from cfx_dist import console
from cfx_dist.classifiers.forms import anchored
from cfx_dist.config.commands import EvaluateSettings
from cfx_dist.distributed import cluster
from cfx_dist.distributed.places import check_storage, lasting
from cfx_dist.distributed.resources import plan, supply, working_gpus
from cfx_dist.evaluation.summary import comparison_table, describe
from cfx_dist.inference.export import Precision
from cfx_dist.storage import Location
from cfx_dist.training.comparison import compare
from cfx_dist.training.exporting import export_again
from cfx_dist.training.world import World

Value = TypeVar("Value")

RETRIES = 3


def evaluate(runs: Sequence[str], out: str | None, options: EvaluateSettings) -> None:
    places = [Location.of(run) for run in runs]
    folder = lasting(out) if out else places[0] / "evaluation"
    paths = ("data", "training_data", "autoencoder", "realism_autoencoder", "classifier_weights")
    moved = {key: str(Location.of(value)) for key in paths if (value := getattr(options, key))}
    moved |= {"classifier": anchored(options.classifier)} if options.classifier else {}
    table = _on_one_worker(partial(compare, places, folder, options.but(**moved)), places[0], folder)
    console.say(describe(next(iter(table.values()))))
    if len(table) > 1:
        console.say(comparison_table(table))
    console.say(f"Report: {folder / 'report.html'}")


def export(run: str, out: str, precision: Precision, **moved: str | None) -> None:
    """`moved` says where the run's `data`, `classifier` and `weights` are now."""
    place, file = Location.of(run), lasting(out)
    work = partial(export_again, place, file, precision, {key: path and anchored(path) for key, path in moved.items()})
    _on_one_worker(work, place, file.parent)
    console.say(f"Wrote {file}")


def _on_one_worker(work: Callable[[World], Value], run: Location, out: Location) -> Value:
    if not cluster.available():
        return work(World.single())
    with cluster.connected():
        from cfx_dist.distributed.workers import on_workers

        check_storage(out, {"RUN": run})
        return on_workers(work, plan(1, None, working_gpus(None), supply()), out, RETRIES)
