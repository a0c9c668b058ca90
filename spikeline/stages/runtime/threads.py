"""This process's thread count, and the thread pool that runs compiled kernels."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Protocol

_pool: ThreadPoolExecutor
_thread_count = 0

# Held during a CUDA graph capture, and by stages that could invalidate one by synchronizing the device or by
# generating random numbers.
gpu_lock = threading.Lock()


class ParallelFor(Protocol):
    """The interface of a parallel loop. `parallel_for` and `openmp.parallel_for` differ only in their threads."""

    def __call__(self, kernel: Callable[..., None], item_count: int, *arguments: object) -> None: ...


def _create_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(256, "kernel")  # threads start only on demand


_create_pool()
os.register_at_fork(after_in_child=_create_pool)  # a forked child has none of its parent's threads


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, limited by OMP_NUM_THREADS."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return min(available, int(requested) or available) if requested.isdecimal() else available


def get_thread_count() -> int:
    """Return the value given to `set_thread_count`, or else the CPU count."""
    return _thread_count or get_cpu_count()


def set_thread_count(thread_count: int) -> None:
    """Use `thread_count` threads for this process's kernels and networks."""
    global _thread_count
    _thread_count = thread_count
    # Torch's threads busy-wait for milliseconds at each barrier. That is fastest on idle cores, and many times slower
    # on oversubscribed ones. OpenMP reads the variable when torch is imported.
    if os.getloadavg()[0] > 1.5 * (os.cpu_count() or 1):
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")


def set_library_thread_count(thread_count: int) -> None:
    """Set the thread count of torch, and of every OpenMP or BLAS library that this process loads later.

    Ray starts an actor that reserves no CPU with OMP_NUM_THREADS=1, so call this before a user's code is imported.

    Args:
        thread_count: The number of cores that are assigned to the worker.
    """
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(thread_count)


def partition_range(item_count: int, partition_count: int) -> list[tuple[int, int]]:
    """Return the start and stop of `partition_count` consecutive, nearly equal parts of `range(item_count)`."""
    return list(pairwise(item_count * index // partition_count for index in range(partition_count + 1)))


def parallel_for(kernel: Callable[..., None], item_count: int, *arguments: object) -> None:
    """Partition `range(item_count)` among the threads, and call `kernel(*arguments, start, stop)` on each part.

    Numba's own thread pool is not used, because two threads that enter it at once can abort the process.

    Args:
        kernel: A function that releases the GIL, and writes only the items `start:stop` of its output.
        item_count: Number of independent items.
        arguments: The leading arguments of `kernel`.
    """
    first, *remaining = partition_range(item_count, max(1, min(get_thread_count(), item_count)))
    futures = [_pool.submit(kernel, *arguments, *bounds) for bounds in remaining]
    kernel(*arguments, *first)
    for future in futures:
        future.result()
