"""The interface of an executor, which decides where workers run."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

from spikeline.pipeline.execution.worker_pool import WorkerClient
from spikeline.pipeline.graph.dag import Graph
from spikeline.pipeline.planning.placement import Placement, WorkerSpec
from spikeline.pipeline.planning.tasks import WorkerConfig

DRIVER_BYTES = 150_000_000  # resident before any data
CLOSE_TIMEOUT_SECONDS = 1.0  # for a worker's unfinished tasks, when its client is closed


class Executor(Protocol):
    """`has_remote_workers` says whether workers are other processes, which may not see the driver's files."""

    has_remote_workers: bool

    def place_workers(self, graph: Graph, device: str) -> Placement:
        """Return the workers that the nodes of `graph` need on `device`, which is "auto", "cpu" or "cuda"."""

    def place_new_workers(self, graph: Graph, placement: Placement) -> list[WorkerSpec]:
        """Return the workers to add to `placement`, for the nodes that have joined since the last call."""

    def start(self) -> AbstractContextManager[object]:
        """Return a context within which workers can be started."""

    def start_worker(self, spec: WorkerSpec, config: WorkerConfig) -> WorkerClient:
        """Start one worker, without waiting for it."""
