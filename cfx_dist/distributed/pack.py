"""`cfx pack`, spread over the cluster when there is one."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import Manifest
from cfx_dist.data.pack import pack as pack_with
from cfx_dist.distributed import cluster
from cfx_dist.distributed.resources import check_storage, plan, supply
from cfx_dist.storage import Location

MOST_TASKS = 512


def pack(source: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any) -> Manifest | None:
    """Pack `source` into `out` and return its manifest, or None after a dry run. `options` are the command's."""
    settings = PackSettings.parse(options)
    if settings.dry_run or not cluster.available():
        return pack_with(source, out, settings)
    with cluster.connected():
        named = {"SOURCE": Location.of(source)} | (
            {"--images": Location.of(settings.images)} if settings.images else {}
        )
        check_storage(Location.of(out), {key: place for key, place in named.items() if place.exists()})
        return pack_with(source, out, settings, _on_cluster)


def _on_cluster(function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
    import ray

    nodes = supply()
    task, waiting = ray.remote(num_cpus=1)(function), iter(jobs)
    running = [task.remote(job) for job in islice(waiting, min(2 * plan(1, 1, 0, nodes).room(nodes), MOST_TASKS))]
    while running:
        (done,), running = ray.wait(running)
        running += [task.remote(job) for job in islice(waiting, 1)]
        yield ray.get(done)
