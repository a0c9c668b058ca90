"""The driver's loop, which takes each recording through its passes. No array passes through it.

Every call that waits for the store is a *job* in a background thread, so that it delays no other task. A recording has
one job at a time, and its writer is not used by this loop meanwhile.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from spikeline.core.events import Listener, NoticeEvent, ProgressEvent
from spikeline.errors import ResourceError, SpikelineError
from spikeline.pipeline.execution.callback_queue import CallbackQueue, Job
from spikeline.pipeline.execution.dispatcher import Dispatcher
from spikeline.pipeline.execution.merge_router import MergeRouter
from spikeline.pipeline.execution.recording_writer import RecordingWriter, SegmentTasks
from spikeline.pipeline.execution.task_queue import ActiveRecording, TaskQueue
from spikeline.pipeline.execution.worker_pool import MAX_RETRIES, STATUS_INTERVAL_SECONDS, WorkerPool
from spikeline.pipeline.planning.placement import SHARED_POOL
from spikeline.pipeline.planning.recording_plan import RecordingPlan
from spikeline.pipeline.planning.run_plan import RunPlan
from spikeline.pipeline.planning.tasks import MAX_TASKS_PER_WORKER, RetryableError
from spikeline.pipeline.report import Report
from spikeline.storage.store.shard_merger import MergeSubmitter

MAX_COMMITS_PER_SECOND = 20  # of all recordings together, apart from the commit at the end of a pass
MAX_OBJECT_STORE_COMMITS_PER_SECOND = 5  # each is three requests, which cost the driver milliseconds of CPU time each
OBJECT_STORE_COMMIT_SECONDS = 2.0  # the least interval for one recording; GCS accepts one write a second to an object
MAX_OPENING_RECORDINGS = 16
OPENING_TIMEOUT_SECONDS = 1.0  # when a run is stopped; a recording that opens later releases its lock then
POLL_SECONDS = 0.05
MAX_LISTED_TASKS = 3  # in a status message

type WriterFactory = Callable[[RunPlan, RecordingPlan, Listener, MergeSubmitter], RecordingWriter]


class Scheduler:
    """Executes a plan on a pool of workers, and adds each recording's outcome to a report."""

    def __init__(
        self,
        plan: RunPlan,
        pool: WorkerPool,
        report: Report,
        listener: Listener,
        open_writer: WriterFactory = RecordingWriter,
    ) -> None:
        self._plan, self._pool, self._report, self._open_writer = plan, pool, report, open_writer
        self._callbacks = CallbackQueue()
        self._listener = self._callbacks.wrap_listener(listener)
        self._waiting = deque(plan.pending_recordings)
        self._active: list[ActiveRecording] = []
        self._dispatcher = Dispatcher(self._active, pool, self._callbacks, report)
        self._submit_merge = MergeRouter(pool).submit_merge
        self._has_one_recording = len(self._waiting) == 1
        self._is_object_store = not plan.request.store.root.local_path
        self._activity_time = time.monotonic()  # of the last callback or status message
        self._total_readouts = sum(waiting.status.count_remaining_readouts() for waiting in self._waiting)
        self._waiting_readouts = self._total_readouts

    def run(self) -> None:
        """Start the workers, run the recordings, and stop the workers."""
        try:
            self._pool.start()
            self.run_recordings()
        finally:
            self._pool.close()

    def run_recordings(self) -> None:
        """Return once every recording has finished or failed. The started workers are stopped only by an exception."""
        try:
            while self._waiting or self._active:
                self._dispatcher.submit_ready_tasks()
                for recording in self._active:
                    if not recording.job:
                        self._advance_recording(recording)
                self._open_recordings()
                self._wait_for_callbacks()
                self._pool.poll_nodes()
                if self._pool.poll_startup() and not self._waiting:
                    self._rebalance_states()
        except BaseException:
            self._pool.close()  # before the locks are released, so that no worker writes without one
            self._close_recordings()
            raise

    def _open_recordings(self) -> None:
        max_active = MAX_TASKS_PER_WORKER * max(1, len(self._pool.workers))
        while self._waiting and len(self._active) < max_active:
            opening_count = sum(not recording.has_opened for recording in self._active)
            if self._active and opening_count >= min(
                self._dispatcher.count_available_workers(), MAX_OPENING_RECORDINGS
            ):
                return
            plan = self._waiting.popleft()
            recording = ActiveRecording(plan, plan.status.count_remaining_readouts(), self._plan.fuse_stateful)
            self._active.append(recording)
            self._waiting_readouts -= recording.remaining_readouts
            self._start_next_pass(recording)
            if self._plan.request.verify:  # it was verified in this thread, and its tasks must not wait for the next
                return

    def _wait_for_callbacks(self) -> None:
        writer = self._active[0].writer if self._active else None
        if self._callbacks.run_callbacks((writer and writer.poll_seconds) or POLL_SECONDS):
            self._activity_time = time.monotonic()
        elif time.monotonic() > self._activity_time + STATUS_INTERVAL_SECONDS:
            self._activity_time = time.monotonic()
            tasks = self._dispatcher.in_flight.tasks
            labels = [f"{task.recording.name} ({', '.join(task.scheduled.group.stage_names)})" for task in tasks]
            labels += [f"{recording.name} (the store)" for recording in self._active if recording.job]
            subject = ", ".join(list(dict.fromkeys(labels))[:MAX_LISTED_TASKS]) or "a worker to start"
            self._listener(NoticeEvent(f"still waiting for {subject}"))

    def _advance_recording(self, recording: ActiveRecording) -> None:
        """Start the recording's next job, if one is due."""
        writer = recording.writer
        assert writer
        if writer.poll_seconds and not recording.is_draining:
            self._poll_writer(recording, writer)
        is_idle = self._dispatcher.is_idle(recording)
        if not recording.finished_tasks:
            if is_idle:
                self._start_next_pass(recording)
            return
        interval = len(self._active) / MAX_COMMITS_PER_SECOND
        if self._is_object_store:
            interval = max(OBJECT_STORE_COMMIT_SECONDS, len(self._active) / MAX_OBJECT_STORE_COMMITS_PER_SECOND)
        if is_idle or time.monotonic() > recording.commit_time + interval:
            tasks, recording.finished_tasks, recording.commit_time = recording.finished_tasks, [], time.monotonic()
            self._create_job(recording, partial(writer.commit, tasks), self._end_commit).start_thread()

    def _poll_writer(self, recording: ActiveRecording, writer: RecordingWriter) -> None:
        """Let the writer of a growing recording report its lag, and add tasks to a pass that is not committed yet."""
        try:
            writer.poll_source()
            for queue in recording.queues:
                can_overlap = queue.is_fully_submitted and (queue.window or recording.finished_tasks)
                if can_overlap and (segment := writer.start_overlapping_pass()):
                    queue.append_segment(segment)
                    self._dispatcher.submit_ready_tasks()
        except SpikelineError as error:
            recording.record_error(error)

    def _end_commit(self, recording: ActiveRecording, job: Future[bool]) -> None:
        try:
            if job.result():
                recording.retry_count = 0
        except SpikelineError as error:
            recording.record_error(error)
        self._report_progress(recording)

    def _start_next_pass(self, recording: ActiveRecording) -> None:
        """Open a recording, or start the next pass of an idle one, or retry from its last commit."""
        recording.queues = []
        job = self._create_job(recording, partial(self._plan_next_pass, recording), self._end_planning)
        # Following, verifying and waiting for a lease are long, and Ctrl-C interrupts only this thread.
        if self._has_one_recording or (self._plan.request.verify and not recording.has_opened):
            job.run()
        else:
            job.start_thread()

    def _plan_next_pass(self, recording: ActiveRecording) -> list[SegmentTasks]:
        """Return the tasks of the next pass. If there are none, or planning fails, the recording is closed."""
        if not (writer := recording.writer):
            writer = recording.writer = self._open_writer(
                self._plan, recording.plan, self._listener, self._submit_merge
            )
        segments = []
        try:
            if recording.error:
                self._prepare_retry(recording, recording.error)
            if self._plan.fuse_stateful and not recording.is_fused:
                writer.split_stateful_stages()
            segments = writer.start_next_pass()
        except SpikelineError:
            recording.close_writer()
            raise
        if not segments:
            recording.close_writer()
        return segments

    def _end_planning(self, recording: ActiveRecording, job: Future[list[SegmentTasks]]) -> None:
        recording.has_opened, recording.needs_new_workers = True, False
        try:
            recording.queues = list(map(TaskQueue, job.result()))
        except SpikelineError as error:
            self._report.failed[recording.name] = str(error)
        else:
            if not recording.queues and recording.writer:
                self._report.add_finished_recording(recording.writer.plan.status, recording.writer.written_edges)
        if not recording.queues:
            self._active.remove(recording)
        self._report_progress(recording)

    def _prepare_retry(self, recording: ActiveRecording, error: SpikelineError) -> None:
        if not isinstance(error, RetryableError):
            raise error
        recording.retry_count += 1
        if recording.retry_count > MAX_RETRIES:
            raise ResourceError(f"{error}, {recording.retry_count} times without progress; is memory short?")
        self._listener(NoticeEvent(f"{recording.name}: {error}; going on from the last commit"))
        recording.error = None

    def _create_job[T](
        self,
        recording: ActiveRecording,
        function: Callable[[], T],
        callback: Callable[[ActiveRecording, Future[T]], None],
    ) -> Job[T]:
        """Return the recording's next job, which the caller starts. `callback` runs in this thread when it ends."""

        def end_job() -> None:
            recording.job = None
            callback(recording, job.future)

        job = Job(function)
        recording.job = job.future
        self._callbacks.add_when_done(job.future, end_job)
        return job

    def _report_progress(self, recording: ActiveRecording) -> None:
        writer = recording.writer
        if writer and not writer.poll_seconds:  # that of a growing recording reports its lag instead
            recording.remaining_readouts = writer.plan.status.count_remaining_readouts(writer.missing_items)
            remaining = self._waiting_readouts + sum(active.remaining_readouts for active in self._active)
            self._listener(ProgressEvent(max(0.0, self._total_readouts - remaining), self._total_readouts))

    def _rebalance_states(self) -> None:
        """End the passes that would leave a new worker idle. They start again from their checkpoints."""
        for recording in self._dispatcher.find_unbalanced_recordings():
            recording.needs_new_workers = True
        segment_count = sum(len(recording.plan.status.segments) for recording in self._active)
        if segment_count < len(self._pool.get_ready_workers(SHARED_POOL)):
            for recording in self._active:
                if recording.is_fused and any(queue.stateful_assignments for queue in recording.queues):
                    recording.is_fused, recording.needs_new_workers = False, True

    def _close_recordings(self) -> None:
        """Commit the finished tasks of a run that is stopped, and release its locks."""

        def close_recording(recording: ActiveRecording) -> None:
            if recording.job and not recording.job.cancel():
                wait([recording.job])
            try:
                with contextlib.suppress(SpikelineError):
                    if recording.writer and recording.finished_tasks and not recording.is_closed:
                        recording.writer.commit(recording.finished_tasks)
            finally:
                recording.close_writer()

        jobs = {recording: Job(partial(close_recording, recording)) for recording in self._active}
        for job in jobs.values():
            job.start_thread()
        wait([job.future for job in jobs.values()], OPENING_TIMEOUT_SECONDS)
        wait([job.future for recording, job in jobs.items() if recording.writer])
