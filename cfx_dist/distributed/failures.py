"""Tells an error that a worker would only meet again from one that new workers may escape."""

import re
import traceback

from cfx_dist.errors import UserError, WorkerError, first_line

_OUT_OF_MEMORY = re.compile(r"out of memory|low on memory|can't allocate memory|failed to allocate", re.IGNORECASE)
_OF_THE_CLUSTER = re.compile(
    r"gloo|nccl|could not connect|connection (reset|closed|refused)|uncorrectable|launch failure"
    r"|^torch\.distributed\.|^ray\.",
    re.IGNORECASE,
)


def lack_of_memory(error: Exception) -> UserError | None:
    """Also for a worker that Ray killed to save its node."""
    if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
        return None
    return UserError(
        f"A worker ran out of memory: {first_line(getattr(error, 'health_check_failure', error))} Lower cache_gb or "
        "workers, or start a new run with a lower batch_size or test_images."
    )


def lasting_failure(error: Exception) -> Exception | None:
    """What to tell the user, or None if another worker, a link or the hardware seems to be at fault."""
    if isinstance(error, UserError):
        return error
    if failure := lack_of_memory(error):
        return failure
    if _OF_THE_CLUSTER.search(f"{type(error).__module__}.{type(error).__name__}: {error}"):
        return None
    return WorkerError("A worker failed, and another attempt would too:\n" + "".join(traceback.format_exception(error)))
