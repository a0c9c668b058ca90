"""Lists the NVIDIA GPUs, and whether this build of torch can use each. It has never run on a GPU.

The driver is queried directly, because torch cannot name a GPU whose driver is too old. Without a GPU, torch is not
imported.
"""

from __future__ import annotations

import ctypes
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

from spikeline.errors import ResourceError
from spikeline.parameters import format_parameter

# From cuda.h.
CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE = 34, 100
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76


class UnusableGpuError(ResourceError):
    """A worker cannot compute on its GPU, and has written nothing. With `device="auto"`, the run uses the CPU."""


@dataclass(frozen=True)
class Gpu:
    """One GPU. `problem` is the reason that it cannot be used, or None if it can."""

    index: int
    name: str
    problem: str | None

    def describe(self) -> str:
        """Return one line with the index, the name and any problem."""
        return f"GPU {self.index} ({self.name}) " + (f"is not usable: {self.problem}" if self.problem else "is usable")


@cache
def list_gpus() -> tuple[Gpu, ...]:
    """Return the GPUs that this process sees, in CUDA's order. The usable ones come first."""
    driver = _load_driver()
    if driver is None or (status := driver.cuInit(0)) in (CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE):
        return ()
    if status:
        return (Gpu(0, "unknown model", f"the NVIDIA driver failed to initialize, with CUDA error {status}"),)
    gpus: list[Gpu] = []
    torch_problem = _find_torch_problem(_query_integer(driver.cuDriverGetVersion))
    for index in range(_query_integer(driver.cuDeviceGetCount)):
        handle, name = _query_integer(driver.cuDeviceGet, index), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), handle)
        major = _query_integer(driver.cuDeviceGetAttribute, COMPUTE_CAPABILITY_MAJOR, handle)
        minor = _query_integer(driver.cuDeviceGetAttribute, COMPUTE_CAPABILITY_MINOR, handle)
        problem = torch_problem or _find_architecture_problem(major, minor)
        if not problem and any(gpu.problem for gpu in gpus):  # torch and Ray take GPUs from index 0 upward
            problem = "it comes after an unusable GPU; remove that GPU from CUDA_VISIBLE_DEVICES"
        gpus.append(Gpu(index, name.value.decode(errors="replace"), problem))
    return tuple(gpus)


def count_usable_gpus() -> int:
    """Return how many GPUs torch can use. Their indices start at 0."""
    return sum(not gpu.problem for gpu in list_gpus())


def describe_unusable_gpus() -> str:
    """Return one line that names each unusable GPU and the cause, or "" if there is none."""
    return "; ".join(gpu.describe() for gpu in list_gpus() if gpu.problem)


def make_cuda_unavailable_error(problem: str = "") -> ResourceError:
    """Return the error for `device="cuda"` without a usable GPU. `problem` is the cause, if a GPU is present."""
    cause = problem or f"no CUDA GPU is available; use {format_parameter('device', 'cpu')} or auto"
    return ResourceError(f"{format_parameter('device', 'cuda')}: {cause}")


def _load_driver() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _query_integer(function: Any, *arguments: int) -> int:
    """Call a driver function whose first parameter is `int *`, and return that value."""
    value = ctypes.c_int()
    function(ctypes.pointer(value), *arguments)
    return value.value


def _find_torch_problem(driver_version: int) -> str | None:
    """Return the reason that torch cannot use CUDA, or None.

    `driver_version` is the newest CUDA version that the driver supports, as 1000 * major + 10 * minor.
    """
    import torch

    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if driver_version // 1000 < int(torch.version.cuda.partition(".")[0]):
        supported = f"{driver_version // 1000}.{driver_version % 1000 // 10}"
        return f"its driver supports CUDA {supported}, and torch needs CUDA {torch.version.cuda}; update the driver"
    first_lines = (str(warning.message).partition("\n")[0] for warning in caught_warnings)
    return " ".join(["torch cannot initialize CUDA.", *first_lines])


def _find_architecture_problem(major: int, minor: int) -> str | None:
    """Return the reason that torch has no code for compute capability `major`.`minor`, or None.

    Machine code (sm_XY) runs on later minor versions of its major version, and PTX (compute_XY) on any later version.
    """
    import torch

    architectures = torch.cuda.get_arch_list()
    for architecture in architectures:
        code_type, _, version = architecture.partition("_")
        built_capability = divmod(int(version.rstrip("af")), 10)
        if built_capability <= (major, minor) and (code_type == "compute" or built_capability[0] == major):
            return None
    return f"its compute capability is {major}.{minor}, and torch was built for {' '.join(architectures)}"
