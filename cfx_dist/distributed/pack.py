"""`cfx pack`, spread over the cluster when there is one."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import Manifest
from cfx_dist.data.pack import pack as pack_with
from cfx_dist.distributed import cluster
from cfx_dist.distributed.places import check_storage, lasting, shared
from cfx_dist.distributed.resources import plan, supply
from cfx_dist.errors import UserError, WorkerError
from cfx_dist.storage import Location

MOST_TASKS = 512
LAST_TASKS_SECONDS = 20


def pack(source: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any) -> Manifest | None:
    """Pack `source` into `out` and return its manifest, or None after a dry run. `options` are the command's."""
    settings = PackSettings.parse(options)
    if settings.dry_run or not cluster.available():
        return pack_with(source, out, settings)
    folder, named = lasting(out), {"SOURCE": source, "--images": settings.images}
    with cluster.connected():
        check_storage(folder, {key: Location.of(value) for key, value in named.items() if value})
        return pack_with(source, out, settings, partial(_on_cluster, folder))


def _checked(sees_out: Callable[[], None], function: Callable[[Any], Any], job: Any) -> Any:
    try:
        sees_out()
    except UserError as error:
        return error  # as packing's own jobs do
    return function(job)


def _on_cluster(out: Location, function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
    import ray

    nodes, waiting = supply(), iter(jobs)
    at_once = min(2 * plan(1, 1, 0, nodes).room(nodes), MOST_TASKS)
    with shared(out) as sees_out:
        start = partial(ray.remote(num_cpus=1)(_checked).remote, sees_out, function)
        running = [start(job) for job in islice(waiting, at_once)]
        try:
            while running:
                (done,), running = ray.wait(running)
                running += [start(job) for job in islice(waiting, 1)]
                yield ray.get(done)
        except ray.exceptions.RayError as error:
            raise WorkerError(f"A shard kept failing. The same command goes on from here.\n{error}") from None
        finally:
            if running:  # They are waited for, since cancelling a task just as it ends can crash Ray's driver.
                ray.wait(running, num_returns=len(running), timeout=LAST_TASKS_SECONDS)
