"""Rejects a simulation whose frames are too large for the available memory, before anything is allocated."""

from __future__ import annotations

import resource

import psutil
import torch

from spikeline.core.units import format_bytes
from spikeline.errors import ResourceError
from spikeline.parameters import format_parameter


def check_memory(size: tuple[int, int], bytes_per_pixel: int, device: str, memory_limit: float) -> None:
    """Raise `ResourceError` if a simulation cannot fit in memory. The CUDA branch has never run on a GPU.

    Args:
        size: The frame's width and height.
        bytes_per_pixel: The simulation's peak memory use.
        device: "cpu" or "cuda".
        memory_limit: A limit on the host's memory in bytes, such as a container's, or infinity.
    """
    width, height = size
    required_bytes = width * height * bytes_per_pixel
    if device == "cuda":
        limits: dict[str, float] = {"the GPU has": torch.cuda.get_device_properties(device).total_memory}
    else:
        limits = {"the machine has": psutil.virtual_memory().total, "the cgroup's limit is": memory_limit}
        address_space_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space_limit != resource.RLIM_INFINITY:
            mapped_bytes = psutil.Process().memory_info().vms
            limits["the address-space limit leaves"] = max(0, address_space_limit - mapped_bytes)
    description = min(limits, key=limits.__getitem__)
    if required_bytes > limits[description]:
        raise ResourceError(
            f"simulating {width}x{height} frames needs about {format_bytes(required_bytes)} of memory, and "
            f"{description} {format_bytes(int(limits[description]))}; lower {format_parameter('size')}"
        )
