"""Joins the user's Ray cluster, or starts a private one that talks to no other host and is gone afterwards."""

import logging
import os
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from sys import modules, platform

from cfx_dist.errors import UserError

OBJECT_STORE_BYTES = 200_000_000  # images never pass through it

_QUIET = {
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "ORT_DISABLE_TELEMETRY": "1",
}
_LOOPBACK = "lo" if platform == "linux" else "lo0"
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
}
_SCRATCH = "CFX_PRIVATE_RAY"
# What a worker needs in order to open the same URIs as its driver.
_STORAGE = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")


def available() -> bool:
    """Whether the user has a cluster: `RAY_ADDRESS` is set, as it is inside a Ray job, or Ray is already running."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local") or (
        "ray" in modules and modules["ray"].is_initialized()
    )


def private_folder() -> Path | None:
    """The scratch folder of the private Ray that this process belongs to, if it does."""
    return Path(os.environ[_SCRATCH]) if _SCRATCH in os.environ else None


@contextmanager
def connected() -> Iterator[None]:
    if "ray" in modules and modules["ray"].is_initialized():
        yield
        return
    with environment(_QUIET), _joined() if available() else _private():
        yield


@contextmanager
def _joined() -> Iterator[None]:
    import ray

    address = os.environ["RAY_ADDRESS"]
    if address.startswith(("http://", "https://", "ray://")):
        raise UserError(
            f"RAY_ADDRESS={address} is for submitting jobs. Run `ray job submit -- cfx …`, or unset it to work here."
        )
    shared = (
        {} if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else {k: os.environ[k] for k in _STORAGE if k in os.environ}
    )
    try:
        _init(address, runtime_env={"env_vars": shared} if shared else None)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"RAY_ADDRESS={address}: {reason} Check the address and RAY_AUTH_TOKEN.") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private() -> Iterator[None]:
    # Ray's sockets live below this folder, and their paths may not be longer than 107 bytes.
    scratch = tempfile.mkdtemp(prefix="cfx", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")
    home = str(Path.home())
    # Without this file in its HOME, a Ray head asks three cloud metadata addresses where it runs.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    own = {_SCRATCH: scratch, "RAY_TMPDIR": scratch, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _token()}
    with environment(_PRIVATE | own):
        import ray

        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before the variable was set
        try:
            with environment({"HOME": scratch}):
                _init(
                    "local",
                    runtime_env={"env_vars": {"HOME": home}},
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                )
            yield
        finally:
            ray.shutdown()
            _end_stragglers(scratch)
            shutil.rmtree(scratch, ignore_errors=True)


@cache
def _token() -> str:
    """Ray keeps the first token that a process sees."""
    return os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


def _init(address: str, **options: object) -> None:
    import ray

    with warnings.catch_warnings(action="ignore"):
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)  # type: ignore[arg-type]


def _end_stragglers(scratch: str) -> None:
    """Workers outlive `ray.shutdown` for a moment. Ours are those that inherited this scratch folder's name."""
    import psutil

    ours = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(_SCRATCH) == scratch:
                process.kill()
                ours.append(process)
    psutil.wait_procs(ours, timeout=1)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
