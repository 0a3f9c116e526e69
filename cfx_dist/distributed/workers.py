"""Runs a function on a group of Ray Train workers that are replaced when they are lost."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, UserCallback
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup

from cfx_dist import console, shutdown
from cfx_dist.distributed.cluster import private_folder, state_folder
from cfx_dist.distributed.failures import lack_of_memory, lasting_failure
from cfx_dist.distributed.mailbox import Mailbox
from cfx_dist.distributed.places import shared
from cfx_dist.distributed.resources import PATIENCE_SECONDS, WAITING, Demand
from cfx_dist.errors import UserError, WorkerError
from cfx_dist.gpu import ON_CPUS, torch_device
from cfx_dist.storage import Location

if TYPE_CHECKING:  # Train's controller imports this module, and starts seconds sooner without torch.
    from cfx_dist.training.world import World

Value = TypeVar("Value")

JOIN_SECONDS = 120
ABORT_SECONDS = 10
CHECKPOINT_SECONDS = 20  # after SIGTERM. Kubernetes and Slurm kill a job 30 seconds after sending it.
_INTERFACE = (
    "If a node has several network interfaces, name the one that joins the nodes, such as eth0, in NCCL_SOCKET_IFNAME "
    "and GLOO_SOCKET_IFNAME on each. Firewalls must let the nodes reach each other on every port."
)


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see its peers on the same node


class _BackendConfig(BackendConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend


class _Trainer(DataParallelTrainer):
    """Calls `watch` while it waits, and ends its workers if that raises. Ray's own turns Ctrl-C into status 0."""

    watch: Callable[[], None]

    def _initialize_and_run_controller(self, callbacks: list[Any], **arguments: Any) -> Any:  # type: ignore[override]
        context = ray.get_runtime_context()
        if context.get_actor_id() is None:  # A driver's placement groups end with it.
            callbacks = [each for each in callbacks if not isinstance(each, PlacementGroupCleanerCallback)]
        controller: Any = ray.remote(
            num_cpus=0,
            label_selector={"ray.io/node-id": context.get_node_id()},
            runtime_env={"env_vars": get_env_vars_to_propagate()},
        )(TrainController).remote(callbacks=callbacks, **arguments)
        try:
            running = controller.run.remote()
            while not ray.wait([running], timeout=0.25)[0]:
                self.watch()
            self.watch()
            ray.get(running)
            return ray.get(controller.get_result.remote())
        finally:
            with suppress(ray.exceptions.RayError):
                ray.get(controller.abort.remote(), timeout=ABORT_SECONDS)
            ray.kill(controller)


def placement_groups(*states: str) -> list[Any]:
    """Those of this job that are in one of `states`."""
    job, table = ray.get_runtime_context().get_job_id(), ray.util.placement_group_table()
    ids = [key for key, group in table.items() if key.endswith(job) and group["state"] in states]
    return [PlacementGroup(ray.PlacementGroupID.from_hex(key)) for key in ids]


def _join(gpus: float) -> "World":
    """This worker's device, and its place in torch's process group."""
    import torch
    from ray.train._internal.utils import get_address_and_port
    from ray.train.collective import broadcast_from_rank_zero
    from ray.train.torch import get_device
    from ray.train.torch.config import _setup_torch_process_group

    from cfx_dist.training.world import World

    context, index = ray.train.get_context(), (get_device().index or 0) if gpus else 0
    world = World(torch_device(gpus > 0, ON_CPUS, index), context.get_world_rank(), context.get_world_size())
    if world.size > 1:
        # On one machine the workers meet through a file: torch's TCP store listens on every network interface.
        scratch = private_folder()
        own = (scratch / uuid.uuid4().hex).as_uri() if scratch else tcp_address(*get_address_and_port())
        address = broadcast_from_rank_zero(own)
        backend = "nccl" if gpus == 1 else "gloo"  # NCCL refuses workers that share a GPU

        def meet() -> None:
            if world.on_gpu:
                torch.cuda.set_device(world.device)  # Each thread has a current GPU of its own.
            _setup_torch_process_group(backend, world.rank, world.size, address)
            world.total(torch.ones((), device=world.device)).item()

        meet_in_time(meet)
    return world


def tcp_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def meet_in_time(meet: Callable[[], None], seconds: float = JOIN_SECONDS) -> None:
    """Workers that cannot reach each other would otherwise wait in silence for half an hour, on every attempt."""
    met: Future[None] = Future()

    def attempt() -> None:
        try:
            meet()
            met.set_result(None)
        except Exception as error:  # Ray tries again, since the cause may be a worker that was lost meanwhile.
            met.set_exception(RuntimeError(f"The workers could not connect: {error}\n{_INTERFACE}"))

    threading.Thread(target=attempt, daemon=True).start()
    try:
        met.result(seconds)
    except TimeoutError:
        raise UserError(f"The workers could not reach each other within {seconds:g} seconds. {_INTERFACE}") from None


class _MemoryWatch(UserCallback):
    """A worker that Ray kills cannot say why, and its replacement would need as much memory."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for failure in filter(None, map(lack_of_memory, worker_exceptions.values())):
            self.mailbox.post(failure)


class _Started:
    """The letter with which each new group of workers begins."""


@dataclass
class _Returned:
    value: Any


class _Watcher:
    """Acts on the workers' letters."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox, self.heard = mailbox, time.monotonic()
        self.started = False
        self.deadline = math.inf
        self.value: Any = None
        self.notices: set[console.Notice] = set()

    def __call__(self) -> None:
        for letter in self.mailbox.drain():
            self.heard = time.monotonic()
            if isinstance(letter, BaseException):
                raise letter
            if isinstance(letter, _Returned):
                self.value = letter.value
            elif isinstance(letter, _Started):
                if self.started:
                    console.say("A worker was lost. New workers take over.")
                self.started = True
            elif not isinstance(letter, console.Notice):
                console.emit(letter)
            elif letter not in self.notices:  # Every worker may have sent it.
                self.notices.add(letter)
                console.emit(letter)
        if shutdown.requested.is_set():
            self.mailbox.ask_to_stop()
            self.deadline = min(self.deadline, time.monotonic() + CHECKPOINT_SECONDS * self.started)
            if time.monotonic() >= self.deadline:
                raise shutdown.Terminated
        if time.monotonic() - self.heard > PATIENCE_SECONDS:
            self.heard = time.monotonic()
            if placement_groups("PENDING", "RESCHEDULING"):
                console.say(WAITING)


@contextmanager
def _listening(mailbox: Mailbox) -> Iterator[None]:
    """Pass the driver's SIGTERM on to the leading worker's loop or, where no loop would save, answer it at once."""
    ended = threading.Event()

    def listen() -> None:
        with suppress(ray.exceptions.RayError):
            while not ended.wait(0.5):
                if mailbox.should_stop():
                    shutdown.requested.set()
                    if not shutdown.is_deferred():
                        mailbox.post(shutdown.Terminated())

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def on_workers(work: Callable[["World"], Value], demand: Demand, out: Location, max_failures: int) -> Value:
    """What `work` returns on the leading worker. After a loss it starts over, so it must resume by itself."""
    with shared(out) as sees_out:
        return on_checked_workers(work, demand, sees_out, max_failures)


def on_checked_workers(
    work: Callable[["World"], Value], demand: Demand, check: Callable[[], None], max_failures: int
) -> Value:
    """Like `on_workers`. Each worker calls `check` first."""
    with closing(Mailbox()) as mailbox:

        def worker() -> None:
            try:
                check()
                world = _join(demand.gpus)

                def post(letter: object) -> None:
                    if world.leads or isinstance(letter, console.Notice):
                        mailbox.post(letter)

                post(_Started())
                with console.redirected(post), _listening(mailbox) if world.leads else nullcontext():
                    post(_Returned(work(world)))
            except shutdown.Terminated as stopped:
                mailbox.post(stopped)
            except Exception as error:
                if (failure := lasting_failure(error)) is None:
                    raise  # for Ray to start new workers
                mailbox.post(failure)

        resources = {"CPU": demand.cpus, "GPU": demand.gpus}
        trainer = _Trainer(
            worker,
            backend_config=_BackendConfig(),
            scaling_config=ScalingConfig(
                num_workers=demand.workers, use_gpu=demand.gpus > 0, resources_per_worker=resources
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex[:12],
                storage_path=state_folder(),
                failure_config=FailureConfig(max_failures=max_failures),
                callbacks=[_MemoryWatch(mailbox)],  # type: ignore[list-item]
            ),
        )
        trainer.watch = watcher = _Watcher(mailbox)
        try:
            with shutdown.deferred():
                trainer.fit()
        except (TrainingFailedError, ray.exceptions.RayActorError) as error:
            raise WorkerError(
                f"The workers kept failing (max_failures={max_failures}). The same command goes on from the last "
                f"checkpoint. The last failure:\n{error}"
            ) from None
        return watcher.value
