"""A `threads.ParallelFor` that runs on torch's OpenMP threads, for kernels that are called between torch operations.

After each operation those threads busy-wait for milliseconds, so any other thread would compete with them for cores.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import torch

from spikeline.stages.runtime import threads

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _find_gomp_parallel() -> Callable[..., None] | None:
    """Return the function that GCC compiles `omp parallel` to, from torch's own OpenMP library, or None."""
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = (_Callback, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return function


_gomp_parallel = _find_gomp_parallel()


def parallel_for(kernel: Callable[..., None], item_count: int, *arguments: object) -> None:
    """Run `threads.parallel_for` on torch's threads, or on the thread pool if torch has no OpenMP."""
    thread_count = torch.get_num_threads()
    if _gomp_parallel is None:
        threads.parallel_for(kernel, item_count, *arguments)
    elif thread_count == 1 or item_count == 1:
        kernel(*arguments, 0, item_count)
    else:
        partitions = iter(threads.partition_range(item_count, thread_count))  # one iterator, shared by all threads
        errors = []

        def run_partitions(_: object) -> None:
            try:
                for bounds in partitions:
                    kernel(*arguments, *bounds)
            except BaseException as error:  # ctypes would print the exception and continue
                errors.append(error)

        _gomp_parallel(_Callback(run_partitions), None, thread_count, 0)
        if errors:
            raise errors[0]
