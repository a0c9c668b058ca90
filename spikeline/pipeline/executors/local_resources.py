"""The cores, memory and GPUs of this machine. Torch is imported only if there is a GPU driver."""

from __future__ import annotations

import psutil

from spikeline.pipeline.executors import cgroups
from spikeline.pipeline.planning.placement import NodeResources
from spikeline.stages.runtime import gpu_devices, threads

DEFAULT_MEMORY_FRACTION = 0.75  # the default budget, of what the machine or container has


def get_local_resources(*, detect_gpus: bool) -> NodeResources:
    """Return what this process may use, within its cgroup's limits. Without `detect_gpus`, no GPU is counted."""
    memory_bytes = min(psutil.virtual_memory().total, cgroups.get_memory_limit())
    cpu_count = int(min(threads.get_cpu_count(), cgroups.get_cpu_limit()))
    return NodeResources(
        "local", cpu_count, _get_gpu_count() if detect_gpus else 0, int(DEFAULT_MEMORY_FRACTION * memory_bytes)
    )


def _get_gpu_count() -> int:
    return gpu_devices.count_usable_gpus()
