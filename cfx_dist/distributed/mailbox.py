"""Carries progress, a user's error and a result from workers to their driver, without Ray's own chatter."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import ray

from cfx_dist import console
from cfx_dist.console import Event

Value = TypeVar("Value")

PATIENCE_SECONDS = 60


class _Mailbox:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.notes: dict[str, Any] = {}

    def post(self, event: Event) -> None:
        self.events.append(event)

    def drain(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def put(self, key: str, value: Any) -> None:
        self.notes.setdefault(key, value)

    def get(self, key: str) -> Any:
        return self.notes.get(key)


class Mailbox:
    """Lives on the driver's node. Once it is closed, every use of it raises, which ends any worker that is left."""

    def __init__(self) -> None:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self.actor: Any = ray.remote(_Mailbox).options(num_cpus=0, label_selector=here).remote()

    def post(self, event: Event) -> None:
        ray.get(self.actor.post.remote(event))

    def put(self, key: str, value: Any) -> None:
        """The first value under a key stays."""
        ray.get(self.actor.put.remote(key, value))

    def get(self, key: str) -> Any:
        return ray.get(self.actor.get.remote(key))

    def close(self) -> None:
        ray.kill(self.actor)

    def relay_during(self, work: Callable[[], Value]) -> Value:
        """Show what arrives while `work` runs on a thread. There, Ray cannot turn Ctrl-C into an exit status of 0."""
        outcome: Future[Value] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        began: float | None = time.monotonic()
        while True:
            done = wait([outcome], timeout=0.25).done
            for event in ray.get(self.actor.drain.remote()):
                console.emit(event)
                began = None
            if done:
                return outcome.result()
            if began and time.monotonic() - began > PATIENCE_SECONDS:
                console.say(
                    "Waiting for the cluster to start nodes or to free some. `ray status` shows what is missing."
                )
                began = None
