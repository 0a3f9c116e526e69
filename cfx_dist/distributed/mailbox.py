"""Carries progress, a user's error and a result from workers to their driver, without Ray's own chatter."""

import pickle
from typing import Any

import ray


class _Letters:
    def __init__(self) -> None:
        self.letters: list[bytes] = []
        self.stopping = False

    def should_stop(self, now: bool = False) -> bool:
        self.stopping |= now
        return self.stopping

    def post(self, letter: bytes) -> None:
        self.letters.append(letter)

    def drain(self) -> list[bytes]:
        letters, self.letters = self.letters, []
        return letters


class Mailbox:
    """Lives on the driver's node. Letters stay sealed on the way, so that its process imports nothing for them."""

    def __init__(self) -> None:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self.actor: Any = ray.remote(_Letters).options(num_cpus=0, label_selector=here).remote()

    def post(self, letter: object) -> None:
        ray.get(self.actor.post.remote(pickle.dumps(letter)))

    def drain(self) -> list[Any]:
        return [pickle.loads(letter) for letter in ray.get(self.actor.drain.remote())]

    def ask_to_stop(self) -> None:
        self.actor.should_stop.remote(True)

    def should_stop(self) -> bool:
        return ray.get(self.actor.should_stop.remote())

    def close(self) -> None:
        ray.kill(self.actor)
