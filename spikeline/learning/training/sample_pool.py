"""A sliding window of samples that worker processes simulate, and that training reuses.

A GPU consumes samples faster than the machine's CPU cores can simulate them.
"""

from __future__ import annotations

import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cached_property
from multiprocessing import get_context, parent_process
from typing import Any

import torch
from pydantic import Field

from spikeline.errors import ResourceError
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.training.config import StrictModel
from spikeline.stages.runtime import threads
from spikeline.stages.runtime.allocator import configure_allocator

INITIAL_WINDOW_FRACTION = 1 / 8  # of the window, from which the first draw samples

_worker_generate: Callable[[int], Any]  # set in each worker process


class PoolConfig(StrictModel):
    """The `options.pool` section of a config."""

    uses: float = Field(default=8, ge=1, description="mean number of draws per scene")
    window: int = Field(default=512, ge=1, description="number of scenes cached on the device")


class SamplePool[Generated, Prepared]:
    """Sample n is `prepare(generate(n))`, so results depend on neither the number nor the timing of the workers."""

    def __init__(
        self, generate: Callable[[int], Generated], prepare: Callable[[Generated], Prepared], config: PoolConfig
    ) -> None:
        """Create the pool. Its worker processes start on first use.

        Args:
            generate: A picklable function from an index to a sample, which runs in a worker.
            prepare: Converts a generated sample in this process, for example by copying it to a GPU.
            config: The window's size and the reuse factor.
        """
        self._generate, self._prepare, self._config = generate, prepare, config
        self._pending: dict[int, Future[bytes]] = {}
        self._cache: dict[int, Prepared] = {}
        self._requested = range(0)

    def iterate_draws(self, sampler: RandomSampler, step: int, batch_size: int) -> Iterator[Prepared]:
        """Advance the window to `step`, and yield `batch_size` random samples. Each index is drawn lazily."""
        draw_count = step * batch_size
        self.advance_window(draw_count)
        return (self[self.sample_index(sampler, draw_count)] for _ in range(batch_size))

    def sample_index(self, sampler: RandomSampler, draw_count: float) -> int:
        """Return a random index in the window that applies after `draw_count` draws."""
        window = self._get_window(draw_count)
        return window[sampler.sample_index(len(window))]

    def advance_window(self, draw_count: float) -> None:
        """Evict the samples that precede the window at `draw_count` draws, and prefetch half a window beyond it."""
        window = self._get_window(draw_count)
        requested = range(window.start, window.stop + self._config.window // 2)
        for index in range(self._requested.start, min(requested.start, self._requested.stop)):
            self._pending.pop(index, None)
            self._cache.pop(index, None)
        for index in range(max(requested.start, self._requested.stop), requested.stop):
            self._pending[index] = self._executor.submit(_generate_pickled, index)
        self._requested = requested

    def __getitem__(self, index: int) -> Prepared:
        if index in self._cache:
            return self._cache[index]
        try:
            payload = (self._pending.pop(index, None) or self._executor.submit(_generate_pickled, index)).result()
        except BrokenProcessPool:
            raise ResourceError(
                "a process that simulates scenes died; a script must train under `if __name__ == '__main__':`"
            ) from None
        sample = self._prepare(pickle.loads(payload))  # written by this pool's worker
        if index in self._requested:
            self._cache[index] = sample
        return sample

    def close(self) -> None:
        """Stop the worker processes, if any were started."""
        if "_executor" in vars(self):
            self._executor.shutdown(cancel_futures=True)

    @cached_property
    def _executor(self) -> ProcessPoolExecutor:
        worker_count = max(1, threads.get_thread_count() - 1)
        return ProcessPoolExecutor(worker_count, get_context("spawn"), _initialize_worker, (self._generate,))

    def _get_window(self, draw_count: float) -> range:
        stop = 1 + int(INITIAL_WINDOW_FRACTION * self._config.window + draw_count / self._config.uses)
        return range(max(0, stop - self._config.window), stop)


def _initialize_worker(generate: Callable[[int], Any]) -> None:
    global _worker_generate
    _worker_generate = generate
    threads.set_thread_count(1)
    torch.set_num_threads(1)
    configure_allocator()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the trainer handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent process does, because a killed trainer cannot close its pool."""
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _generate_pickled(index: int) -> bytes:
    """Pickle explicitly: multiprocessing would put each tensor in shared memory, which is scarce in containers."""
    return pickle.dumps(_worker_generate(index), 5)
