"""Replays a step of hundreds of small kernels as one CUDA graph launch. It has never run on a GPU."""

from __future__ import annotations

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from spikeline.stages.kernels import verification
from spikeline.stages.runtime.threads import gpu_lock

type Step = Callable[..., tuple[Tensor, ...]]

MAX_CACHED_GRAPHS = 4  # each graph holds its own memory
CAPTURE_PRIORITY = -2  # torch reuses streams from a pool, but no network's stream has this priority


class CapturedStep:
    """Calls `step` through one CUDA graph for each combination of input shapes.

    The result of a new graph is compared with that of an eager call. If the capture raises or the results differ, all
    later calls are eager.

    Args:
        step: A function of tensors. It must depend on nothing else, and must not synchronize to read their values.
        enabled: Whether to use CUDA graphs.

    Attributes:
        failure: The reason that CUDA graphs were disabled, or None.
    """

    def __init__(self, step: Step, *, enabled: bool) -> None:
        self._step, self.enabled = step, enabled
        self._graphs: dict[object, Step] = {}  # least recently used first
        self.failure: str | None = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not self.enabled:
            return self._step(*inputs)
        key = tuple((x.shape, x.dtype, x.device) for x in inputs)
        if graph := self._graphs.pop(key, None):
            self._graphs[key] = graph
            if not verification.current_policy.get().self_test:
                return graph(*inputs)
        # With a fixed memory format, a resumed run selects the same kernels, and so has the same rounding.
        static_inputs = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
        # This is also the warm-up: libraries plan and compile on their first call, which cannot be captured.
        expected = self._step(*static_inputs)
        try:
            graph = self._graphs[key] = graph or self._capture_graph(static_inputs)
            actual = graph(*inputs)
            self.failure = verification.find_mismatch(actual, expected)
        except RuntimeError as error:  # includes out of memory, since eager calls need less memory than a graph
            self.failure = verification.summarize_error(error)
        else:
            if not self.failure:
                return actual
        self.enabled = False
        self.release_graphs()
        verification.log_fallback("a CUDA graph", self.failure)
        return expected

    def release_graphs(self) -> None:
        """Free the graphs' memory. While `enabled` is true, the next call captures a new graph."""
        with gpu_lock:
            self._graphs.clear()

    def _capture_graph(self, static_inputs: list[Tensor]) -> Step:
        if len(self._graphs) == MAX_CACHED_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        with verification.override_policy(self_test=False):  # a comparison synchronizes, which a capture forbids
            replay, static_outputs = capture_cuda_graph(lambda: self._step(*static_inputs))

        def replay_step(*inputs: Tensor) -> tuple[Tensor, ...]:
            for static_input, value in zip(static_inputs, inputs, strict=True):
                static_input.copy_(value)
            replay()
            return tuple(output.clone() for output in static_outputs)  # the next replay overwrites them

        return replay_step


def capture_cuda_graph[Result](
    function: Callable[[], Result], stream: torch.cuda.Stream | None = None
) -> tuple[Callable[[], None], Result]:
    """Capture the kernels that `function` launches into a CUDA graph.

    Unlike `torch.cuda.graph`, this lets other threads continue on their own streams.

    Args:
        function: Called once, during the capture.
        stream: The stream to capture on. By default, one that no network uses.

    Returns:
        A function that replays the graph, and the result of `function`, whose tensors each replay overwrites.
    """
    with gpu_lock, torch.cuda.stream(stream or torch.cuda.Stream(priority=CAPTURE_PRIORITY)):
        graph, gc_was_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        torch.cuda.empty_cache()  # a capture cannot reclaim memory cached by eager calls and old graphs
        gc.disable()  # freeing an old graph would invalidate the capture
        try:
            # `capture_begin` creates tensors that every later graph in the process updates in place.
            with torch.inference_mode(False):
                graph.capture_begin(capture_error_mode="thread_local")
            try:
                return graph.replay, function()
            finally:
                graph.capture_end()
        finally:
            if gc_was_enabled:
                gc.enable()
