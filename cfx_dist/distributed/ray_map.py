"""A function mapped over a cluster: on tasks for `cfx pack`, and on Ray Data's actors for `cfx explain`."""

import logging
import math
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

from cfx_dist import console
from cfx_dist.distributed.cluster import unwrapping_errors
from cfx_dist.distributed.resources import WorkerSpec, cluster_capacity, plan
from cfx_dist.distributed.storage_checks import Check, visibility_check
from cfx_dist.errors import UserError
from cfx_dist.parallel import prefetch_map
from cfx_dist.storage.location import Location

MOST_TASKS = 512
LAST_TASKS_SECONDS = 20
RETRIES = 5


def map_on_tasks(out: Location, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """With `out`, the folder that `function` writes to, a Mapper."""
    import ray

    def checked(item: Any) -> Any:
        check_visible()
        return function(item)

    nodes, waiting = cluster_capacity(), iter(items)
    at_once = min(2 * plan(1, 1, 0, nodes).max_workers(nodes), MOST_TASKS)
    with visibility_check(out) as check_visible, unwrapping_errors("A shard kept failing."):
        start = ray.remote(num_cpus=1)(checked).remote
        running = [start(item) for item in islice(waiting, at_once)]
        try:
            while running:
                (done,), running = ray.wait(running)
                running += [start(item) for item in islice(waiting, 1)]
                yield ray.get(done)
        finally:
            if running:  # They are waited for, since cancelling a task just as it ends can crash Ray's driver.
                ray.wait(running, num_returns=len(running), timeout=LAST_TASKS_SECONDS)


class MapActor:
    """Does each item whole, so no image passes through Ray and no reader competes for CPUs."""

    def __init__(self, build: Callable[[], Callable[[Any], int]], check_visible: Check) -> None:
        self.build, self.check_visible = cache(build), cache(check_visible)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        items = pickle.loads(row["items"])
        try:
            self.check_visible()
            return {"count": sum(prefetch_map(self.build(), items, len(items))), "problem": ""}
        except UserError as error:
            return {"count": 0, "problem": str(error).encode(errors="backslashreplace").decode()}


def map_on_actors(
    out: Location, build: Callable[[int], Callable[[Any], int]], items: list[Any], spec: WorkerSpec
) -> Iterator[int]:
    """Each actor calls `build(threads)` once, for a function that returns a count. Sums of those are yielded."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    # An actor does an item on each of its CPUs, which keeps a GPU busy while other threads decode and write.
    size = min(spec.cpus, math.ceil(len(items) / spec.workers))
    rows = [{"items": pickle.dumps(items[start : start + size])} for start in range(0, len(items), size)]
    most = min(spec.workers, len(rows))
    console.say(f"Starting {replace(spec, workers=most)}.")
    quiet = warnings.catch_warnings(action="ignore")
    with visibility_check(out) as check_visible, unwrapping_errors("The actors kept failing."), quiet:
        done = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
            MapActor,
            fn_constructor_args=(partial(build, spec.cpus // size), check_visible),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=most, initial_size=most),
            num_cpus=spec.cpus,
            num_gpus=spec.gpus,
            max_task_retries=RETRIES,
        )
        for batch in done.iter_batches(batch_size=None, prefetch_batches=0):
            if problem := next(filter(None, batch["problem"]), None):
                raise UserError(str(problem))
            yield int(sum(batch["count"]))
