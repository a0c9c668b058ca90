"""The executor that runs one worker in the driver's own process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from spikeline.pipeline.execution.worker import IntermediateOutputs, Worker
from spikeline.pipeline.executors.base import CLOSE_TIMEOUT_SECONDS, DRIVER_BYTES
from spikeline.pipeline.graph.dag import Graph
from spikeline.pipeline.planning.placement import NodeResources, Placement, WorkerSpec, assign_local_worker
from spikeline.pipeline.planning.tasks import (
    MAX_MERGES_PER_WORKER,
    MAX_TASKS_PER_WORKER,
    Task,
    TaskResult,
    WorkerConfig,
)

TASK_THREAD_PREFIX = "spikeline-task"


def has_task_threads() -> bool:
    """Return whether a stage still runs in this process. If so, the interpreter would wait for it at exit."""
    return any(thread.name.startswith(TASK_THREAD_PREFIX) for thread in threading.enumerate())


class LocalExecutor:
    """Runs every stage in threads of this process, on the resources of `node`."""

    has_remote_workers = False

    def __init__(self, node: NodeResources) -> None:
        self._node = node

    def place_workers(self, graph: Graph, device: str) -> Placement:
        workers = assign_local_worker(graph, self._node, device) if graph.nodes else []
        return Placement("local", tuple(workers), DRIVER_BYTES)

    def place_new_workers(self, graph: Graph, placement: Placement) -> list[WorkerSpec]:
        return []

    def start(self) -> AbstractContextManager[object]:
        return nullcontext()

    def start_worker(self, spec: WorkerSpec, config: WorkerConfig) -> LocalWorkerClient:
        return LocalWorkerClient(config)


class LocalWorkerClient:
    """A `WorkerClient` whose worker runs in a thread pool."""

    def __init__(self, config: WorkerConfig) -> None:
        self._worker = Worker(config)
        self._thread_pool = ThreadPoolExecutor(MAX_TASKS_PER_WORKER, TASK_THREAD_PREFIX)
        self._merge_pool = ThreadPoolExecutor(MAX_MERGES_PER_WORKER, "spikeline-merge")
        self.startup_future = self._thread_pool.submit(self._worker.start)
        self._futures: list[Future[Any]] = [self.startup_future]

    def submit(self, task: Task, intermediate_inputs: Sequence[Any]) -> tuple[Future[TaskResult], Any]:
        intermediate_outputs: IntermediateOutputs = {}

        def run_task() -> TaskResult:
            result, outputs = self._worker.run(task, lambda: intermediate_inputs)
            intermediate_outputs.update(outputs)
            return result

        future = self._thread_pool.submit(run_task)
        self._futures = [*(other for other in self._futures if not other.done()), future]
        return future, intermediate_outputs

    def submit_merge(self, merge: Callable[[], None]) -> Future[None]:
        return self._merge_pool.submit(self._worker.run_merge, merge)

    def close(self) -> None:
        self._worker.stop()
        # A thread cannot be killed. One whose stage hangs keeps running, and the stopped worker refuses its writes.
        self._thread_pool.shutdown(wait=not wait(self._futures, CLOSE_TIMEOUT_SECONDS).not_done)
