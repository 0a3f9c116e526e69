"""Whether every node sees a command's inputs and output, and whether the output outlives the job."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from cfx_dist.config.run import RunSettings
from cfx_dist.disk import PARTIAL_SUFFIX
from cfx_dist.distributed import cluster
from cfx_dist.errors import UserError
from cfx_dist.storage import Location

_JOB_COPY = "/runtime_resources/"  # where Ray unpacks a job's working directory, on each node
_FIX = "Give an s3:// URI, or an absolute path on a disk that every node shares."


def lasting(out: str | os.PathLike[str]) -> Location:
    """Where `out` is, unless it would vanish with the job."""
    place, text = Location.of(out), os.fspath(out)
    if not place.is_local or not cluster.available():
        return place
    relative = "://" not in text and not Path(text).expanduser().is_absolute()
    if _JOB_COPY in place.path or (relative and cluster.in_job()):
        raise UserError(f"out={text} lies in the job's working directory, which Ray does not keep. {_FIX}")
    disk = next(filter(Path.exists, [place.local(), *place.local().parents])).stat().st_dev
    if "RAY_CLUSTER_NAME" in os.environ and disk == Path("/").stat().st_dev:
        raise UserError(f"out={text} lies on the pod's own disk, and would be lost with the pod. {_FIX}")
    return place


def _require(key: str, place: Location, witness: Location | None = None) -> None:
    import ray

    if not (witness or place).exists():
        raise UserError(f"{key}={place} is not visible on the node {ray.util.get_node_ip_address()}. {_FIX}")


@contextmanager
def shared(out: Location) -> Iterator[Callable[[], None]]:
    """Yields a check that raises on a node whose `out` is not this node's. Nodes may join at any time."""
    witness = out / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    witness.write(b"")
    try:
        yield partial(_require, "out", out, witness)
    finally:
        with suppress(UserError):
            witness.delete()


def _first_problem(checks: list[Callable[[], None]]) -> str | None:
    try:
        for check in checks:
            check()
    except UserError as error:
        return str(error)
    return None


def check_storage(out: Location, inputs: Mapping[str, Location]) -> None:
    """Refuse an `out` that cannot be written, and anything that some node cannot see."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = ray.get_runtime_context().get_node_id()
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    lasting(str(out))
    with shared(out) as sees_out:
        checks = [sees_out, *(partial(_require, key, place) for key, place in inputs.items() if place.exists())]
        look: Any = ray.remote(num_cpus=0)(_first_problem)
        pinned = [NodeAffinitySchedulingStrategy(node, soft=True) for node in others]  # soft: a node may leave
        problems = ray.get([look.options(scheduling_strategy=node).remote(checks) for node in pinned])
    if problem := next(filter(None, problems), None):
        raise UserError(problem)


def run_inputs(settings: RunSettings) -> dict[str, Location]:
    """The files and folders that a run's workers read."""
    classifier = getattr(settings, "classifier", None)
    named = {"data": settings.data, "autoencoder": getattr(settings, "autoencoder", None)}
    named |= {"classifier": classifier.path, "classifier.weights": classifier.weights} if classifier else {}
    return {key: Location.of(value) for key, value in named.items() if value}
