"""Whether this machine has a GPU, and whether it works. Imports torch only to try one."""

import ctypes
import warnings
from typing import TYPE_CHECKING, Any

from cfx_dist import console
from cfx_dist.errors import UserError, first_line

if TYPE_CHECKING:
    import torch

REQUIREMENT = "CUDA 13 needs compute capability 7.5 or later (T4, RTX 20) and NVIDIA's driver 580 or later."
ON_CPUS = "Set gpus_per_worker=0 to use the CPU."
_CAPABILITY = (75, 76)  # the driver's numbers for a card's major and minor compute capability


def _driver() -> Any:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def gpu_present() -> bool:
    """Whether NVIDIA's driver shows this process a GPU, however old either of them is."""
    driver, count = _driver(), ctypes.c_int(0)
    return driver is not None and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def describe_gpu(index: int = 0) -> str:
    driver, name = _driver(), ctypes.create_string_buffer(256)
    if driver is None or driver.cuDeviceGetName(name, len(name), index):
        return f"GPU {index} (which NVIDIA's driver does not show)"
    major, minor, version = ctypes.c_int(0), ctypes.c_int(0), ctypes.c_int(0)
    for value, attribute in zip((major, minor), _CAPABILITY, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, index)
    driver.cuDriverGetVersion(ctypes.byref(version))
    cuda = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return f"{name.value.decode()} (compute capability {major.value}.{minor.value}, driver for CUDA {cuda})"


def unusable(library: str, index: int, error: Exception) -> str:
    return f"{library} cannot use {describe_gpu(index)}: {first_line(error)} {REQUIREMENT}"


def torch_problem(index: int = 0) -> str | None:
    """Why torch cannot compute on a GPU. It counts cards for which it has no kernels, so one has to be run."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 1, 3, 3, device=torch.device("cuda", index))
            torch.nn.functional.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError) as error:  # the second is from a build without CUDA
        return unusable("PyTorch", index, error)
    return None


def accept_gpu(problem: str | None, asked: object, fix: str) -> bool:
    """A GPU with a `problem` is an error if it was `asked` for, and is otherwise passed over with a warning."""
    if problem and asked:
        raise UserError(f"{problem} {fix}")
    if problem:
        console.warn(f"{problem} Running on the CPU.")
    return not problem


def torch_device(gpu: bool | None, fix: str, index: int = 0) -> torch.device:
    """The device to compute on. `gpu` says whether one was asked for; with None, one that works is used."""
    import torch

    wanted = gpu or (gpu is None and (torch.cuda.is_available() or gpu_present()))
    if not wanted or not accept_gpu(torch_problem(index), gpu, fix):
        return torch.device("cpu")
    torch.cuda.set_device(index)
    # Scores and the check of an export need real float32, and TF32 keeps 10 bits of its 23.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return torch.device("cuda", index)
