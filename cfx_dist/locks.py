"""Keeps two commands from writing into one folder at once."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cfx_dist.errors import UserError
from cfx_dist.storage import LOCK, Location

RENEWAL_SECONDS = 3.0
MISSED_RENEWALS = 4


@contextmanager
def locked(out: Location) -> Iterator[Callable[[], None]]:
    """Hold `out`, or refuse if a living command does. A command that was killed holds nothing.

    It yields a check to call before a write that others rely on. On an object store, a command loses its lock if it
    is suspended, or if another took it in the same instant.
    """
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and a folder is needed. Choose a new or empty folder.")
    with _file_lock(out) if out.is_local else _lease(out) as confirm:
        yield confirm


def _in_use(out: Location) -> UserError:
    return UserError(f"Another command is writing to {out}. Wait for it or stop it, or choose another folder.")


@contextmanager
def _file_lock(out: Location) -> Iterator[Callable[[], None]]:
    from filelock import FileLock, Timeout

    file = (out / LOCK).local()
    new_folders = [folder for folder in file.parents if not folder.exists()]
    lock = FileLock(file, timeout=0)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise _in_use(out) from None
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}. Free some space or fix the access, and run it again.") from None
    try:
        if not file.exists():  # Its last holder removed it just now, so a third command could make and lock another.
            raise _in_use(out)
        yield lambda: None
    finally:
        with suppress(OSError):
            file.unlink()
            for folder in new_folders:  # A command that was refused leaves nothing behind.
                folder.rmdir()
        lock.release()


@contextmanager
def _lease(out: Location) -> Iterator[Callable[[], None]]:
    """An object store has no locks. The holder keeps rewriting a file, and one that stops changing is taken over."""
    file, holder, released = out / LOCK, uuid.uuid4().hex, threading.Event()

    def read() -> str:
        return file.read().decode(errors="replace") if file.exists() else ""

    def confirm() -> None:
        if not read().startswith(holder):
            raise UserError(f"Another command has taken over {out}. Let it finish, or choose another folder.")

    def renew() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with suppress(UserError):
                confirm()
                file.write(f"{holder} {time.time()}")

    if seen := read():
        for _ in range(2 * MISSED_RENEWALS):
            time.sleep(RENEWAL_SECONDS / 2)
            if read() != seen:
                raise _in_use(out)
    file.write(holder)
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield confirm
    finally:
        released.set()
        renewing.join()
        with suppress(UserError):
            confirm()
            file.delete()
