"""Starts ONNX Runtime sessions. Needs no torch."""

import ctypes
import os
from typing import Any, Literal

from cfx_dist import console
from cfx_dist.errors import UserError

Device = Literal["auto", "cpu", "cuda"]


def gpu_present() -> bool:
    """Whether NVIDIA's driver sees a GPU. ONNX Runtime lists its CUDA provider whether or not there is one."""
    count = ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_session(graph: bytes, device: Device, threads: int = 0) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    # Idle threads that spin would take the cores from a second session, and from decoding.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    wants_gpu = device != "cpu" and gpu_present()
    if wants_gpu:
        onnxruntime.preload_dlls()
        providers.insert(0, ("CUDAExecutionProvider", {"prefer_nhwc": "1"}))
    session = onnxruntime.InferenceSession(graph, options, providers=providers)
    if not on_gpu(session):
        # ONNX Runtime falls back to the CPU without raising.
        problem = "ONNX Runtime could not start its CUDA provider, which needs CUDA 13 and cuDNN 9"
        if device == "cuda":
            raise UserError(f"device=cuda: {problem if wants_gpu else 'this machine has no NVIDIA GPU'}. Use cpu.")
        if wants_gpu:
            console.say(f"{problem}. Running on the CPU.")
    return session


def on_gpu(session: Any) -> bool:
    return bool(session.get_providers()[0] == "CUDAExecutionProvider")
