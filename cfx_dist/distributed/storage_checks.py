"""Whether every node sees a command's inputs and output, and whether the output outlives the job."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from cfx_dist.distributed import cluster
from cfx_dist.errors import UserError
from cfx_dist.storage.disk import PARTIAL_SUFFIX
from cfx_dist.storage.location import Location

_JOB_COPY = "/runtime_resources/"  # where Ray unpacks a job's working directory, on each node
_FIX = "Give an s3:// URI, or an absolute path on a disk that every node shares."
Check = Callable[[], None]


def require_persistent(out: str | os.PathLike[str]) -> Location:
    """Where `out` is, unless it would vanish with the job."""
    place, text = Location.of(out), os.fspath(out)
    if not place.is_local or not cluster.available():
        return place
    relative = "://" not in text and not Path(text).expanduser().is_absolute()
    if _JOB_COPY in place.path or (relative and cluster.JOB in os.environ):
        raise UserError(f"out={text} lies in the job's working directory, which Ray does not keep. {_FIX}")
    disk = next(filter(Path.exists, [place.local(), *place.local().parents])).stat().st_dev
    if "RAY_CLUSTER_NAME" in os.environ and disk == Path("/").stat().st_dev:
        raise UserError(f"out={text} lies on the pod's own disk, and would be lost with the pod. {_FIX}")
    return place


def _require(key: str, place: Location, marker: Location | None = None) -> None:
    import ray

    if not (marker or place).exists():
        raise UserError(f"{key}={place} is not visible on the node {ray.util.get_node_ip_address()}. {_FIX}")


@contextmanager
def visibility_check(out: Location) -> Iterator[Check]:
    """Yields a check that raises on a node whose `out` is not this node's. Nodes may join at any time."""
    marker = out / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    marker.write(b"")
    try:
        yield partial(_require, "out", out, marker)
    finally:
        with suppress(UserError):
            marker.delete()


def _run_checks(checks: list[Check]) -> None:
    for check in checks:
        check()


def check_storage(out: Location, inputs: Mapping[str, Any]) -> None:
    """Refuse an `out` that cannot be written, and anything that some node cannot see."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = ray.get_runtime_context().get_node_id()
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    require_persistent(str(out))
    places = {key: Location.of(value) for key, value in inputs.items() if value}
    with visibility_check(out) as check_visible, cluster.unwrapping_errors("A node could not check the storage."):
        checks = [check_visible, *(partial(_require, key, place) for key, place in places.items() if place.exists())]
        look: Any = ray.remote(num_cpus=0)(_run_checks)
        pinned = [NodeAffinitySchedulingStrategy(node, soft=True) for node in others]  # soft: a node may leave
        ray.get([look.options(scheduling_strategy=node).remote(checks) for node in pinned])
