"""Submits the tasks whose inputs exist to workers, and collects their results. It does no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

from spikeline.core.range_set import ceil_div
from spikeline.errors import SpikelineError
from spikeline.pipeline.execution.callback_queue import CallbackQueue
from spikeline.pipeline.execution.task_queue import ActiveRecording, InFlightTable, InFlightTask, TaskQueue
from spikeline.pipeline.execution.worker_pool import WorkerHandle, WorkerPool
from spikeline.pipeline.planning.fusion import FusedStages
from spikeline.pipeline.planning.task_generator import ScheduledTask
from spikeline.pipeline.planning.tasks import MAX_TASKS_PER_WORKER, RetryableError, WorkerDiedError
from spikeline.pipeline.report import Report

# After this many retries in a row a recording shares no worker, so that it cannot make other recordings fail.
FAILURES_BEFORE_ISOLATION = 2


class Dispatcher:
    """Keeps the workers of a pool supplied with the tasks of the active recordings.

    Attributes:
        in_flight: The tasks that were submitted and have no result yet.
    """

    def __init__(
        self, recordings: Sequence[ActiveRecording], pool: WorkerPool, callbacks: CallbackQueue, report: Report
    ) -> None:
        """`recordings` is the caller's list of the active recordings, which changes during a run."""
        self._recordings, self._pool, self._callbacks, self._report = recordings, pool, callbacks, report
        self.in_flight = InFlightTable()
        # These two are caches for one call of `submit_ready_tasks`.
        self._available_workers: dict[str, list[WorkerHandle]] = {}  # by pool name, those that have capacity
        self._assignment_counts: Counter[WorkerHandle] | None = None

    def submit_ready_tasks(self) -> None:
        """Submit every task whose dependencies are done and for which a worker has capacity."""
        self._available_workers, self._assignment_counts = {}, None
        queues = [(recording, queue) for recording in self._recordings for queue in recording.queues]
        chunk_count = MAX_TASKS_PER_WORKER * ceil_div(len(self._pool.workers), max(1, len(queues)))
        for recording, queue in queues:
            queue.fill_window(chunk_count)
            blocked_groups = set()  # a stateful group's tasks are submitted in order
            for task in queue.window:
                if task.submitted or task.group in blocked_groups or recording.is_draining:
                    continue
                is_ready = all(dependency.result for dependency in task.dependencies)
                if is_ready and (worker := self._select_worker(recording, queue, task.group)):
                    self._submit_task(recording, queue, task, worker)
                elif task.group.stateful:
                    blocked_groups.add(task.group)

    def count_available_workers(self) -> int:
        """Return the number of workers that could take another task."""
        return sum(map(self._has_capacity, self._pool.workers))

    def is_idle(self, recording: ActiveRecording) -> bool:
        """Return whether the recording's pass has ended, by finishing or by being drained."""
        if self.in_flight.get_tasks(recording):
            return False
        return recording.is_draining or all(queue.is_finished for queue in recording.queues)

    def find_unbalanced_recordings(self) -> list[ActiveRecording]:
        """Return the recordings with a state on a worker that holds several, although one in its pool holds none."""
        counts = self._count_assignments()
        pool_names = {worker.spec.pool_name for worker in self._pool.workers if worker.is_ready and not counts[worker]}
        overloaded = {worker for worker, count in counts.items() if count > 1 and worker.spec.pool_name in pool_names}
        return [
            recording
            for recording in self._recordings
            if any(overloaded.intersection(queue.stateful_assignments.values()) for queue in recording.queues)
        ]

    def _select_worker(self, recording: ActiveRecording, queue: TaskQueue, group: FusedStages) -> WorkerHandle | None:
        assigned = queue.stateful_assignments.get(group)
        if not assigned and group.stateful and recording.is_fused:  # so that its values need not cross the network
            workers = queue.stateful_assignments.values()
            assigned = next((worker for worker in workers if worker.spec.pool_name == group.pool_name), None)
        if assigned and assigned.is_dead:
            stages = ", ".join(group.stage_names)
            recording.record_error(RetryableError(f"a worker died, and the state of {stages} was lost"))
            return None
        for worker in [assigned] if assigned else self._rank_workers(group):
            recordings = {recording, *(task.recording for task in self.in_flight.get_tasks(worker))}
            can_share = all(other.retry_count < FAILURES_BEFORE_ISOLATION for other in recordings)
            if self._has_capacity(worker) and (len(recordings) == 1 or can_share):
                return worker
        return None

    def _rank_workers(self, group: FusedStages) -> list[WorkerHandle]:
        """Return the workers that may run `group` now, least loaded first.

        Workers with fewer stateful assignments win ties, because stateful stages limit the throughput.
        """
        name = group.pool_name
        workers = (
            self._available_workers[name] if name in self._available_workers else self._pool.get_ready_workers(name)
        )
        workers = self._available_workers[name] = list(filter(self._has_capacity, workers))
        if not workers:
            return []
        if self._assignment_counts is None:
            self._assignment_counts = self._count_assignments()
        counts = self._assignment_counts
        if group.stateful:  # the assignment lasts for the whole pass, so wait for a worker with the fewest
            fewest = min(counts[worker] for worker in self._pool.get_ready_workers(name))
            workers = [worker for worker in workers if counts[worker] == fewest]
        return sorted(workers, key=lambda worker: (len(self.in_flight.get_tasks(worker)), counts[worker]))

    def _count_assignments(self) -> Counter[WorkerHandle]:
        """Return, by worker, the number of unfinished segments of which it holds a state."""
        queues = (queue for recording in self._recordings for queue in recording.queues if not queue.is_finished)
        return Counter(worker for queue in queues for worker in set(queue.stateful_assignments.values()))

    def _has_capacity(self, worker: WorkerHandle) -> bool:
        return worker.is_ready and len(self.in_flight.get_tasks(worker)) < MAX_TASKS_PER_WORKER

    def _submit_task(
        self, recording: ActiveRecording, queue: TaskQueue, task: ScheduledTask, worker: WorkerHandle
    ) -> None:
        if task.group.stateful and task.group not in queue.stateful_assignments:
            queue.stateful_assignments[task.group], self._assignment_counts = worker, None
        inputs = [dependency.intermediate_outputs for dependency in task.dependencies]
        future, task.intermediate_outputs = worker.client.submit(task.task, inputs)
        task.submitted, task.dependencies = True, []
        self.in_flight.add(in_flight_task := InFlightTask(future, recording, queue, task, worker))
        self._callbacks.add_when_done(future, partial(self._collect_result, in_flight_task))

    def _collect_result(self, task: InFlightTask) -> None:
        self.in_flight.remove(task)
        try:
            result = task.scheduled.result = task.future.result()
        except SpikelineError as error:
            task.recording.record_error(error)
            if isinstance(error, WorkerDiedError):
                self._pool.replace_worker(task.worker)
        else:
            task.recording.finished_tasks += task.queue.pop_finished_tasks()
            self._report.add_stage_seconds(result.seconds)
