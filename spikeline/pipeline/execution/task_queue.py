"""The scheduler's bookkeeping: tasks that wait, and tasks in flight."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from spikeline.errors import SpikelineError
from spikeline.pipeline.execution.recording_writer import FinishedTask, RecordingWriter, SegmentTasks
from spikeline.pipeline.execution.worker_pool import WorkerHandle
from spikeline.pipeline.planning.fusion import FusedStages
from spikeline.pipeline.planning.recording_plan import RecordingPlan
from spikeline.pipeline.planning.task_generator import ScheduledTask
from spikeline.pipeline.planning.tasks import RetryableError, TaskCancelledError, TaskResult


@dataclass(eq=False)
class TaskQueue:
    """A sliding window over a segment's tasks. Only the tasks in it exist, which bounds the data in memory.

    Attributes:
        segment: The source of the tasks.
        window: The tasks from the oldest unfinished one on.
        stateful_assignments: For each stateful group, the worker that holds its state.
        is_exhausted: Whether the segment has no tasks beyond the window.
    """

    segment: SegmentTasks
    window: deque[ScheduledTask] = field(default_factory=deque)
    stateful_assignments: dict[FusedStages, WorkerHandle] = field(default_factory=dict)
    is_exhausted: bool = False

    @property
    def is_fully_submitted(self) -> bool:
        return self.is_exhausted and all(task.submitted for task in self.window)

    @property
    def is_finished(self) -> bool:
        return self.is_exhausted and not self.window

    def append_segment(self, segment: SegmentTasks) -> None:
        """Continue an exhausted queue with the tasks of `segment`. Neither may have a stateful stage."""
        self.segment, self.is_exhausted = segment, False

    def pop_finished_tasks(self) -> list[FinishedTask]:
        """Remove the finished tasks at the front, and return them for a commit.

        Later ones must wait, since the checksums of some frames that they have read come from earlier tasks.
        """
        finished = []
        while self.window and (result := self.window[0].result):
            finished.append(FinishedTask(self.segment, self.window.popleft().task, result))
        return finished

    def fill_window(self, chunk_count: int) -> None:
        """Generate tasks until the window spans `chunk_count` chunks."""
        while len(self.window) < chunk_count * self.segment.group_count and not self.is_exhausted:
            if task := next(self.segment.tasks, None):
                self.window.append(task)
            else:
                self.is_exhausted = True


@dataclass(eq=False)
class ActiveRecording:
    """A recording that the scheduler is working on.

    Attributes:
        plan: Its plan, from before it was locked.
        remaining_readouts: The work that was left at the last commit.
        is_fused: Whether there is a segment for every worker, so that a segment's stages stay together.
        writer: The owner of its lock and its outputs, once it is locked.
        job: The job that is using `writer`, if any.
        queues: One for each segment of the current pass.
        finished_tasks: The tasks that the next commit publishes.
        commit_time: When the last commit began, by `time.monotonic`.
        error: The most informative failure of the current pass.
        retry_count: The number of failed passes since the last commit.
        has_opened: Whether its first job has ended.
        is_closed: Whether its lock was released.
        needs_new_workers: Whether the pass must start again, so that its states are assigned to other workers.
    """

    plan: RecordingPlan
    remaining_readouts: float
    is_fused: bool
    writer: RecordingWriter | None = None
    job: Future[Any] | None = None
    queues: list[TaskQueue] = field(default_factory=list)
    finished_tasks: list[FinishedTask] = field(default_factory=list)
    commit_time: float = field(default_factory=time.monotonic)
    error: SpikelineError | None = None
    retry_count: int = 0
    has_opened: bool = False
    is_closed: bool = False
    needs_new_workers: bool = False

    @property
    def name(self) -> str:
        return self.plan.status.name

    @property
    def is_draining(self) -> bool:
        """Whether no more tasks of the current pass are submitted."""
        return self.error is not None or self.needs_new_workers

    def close_writer(self) -> None:
        """Release the lock, unless that was done already. No worker may be writing."""
        if self.writer and not self.is_closed:
            self.is_closed = True
            self.writer.close()

    def record_error(self, error: SpikelineError) -> None:
        """Keep `error` if it says more than the present one. A cancellation only follows from another error."""
        if not self.error or _get_severity(error) > _get_severity(self.error):
            self.error = error


@dataclass(frozen=True, eq=False)
class InFlightTask:
    """A submitted task, with the worker that has it and the future of its result."""

    future: Future[TaskResult]
    recording: ActiveRecording
    queue: TaskQueue
    scheduled: ScheduledTask
    worker: WorkerHandle


class InFlightTable:
    """The one record of the tasks in flight, indexed by worker and by recording."""

    def __init__(self) -> None:
        self._tasks: dict[InFlightTask, None] = {}  # in the order of submission
        self._index: dict[WorkerHandle | ActiveRecording, set[InFlightTask]] = {}

    @property
    def tasks(self) -> list[InFlightTask]:
        return list(self._tasks)

    def get_tasks(self, owner: WorkerHandle | ActiveRecording) -> Collection[InFlightTask]:
        """Return the tasks of one worker or of one recording."""
        return self._index.get(owner, ())

    def add(self, task: InFlightTask) -> None:
        self._tasks[task] = None
        for owner in (task.worker, task.recording):
            self._index.setdefault(owner, set()).add(task)

    def remove(self, task: InFlightTask) -> None:
        del self._tasks[task]
        for owner in (task.worker, task.recording):
            self._index[owner].remove(task)
            if not self._index[owner]:
                del self._index[owner]


def _get_severity(error: SpikelineError) -> int:
    return 0 if isinstance(error, TaskCancelledError) else 1 if isinstance(error, RetryableError) else 2
