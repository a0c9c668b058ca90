"""Runs inference on a dedicated thread: one for all CPU networks, or one with a CUDA stream for each GPU network.

The CUDA path has never run on a GPU.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from spikeline.stages.runtime import threads

# Each thread that calls torch gets its own malloc arena and OpenMP thread team. With several calling threads, each
# arena would retain a network's scratch memory, and the teams would oversubscribe the cores.
_cpu_executor = ThreadPoolExecutor(1, "network")


class InferenceRunner:
    """Calls functions in inference mode, on the thread and the CUDA stream of one network.

    Args:
        device: The device that the network runs on.
        high_priority: Schedule this network's GPU kernels before those of others. A sequence of small, dependent
            kernels needs this.
    """

    def __init__(self, device: str, *, high_priority: bool = False) -> None:
        self._stream = torch.cuda.Stream(priority=-high_priority) if device == "cuda" else None
        self._executor = ThreadPoolExecutor(1, "network") if device == "cuda" else _cpu_executor

    def __call__[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` in inference mode. Its results are complete on return, so any stream may read them."""
        return self._executor.submit(contextvars.copy_context().run, self._run_inference, function).result()

    @torch.inference_mode()
    def _run_inference[Result](self, function: Callable[[], Result]) -> Result:
        if torch.get_num_threads() != threads.get_thread_count():
            torch.set_num_threads(threads.get_thread_count())
        if self._stream is None:
            return function()
        self._stream.wait_stream(torch.cuda.default_stream())  # users' stages compute on the default stream
        with _deterministic_cudnn(), torch.cuda.stream(self._stream):
            try:
                return function()
            finally:
                self._stream.synchronize()


@contextmanager
def _use_exact_float32() -> Iterator[None]:
    """Select deterministic cuDNN algorithms, and turn TF32 off.

    `cudnn.flags` reads `allow_tf32`, which raises once a caller has set an `fp32_precision`.
    """
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        for name, value in (("enabled", True), ("benchmark", False), ("deterministic", True)):
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        for operator in (cudnn.conv, torch.backends.cuda.matmul):
            if operator.fp32_precision == "tf32":
                stack.callback(_restore_tf32, operator)
                operator.fp32_precision = "ieee"
        yield


def _restore_tf32(operator: Any) -> None:
    """Make `operator` use TF32 again, by inheritance if possible.

    With "none", an operator inherits its backend's precision. Reading `fp32_precision` does not show whether the
    original value was inherited.
    """
    operator.fp32_precision = "none"
    if operator.fp32_precision != "tf32":
        operator.fp32_precision = "tf32"


class _DeterministicCudnn:
    """A reference-counted `_use_exact_float32` context, which several threads can enter.

    cuDNN's settings apply to the whole process, which may be the user's. The last network to finish restores them.
    """

    def __init__(self) -> None:
        self._lock, self._reference_count, self._stack = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._stack.enter_context(_use_exact_float32())
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._stack.close()


_deterministic_cudnn = _DeterministicCudnn()
