"""Runs a function on a group of Ray Train workers that are replaced when they are lost."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import ray.train.torch
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch import config as torch_backend

from cfx_dist import console
from cfx_dist.distributed.cluster import private_folder
from cfx_dist.distributed.mailbox import Mailbox
from cfx_dist.distributed.resources import Demand, not_shared
from cfx_dist.errors import UserError, WorkersLostError
from cfx_dist.storage import Location
from cfx_dist.training.world import World

Value = TypeVar("Value")


class _FileBackend(torch_backend._TorchBackend):
    """Workers on one machine meet through a file: torch's TCP store would listen on every network interface."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        options = {
            "backend": "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo",
            "world_size": len(worker_group),
            "init_method": f"file://{backend_config.folder}/{uuid.uuid4().hex}",
        }
        worker_group.execute(torch_backend._set_torch_distributed_env_vars)
        join = torch_backend._setup_torch_process_group
        ray.get([worker_group.execute_single_async(r, join, world_rank=r, **options) for r in range(len(worker_group))])


@dataclass
class _FileConfig(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


def on_workers(work: Callable[[World], Value], demand: Demand, out: Location, max_failures: int) -> Value:
    """What `work` returns on the leading worker. After a loss it starts over, so it must resume by itself."""
    mailbox, scratch = Mailbox(), private_folder()
    state = (Location.of(scratch) if scratch else out) / f".ray-{uuid.uuid4().hex[:8]}"
    filesystem, path = state.arrow

    def worker() -> None:
        if mailbox.get("problem"):
            return  # Ray retries every failure, but a user's mistake would only recur.
        context = ray.train.get_context()
        world = World(ray.train.torch.get_device(), context.get_world_rank(), context.get_world_size())
        try:
            if not scratch and not state.exists():
                raise UserError(not_shared("out", out, ray.util.get_node_ip_address()))
            with console.redirected(mailbox.post if world.leads else lambda _: None):
                value = work(world)
        except UserError as error:
            mailbox.put("problem", str(error))
            if world.size > 1:
                raise  # which frees the ranks that wait for this one
        else:
            if world.leads:
                mailbox.put("value", value)

    def fit() -> None:
        resources = {"CPU": demand.cpus, "GPU": demand.gpus}
        TorchTrainer(
            worker,
            torch_config=_FileConfig(folder=str(scratch)) if scratch else None,
            scaling_config=ScalingConfig(
                num_workers=demand.workers, use_gpu=demand.gpus > 0, resources_per_worker=resources
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex[:12],
                storage_path=path,
                storage_filesystem=filesystem,
                failure_config=FailureConfig(max_failures=max_failures),
            ),
        ).fit()

    try:
        try:
            mailbox.relay_during(fit)
        except TrainingFailedError as error:
            if not mailbox.get("problem"):
                raise WorkersLostError(
                    f"The workers failed {max_failures + 1} times. The last failure:\n{error}"
                ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write {state}: {error}. Free some space, then run the same command again."
            ) from None
        if problem := mailbox.get("problem"):
            raise UserError(problem)
        return mailbox.get("value")
    finally:
        mailbox.close()
        with suppress(UserError):
            state.delete()
