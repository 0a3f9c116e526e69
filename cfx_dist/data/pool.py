"""Jobs on every core of this machine."""

import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, wait
from contextlib import contextmanager
from itertools import islice
from typing import Any

from cfx_dist.errors import UserError

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""Yields the function's result for each job, in any order."""

IDLE_SECONDS = 10  # after which a worker whose parent was killed ends by itself


@contextmanager
def local_pool() -> Iterator[Mapper]:
    """loky's workers do not import the caller's script, so that needs no `__main__` guard."""
    from joblib.externals import loky

    pools: list[Any] = []

    def mapper(function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
        waiting = iter(jobs)
        first = list(islice(waiting, 2 * loky.cpu_count()))
        workers = min(len(first), loky.cpu_count())
        if workers <= 1:
            yield from map(function, first)
            yield from map(function, waiting)
            return
        if not pools:
            options = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
            one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            pools.append(loky.ProcessPoolExecutor(workers, timeout=IDLE_SECONDS, env=one_thread, **options))
        running = {pools[0].submit(function, job) for job in first}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            running |= {pools[0].submit(function, job) for job in islice(waiting, len(done))}
            yield from (future.result() for future in done)

    try:
        yield mapper
    except BrokenExecutor:
        raise UserError(
            "A packing process died, probably for lack of memory. Run the same command again to go on; "
            "LOKY_MAX_CPU_COUNT=2 in the environment makes it use fewer processes."
        ) from None
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)
