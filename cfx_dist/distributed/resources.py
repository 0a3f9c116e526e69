"""What the cluster can ever supply, and whether all of its nodes see the same storage."""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cfx_dist.config.run import RunSettings
from cfx_dist.distributed.cluster import private_folder
from cfx_dist.errors import UserError
from cfx_dist.storage import Location

MOST_CPUS_PER_WORKER = 16
UNLIMITED = 10**6


@dataclass(frozen=True)
class Nodes:
    """`count` machines of one kind."""

    cpus: float
    gpus: float
    count: int = 1


@dataclass(frozen=True)
class Demand:
    workers: int
    cpus: int
    gpus: float

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        return f"{self.workers} worker{'s' * (self.workers > 1)} with {self.cpus} CPU{'s' * (self.cpus > 1)}{gpus}"

    def room(self, supply: Sequence[Nodes]) -> int:
        """How many such workers fit."""
        each = [min(nodes.cpus // self.cpus, nodes.gpus // self.gpus if self.gpus else math.inf) for nodes in supply]
        return int(sum(fit * nodes.count for fit, nodes in zip(each, supply, strict=True)))


def supply() -> list[Nodes]:
    """The most that an autoscaler may start or, without one, the nodes that are alive."""
    import ray

    config = ray._private.state.state.get_cluster_config()
    groups = [
        Nodes(g.resources.get("CPU", 0), g.resources.get("GPU", 0), UNLIMITED if g.max_count < 0 else g.max_count)
        for g in (config.node_group_configs if config else [])
    ]
    alive = [Nodes(n["Resources"].get("CPU", 0), n["Resources"].get("GPU", 0)) for n in ray.nodes() if n["Alive"]]
    kinds = {(group.cpus, group.gpus) for group in groups}
    return groups + [node for node in alive if (node.cpus, node.gpus) not in kinds]


def plan(workers: int, cpus: int | None, gpus: float | None, nodes: Sequence[Nodes], copies: int = 1) -> Demand:
    """Fill in what was left open, leaving room for up to `copies` such groups, or refuse what can never fit."""
    total_cpus, total_gpus = (sum(getattr(kind, what) * kind.count for kind in nodes) for what in ("cpus", "gpus"))
    gpus = float(total_gpus > 0) if gpus is None else gpus
    least = Demand(workers, cpus or 1, gpus)
    if least.room(nodes) < workers:
        short_of_gpus = workers * gpus > total_gpus
        fix = "lower workers, or set gpus_per_worker=0" if short_of_gpus else "lower workers or cpus_per_worker"
        raise UserError(
            f"workers={workers} with gpus_per_worker={gpus:g} and cpus_per_worker={least.cpus} can never start: the "
            f"cluster has at most {total_gpus:g} GPUs and {total_cpus:g} CPUs, which is room for {least.room(nodes)}. "
            f"Add nodes, or {fix}."
        )
    if cpus:
        return least
    # A GPU worker takes no more than its share of a node, so that the node's other GPUs stay usable.
    wanted = least.room(nodes) if gpus else min(least.room(nodes), workers * copies)
    shares = (Demand(workers, count, gpus) for count in range(MOST_CPUS_PER_WORKER, 0, -1))
    return next(demand for demand in shares if demand.room(nodes) >= wanted)


def plan_run(settings: RunSettings, copies: int = 1) -> Demand:
    return plan(settings.workers, settings.cpus_per_worker, settings.gpus_per_worker, supply(), copies)


def _visible(paths: Mapping[str, Location]) -> list[str]:
    return [key for key, location in paths.items() if location.exists()]


def check_storage(out: Location, inputs: Mapping[str, Location]) -> None:
    """Refuse an `out` that would vanish with the job, and local paths that some node cannot see."""
    import ray

    if private_folder():
        return
    if out.is_local and "/runtime_resources/" in out.path:
        raise UserError(
            f"out={out} lies in Ray's temporary copy of the job's working directory, and would be lost. "
            "Give an s3:// URI, or an absolute path on a disk that every node shares."
        )
    # Ray itself hands the job's working directory to every node.
    paths = {key: place for key, place in inputs.items() if place.is_local and "/runtime_resources/" not in place.path}
    probe = out / f".probe-{uuid.uuid4().hex}.partial"
    probe.write(b"")
    try:
        paths |= {"out": probe} if out.is_local else {}
        here = ray.get_runtime_context().get_node_id()
        others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here] if paths else []
        look = ray.remote(num_cpus=0)(_visible)
        asked = [look.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(paths) for node in others]
        for node, seen in zip(others, ray.get(asked), strict=True):
            for key in paths.keys() - set(seen):
                raise UserError(not_shared(key, out if key == "out" else paths[key], node["NodeManagerAddress"]))
    finally:
        probe.delete()


def not_shared(key: str, place: Location, node: str) -> str:
    return f"{key}={place} is not visible on the node {node}. Use an s3:// URI, or a disk that every node shares."


def run_inputs(settings: RunSettings) -> dict[str, Location]:
    """The files and folders that a run's workers read."""
    classifier = getattr(settings, "classifier", None)
    named = {"data": settings.data, "autoencoder": getattr(settings, "autoencoder", None)}
    named |= {"classifier": classifier.path, "classifier.weights": classifier.weights} if classifier else {}
    places = {key: Location.of(value) for key, value in named.items() if value}
    return {key: place for key, place in places.items() if place.exists()}
