"""What a worker does only on a GPU: check the card, plan its memory, and recover from running out of it.

This module has never run on a GPU.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spikeline.pipeline.execution.gpu_memory import is_out_of_memory
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.runtime import gpu_devices
from spikeline.stages.runtime.gpu_devices import UnusableGpuError


@contextmanager
def check_gpu_usable(host: str) -> Iterator[str]:
    """Yield the name of this process's GPU. Any failure of torch inside the context becomes `UnusableGpuError`."""
    gpu = next(iter(gpu_devices.list_gpus()), None)
    name = gpu.name if gpu else "cuda"
    prefix = f"the GPU on {host} ({name}) is not usable"
    try:
        if gpu and gpu.problem:
            raise UnusableGpuError(gpu.problem)
        yield name
    except UnusableGpuError as error:
        raise UnusableGpuError(f"{prefix}: {error}") from None
    except (RuntimeError, FloatingPointError, AssertionError) as error:  # torch asserts that it has CUDA
        from spikeline.stages.kernels.verification import summarize_error

        cause = summarize_error(error) if gpu else "Ray lists a GPU there, but torch finds none"
        raise UnusableGpuError(f"{prefix}: {cause}") from error


def describe_self_tests(gpu_name: str, networks: dict[str, NetworkStage]) -> dict[str, object]:
    """Return the self-tests' duration and, as "notice", what plain torch replaces in the loaded `networks`."""
    from spikeline.stages.learned.self_test import describe_failures

    description: dict[str, object] = {"self_test_seconds": sum(n.get_self_test_seconds() for n in networks.values())}
    if failures := describe_failures(networks):
        description["notice"] = f"{gpu_name}: {failures}"
    return description


def retry_with_less_memory[Result](stage: NetworkStage, invoke: Callable[[], Result]) -> Result:
    """Call `invoke`. While the GPU runs out of memory, as when another program takes some, make `stage` use less."""
    while True:
        try:
            return invoke()
        except RuntimeError as error:
            if not (is_out_of_memory(error) and stage.reduce_gpu_memory()):
                raise
        gc.collect()  # the failed attempt's tensors are in reference cycles with its traceback
