"""SIGTERM, by which Kubernetes and Slurm stop a job. Training saves a checkpoint, and all else stops at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

requested = threading.Event()
_deferring: list[None] = []


class Terminated(KeyboardInterrupt):
    """It unwinds as Ctrl-C does."""


@contextmanager
def on_sigterm() -> Iterator[None]:
    """Raise Terminated on the signal, unless that is deferred."""

    def handle(*_: Any) -> None:
        first = not requested.is_set()
        requested.set()
        if first and not is_deferred():
            raise Terminated

    with keeping_handler():
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handle)
        try:
            yield
        except Exception:
            check()  # Slurm signals every process of a job, so any part may have failed for that reason.
            raise
        finally:
            requested.clear()


@contextmanager
def keeping_handler() -> Iterator[None]:
    """Put this process's handler back after code that sets its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def deferred() -> Iterator[None]:
    """The block watches `requested` by itself, and raises Terminated when it has saved its work."""
    _deferring.append(None)
    try:
        yield
    finally:
        _deferring.pop()
    if not is_deferred() and threading.current_thread() is threading.main_thread():
        check()  # The request came after the block's last look.


def is_deferred() -> bool:
    return bool(_deferring)


def check() -> None:
    if requested.is_set():
        raise Terminated
