"""Captures a whole training step as one CUDA graph. Launching its thousands of kernels separately leaves a GPU idle.

It has never run on a GPU.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spikeline.stages.runtime.cuda_graphs import capture_cuda_graph

# Eager steps per batch shape before capture. They compile kernels, and allocate optimizer and recurrent state.
WARMUP_STEPS = 3

type TrainStep = Callable[[Any], dict[str, Tensor]]


class CudaGraphStep:
    """A `TrainStep` that replays one CUDA graph per batch shape."""

    def __init__(self, step: TrainStep) -> None:
        """Wrap `step`, which takes a named tuple of optional tensors.

        `step` must update all its state in place, and must not synchronize with the host.
        """
        self._step, self._cuda_stream = step, torch.cuda.Stream()
        self._call_counts: Counter[Any] = Counter()
        self._static_batches: dict[Any, Any] = {}
        self._graphs: dict[Any, tuple[Callable[[], None], dict[str, Tensor]]] = {}

    def __call__(self, batch: Any) -> dict[str, Tensor]:
        shapes = tuple(None if tensor is None else tensor.shape for tensor in batch)
        if shapes not in self._static_batches:
            self._static_batches[shapes] = type(batch)(
                *(None if tensor is None else torch.empty_like(tensor) for tensor in batch)
            )
        for static_tensor, tensor in zip(self._static_batches[shapes], batch, strict=True):
            if tensor is not None:
                static_tensor.copy_(tensor)
        self._call_counts[shapes] += 1
        run_step = partial(self._step, self._static_batches[shapes])
        if self._call_counts[shapes] <= WARMUP_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._cuda_stream):  # autograd binds gradients to the stream that first created them
                results = run_step()
            torch.cuda.synchronize()
        else:
            if shapes not in self._graphs:
                self._graphs[shapes] = capture_cuda_graph(run_step, self._cuda_stream)
            replay, results = self._graphs[shapes]
            replay()
        return {name: value.clone() for name, value in results.items()}
