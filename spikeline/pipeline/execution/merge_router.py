"""Runs the merges of shards on a cluster's workers, so that their bytes do not pass through the driver."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import Future

from spikeline.pipeline.execution.callback_queue import Job
from spikeline.pipeline.execution.worker_pool import WorkerHandle, WorkerPool
from spikeline.pipeline.planning.tasks import TaskCancelledError, WorkerDiedError


class MergeRouter:
    """Gives merges to the living workers in turn. Any thread may call it."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._counter = pool, itertools.count()
        self._dead_workers: set[WorkerHandle] = set()  # the pool replaces one only when a task fails on it

    def submit_merge(self, merge: Callable[[], None]) -> Future[None]:
        """Start `merge`, which is picklable. The future cannot be canceled."""
        outcome: Future[None] = Future()
        outcome.set_running_or_notify_cancel()
        workers = [
            worker for worker in list(self._pool.workers) if worker.is_ready and worker not in self._dead_workers
        ]
        if self._pool.is_closed:
            outcome.set_exception(TaskCancelledError("the run was stopped"))
            return outcome
        if not workers:  # the scheduler may be waiting for this merge, and so cannot start one
            (job := Job(merge)).run()
            return job.future
        worker = workers[next(self._counter) % len(workers)]

        def copy_outcome(finished: Future[None]) -> None:
            if error := finished.exception():
                if isinstance(error, WorkerDiedError):
                    self._dead_workers.add(worker)  # before the caller can submit the merge again
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        worker.client.submit_merge(merge).add_done_callback(copy_outcome)
        return outcome
