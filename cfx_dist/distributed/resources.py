"""What the cluster can ever supply, and each worker's share of it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from cfx_dist import compat, console
from cfx_dist.config.run import JobSettings
from cfx_dist.distributed.cluster import private_folder
from cfx_dist.errors import UserError
from cfx_dist.gpu import ON_CPUS, accept_gpu, torch_problem

MOST_CPUS_PER_WORKER = 16
PATIENCE_SECONDS = 60
WAITING = "Waiting for the cluster to start or free nodes. `ray status` shows what is missing."
HEAD = "node:__internal_head__"
POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class NodeGroup:
    """`count` machines of one kind."""

    cpus: float
    gpus: float
    count: int = 1


@dataclass(frozen=True)
class WorkerSpec:
    workers: int
    cpus: int
    gpus: float

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        return f"{self.workers} worker{'s' * (self.workers > 1)} with {self.cpus} CPU{'s' * (self.cpus > 1)}{gpus}"

    def max_workers(self, nodes: Sequence[NodeGroup]) -> int:
        """How many such workers fit."""
        # A fraction has to come from one GPU, so what is left of several does not add up.
        on_one = math.floor(1 / self.gpus + 1e-9) if self.gpus else 0
        each = [min(group.cpus // self.cpus, group.gpus * on_one if self.gpus else math.inf) for group in nodes]
        return int(sum(fit * group.count for fit, group in zip(each, nodes, strict=True)))


def cluster_capacity() -> list[NodeGroup]:
    """The most that an autoscaler may start or, without one, the nodes that are alive."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if private_folder():
        groups = []
    elif HEAD in alive[here]:
        groups = autoscaled()
    else:
        groups = ray.get(ray.remote(num_cpus=0, resources={HEAD: 0.001})(autoscaled).remote())
    kinds = {(group.cpus, group.gpus) for group in groups}
    others = [NodeGroup(node.get("CPU", 0), node.get("GPU", 0)) for node in alive.values()]
    return groups + [node for node in others if (node.cpus, node.gpus) not in kinds]


def autoscaled() -> list[NodeGroup]:
    """The node types in the autoscaler's configuration. Ray does not publish it, and only the head can read it."""
    launched = Path.home() / "ray_bootstrap_config.yaml"
    config = (yaml.safe_load(launched.read_text()) if launched.exists() else None) or {}
    if not config and "RAY_CLUSTER_NAME" in os.environ and POD_NAMESPACE.exists():
        config = compat.kuberay_autoscaling_config(POD_NAMESPACE.read_text().strip(), os.environ["RAY_CLUSTER_NAME"])
    groups = []
    for name, kind in config.get("available_node_types", {}).items():
        most = min(kind.get("max_workers", math.inf), config.get("max_workers", 2))  # the launcher's default
        resources = kind.get("resources", {})
        if count := most + (name == config.get("head_node_type")):
            groups.append(NodeGroup(resources.get("CPU", 1), resources.get("GPU", 0), count))
    return groups


def plan(workers: int, cpus: int | None, gpus: float | None, nodes: Sequence[NodeGroup], copies: int = 1) -> WorkerSpec:
    """Fill in what was left open, leaving room for up to `copies` such groups, or refuse what can never fit."""
    total_cpus, total_gpus = (sum(getattr(kind, what) * kind.count for kind in nodes) for what in ("cpus", "gpus"))
    gpus = float(total_gpus > 0) if gpus is None else gpus
    least = WorkerSpec(workers, cpus or 1, gpus)
    if least.max_workers(nodes) < workers:
        short_of_gpus = workers * gpus > total_gpus
        raise UserError(
            f"workers={workers} with {gpus:g} GPU and {least.cpus} CPU each can never start: the cluster has at most "
            f"{total_gpus:.0f} GPUs and {total_cpus:.0f} CPUs, which is room for {least.max_workers(nodes)}. "
            f"Add nodes, or lower workers or {'gpus' if short_of_gpus else 'cpus'}_per_worker."
        )
    if cpus:
        return least
    # A GPU worker takes no more than its share of a node, so that the node's other GPUs stay usable.
    wanted = least.max_workers(nodes) if gpus else min(least.max_workers(nodes), workers * copies)
    shares = (WorkerSpec(workers, count, gpus) for count in range(MOST_CPUS_PER_WORKER, 0, -1))
    return next(spec for spec in shares if spec.max_workers(nodes) >= wanted)


def plan_run(settings: JobSettings, gpus: float | None, copies: int = 1) -> WorkerSpec:
    return plan(settings.workers, settings.cpus_per_worker, gpus, cluster_capacity(), copies)


def working_gpus(asked: float | None, problem: Callable[[], str | None] = torch_problem, fix: str = ON_CPUS) -> float:
    """The GPUs for each worker, once a task that holds as many has found no `problem`. Ray counts cards of any age."""
    import ray

    if not (gpus := plan(1, 1, asked, cluster_capacity()).gpus):
        return 0
    trial = ray.remote(num_cpus=0, num_gpus=gpus)(lambda: problem()).remote()
    try:
        while not ray.wait([trial], timeout=PATIENCE_SECONDS)[0]:
            console.say(WAITING)
        found = ray.get(trial)
    except ray.exceptions.RayError as error:
        found = f"The process that tried a GPU ended ({type(error).__name__})."
    except KeyboardInterrupt:
        ray.cancel(trial)  # Only here: cancelling a task just as it ends can crash Ray's driver.
        raise
    return gpus if accept_gpu(found, asked, fix) else 0
