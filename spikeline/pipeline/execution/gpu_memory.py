"""Fits a worker's networks into the free memory of its GPU. It has never run on a GPU."""

from __future__ import annotations

import gc
import re
from collections.abc import Collection
from dataclasses import dataclass

from spikeline.core.units import format_bytes
from spikeline.parameters import format_parameter
from spikeline.pipeline.planning.tasks import MAX_TASKS_PER_WORKER, ChunkShape
from spikeline.stages.learned.base import CUDA_GRAPH_KERNEL_NAME, MAX_BATCH_SIZE, NetworkStage
from spikeline.stages.runtime.gpu_devices import UnusableGpuError

USABLE_FRACTION = 0.8  # of the free memory; the rest is for fragmentation, and for cuDNN's code and workspaces
# For each pixel of each image in a chunk: the stages' stored outputs, and the current output in float32.
CHUNK_BYTES_PER_PIXEL = 20
MIN_NETWORK_BYTES = 250_000_000  # covers the temporaries of the plain torch intervals, in case their kernel is disabled


@dataclass(frozen=True)
class GpuMemoryPlan:
    """`overlap` lets networks run concurrently and keep CUDA graphs, so that their memory adds up."""

    batch_size: int
    overlap: bool

    def apply_to(self, stage: NetworkStage) -> NetworkStage:
        """Return a copy of `stage` with its parameters lowered to this plan."""
        disabled_kernels = (*stage.disabled_kernels, *([] if self.overlap else [CUDA_GRAPH_KERNEL_NAME]))
        batch_size = min(stage.batch_size, self.batch_size)
        return stage.model_copy(update={"batch_size": batch_size, "disabled_kernels": disabled_kernels})


def plan_gpu_memory(stages: Collection[NetworkStage], shapes: Collection[ChunkShape], free_bytes: int) -> GpuMemoryPlan:
    """Return the fastest plan that fits.

    Args:
        stages: The worker's networks.
        shapes: Of the chunks of every recording in the run.
        free_bytes: The GPU memory that this worker may allocate.

    Raises:
        UnusableGpuError: Not even one image at a time fits.
    """
    batch_sizes = (MAX_BATCH_SIZE >> shift for shift in range(MAX_BATCH_SIZE.bit_length()))
    for plan in (*(GpuMemoryPlan(size, overlap=True) for size in batch_sizes), GpuMemoryPlan(1, overlap=False)):
        needed_bytes = max((_estimate_bytes(stages, shape, plan) for shape in shapes), default=0) / USABLE_FRACTION
        if needed_bytes <= free_bytes:
            return plan
    raise UnusableGpuError(
        f"it has {format_bytes(free_bytes)} of memory free, and the run needs about {format_bytes(needed_bytes)}"
    )


def measure_free_bytes(gpu_fraction: float) -> int:
    """Return the GPU memory that a worker with `gpu_fraction` of a GPU may allocate. Ray does not enforce it."""
    import torch

    if torch.cuda.memory_allocated():
        gc.collect()  # the stages of an earlier run are in reference cycles
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()  # by an earlier run in this process
    return int(min(free_bytes + cached_bytes, gpu_fraction * total_bytes))


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether torch's allocator, CUDA, Triton, cuBLAS or cuDNN raised `error` for lack of GPU memory."""
    pattern = r"CUDA.*out of memory|CU\w+_ALLOC(ATION)?_FAILED"
    return isinstance(error, RuntimeError) and re.search(pattern, str(error)) is not None


def describe_out_of_memory() -> str:
    """Return the message for a GPU that has run out of memory."""
    return (
        "the GPU ran out of memory. What is committed is kept: free some GPU memory, "
        f"or add {format_parameter('device', 'cpu')}, and the same command resumes"
    )


def _estimate_bytes(stages: Collection[NetworkStage], shape: ChunkShape, plan: GpuMemoryPlan) -> int:
    network_bytes = [
        max(stage.estimate_gpu_bytes(shape.pixel_count, plan.batch_size), MIN_NETWORK_BYTES) for stage in stages
    ]
    spike_bits = 2 * shape.input_readout_count  # with a padded or reversed copy
    chunk_bytes = shape.pixel_count * (shape.image_count * CHUNK_BYTES_PER_PIXEL + spike_bits // 8)
    return sum(network_bytes) + MAX_TASKS_PER_WORKER * chunk_bytes if plan.overlap else max(network_bytes) + chunk_bytes
