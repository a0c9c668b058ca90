"""Runs a graph on a source that is still being written, and finishes the outputs when it ends."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

from spikeline.core.events import Event, Listener, NoticeEvent
from spikeline.core.units import parse_readouts
from spikeline.errors import InputError, ParameterError, SpikelineError, StaleOutputError
from spikeline.parameters import format_parameter
from spikeline.pipeline.execution.following_writer import FollowingWriter, find_usable_stop
from spikeline.pipeline.execution.recording_writer import RecordingWriter
from spikeline.pipeline.execution.repeated_notice import RepeatedNotice
from spikeline.pipeline.execution.scheduler import Scheduler, WriterFactory
from spikeline.pipeline.execution.worker_pool import WorkerPool
from spikeline.pipeline.executors.selection import select_executor
from spikeline.pipeline.graph.striding import parse_stride
from spikeline.pipeline.planning.growing_status import check_runs_forward, plan_unbounded_recording, select_final_items
from spikeline.pipeline.planning.recording_plan import RecordingPlan
from spikeline.pipeline.planning.recording_status import (
    RecordingStatus,
    ShortCaptureError,
    StartBeyondEndError,
    check_not_stale,
    get_recording_status,
)
from spikeline.pipeline.planning.run_plan import RunPlan, build_run_plan, should_fuse_stateful
from spikeline.pipeline.report import Report, RunFailedError
from spikeline.pipeline.request import RunRequest
from spikeline.pipeline.runner import open_worker_pool, run_with_cpu_fallback, save_report, summarize_reader_notes
from spikeline.stages.runtime.gpu_devices import UnusableGpuError
from spikeline.storage.capture_writer import CaptureWriter
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.capture import CaptureMetadata
from spikeline.storage.readers.dat.reader import DatRecording
from spikeline.storage.readers.growing import (
    LOCAL_POLL_SECONDS,
    GrowingCapture,
    GrowingSource,
    StopCondition,
    open_growing_source,
)

RETRY_SECONDS = 0.05  # between attempts to open a recording that is too short


def follow_location(
    request: RunRequest, location: Location, listener: Listener, *, idle_timeout: float | None, join: bool | None
) -> Report:
    """Run `request` on a file or a directory of parts as it grows, until Ctrl-C or `idle_timeout` seconds of no data.

    Raises:
        RunFailedError: The recording failed.
    """
    _check_request(request)
    with _stop_on_interrupt(idle_timeout) as stop:
        source = open_growing_source(location, request.reader_options, stop, join=join)
        report = run_with_cpu_fallback(
            lambda request: _Follower(request, stop, listener).run([source]), request, listener
        )
    if report.failed:
        raise RunFailedError(report)
    return report


def follow_buffers(
    request: RunRequest, buffers: Iterable[Any], listener: Listener, *, idle_timeout: float | None, name: str
) -> Report:
    """Capture `buffers` in the store as the recording `name`, and run `request` on the part that is durable.

    Standard input is captured at once. An iterable is first read when the stages are loaded, because loading holds the
    GIL for longer than a driver's buffers last. The capture continues if the graph fails, until `buffers` ends, Ctrl-C,
    or `idle_timeout` seconds of no data.

    Raises:
        RunFailedError: The graph or the source failed. Everything that was received is in the store.
    """
    _check_request(request)
    if request.start is not None:
        raise ParameterError(f"{format_parameter('start')} does not apply to a live source; leave it out")
    stop_readout = None if request.stop is None else parse_readouts(request.stop, request.rate)
    parse_stride(request.stride, request.rate)  # a live source has no other rate, so an error is final
    if request.chunk is not None:
        parse_readouts(request.chunk, request.rate)
    metadata = CaptureMetadata(request.reader_options, request.rate)
    with (
        _stop_on_interrupt(idle_timeout) as stop,
        CaptureWriter(buffers, request.store, name, metadata, stop) as writer,
    ):

        def run_captures(request: RunRequest) -> Report:
            follower = _Follower(request, stop, listener, is_live=True)
            return follower.run(_iter_captures(writer, stop_readout, follower.report))

        try:
            report = run_with_cpu_fallback(run_captures, request, listener)
        except SpikelineError as error:
            if not writer.has_started:
                raise
            if not writer.has_ended:
                listener(NoticeEvent(f"{error}; the live source is still captured, until it ends or Ctrl-C"))
            for _ in _iter_captures(writer, stop_readout, Report("")):
                pass
            raise
    if not writer.captures[0].durable_bytes:
        report.failed[name] = str(writer.error or "the live source delivered no data")
    elif writer.error:
        report.failed[f"{name} (source)"] = str(writer.error)
    if report.failed:
        raise RunFailedError(report) from writer.error
    return report


def _check_request(request: RunRequest) -> None:
    conflicts = {"segments": request.segment_count > 1, "verify": request.verify, "dry_run": request.dry_run}
    for name in filter(conflicts.__getitem__, conflicts):
        raise ParameterError(
            f"{format_parameter(name)} needs a finished recording, so it cannot be used while following"
        )
    check_runs_forward(request.graph)
    _ = request.stage_identities  # reject bad weights before any data is read
    request.store.check_writable(repair=False)


@contextlib.contextmanager
def _stop_on_interrupt(idle_timeout: float | None) -> Iterator[StopCondition]:
    """Yield a condition that the first Ctrl-C meets. The second one is handled as before."""
    stop, previous_handler = StopCondition(idle_timeout), signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous_handler):
        yield stop
        return

    def handle_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, previous_handler)
        stop.interrupted.set()

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _iter_captures(writer: CaptureWriter, stop_readout: int | None, report: Report) -> Iterator[GrowingSource]:
    """Yield each capture when it begins, until the source ends or `stop_readout` has arrived."""
    writer.start_receiving()
    index, source = 0, None
    while True:
        has_ended = writer.has_ended
        if source and stop_readout is not None:
            source.poll()
            if source.readout_stop >= stop_readout:
                return
        if index < len(writer.captures):
            capture, index = writer.captures[index], index + 1
            if gap := capture.metadata.gap:
                report.gaps[capture.name] = gap.last_sequence_number, gap.next_sequence_number
            yield (source := GrowingCapture(capture))
        elif has_ended:
            return
        else:
            time.sleep(LOCAL_POLL_SECONDS)


class _Follower:
    """Follows one source after another with the same workers.

    Attributes:
        report: The outcome so far.
    """

    def __init__(self, request: RunRequest, stop: StopCondition, listener: Listener, *, is_live: bool = False) -> None:
        self._request, self._stop, self._listener, self._is_live = request, stop, listener, is_live
        self._stack = contextlib.ExitStack()
        self._pool: WorkerPool | None = None
        self._has_reported_interrupt = False
        self.report = Report(str(request.store.root))

    def run(self, sources: Iterable[GrowingSource]) -> Report:
        request, start_time = self._request, time.monotonic()
        with self._stack:
            self._executor = self._stack.enter_context(select_executor(request, request.graph, [], self._listener))
            self._placement = self._executor.place_workers(request.graph, request.device)
            request.store.create()
            self._stack.callback(save_report, request.store, self.report, start_time)
            if self._placement.device == "cpu":  # a GPU's memory is planned for the frame size, which is not known yet
                self._start_workers([])
            for source in sources:
                name = source.source.name
                self.report.recordings.append(name)
                try:
                    self._follow_source(source)
                except ShortCaptureError as error:
                    self.report.skipped[name] = str(error)
                    self._listener(NoticeEvent(f"skipped {name}: {error}"))
                except SpikelineError as error:
                    if isinstance(error, StaleOutputError | UnusableGpuError) or (self._pool and self._pool.is_closed):
                        raise
                    self.report.failed[name] = str(error)
                if self._is_live and source.byte_count and name in self.report.failed:
                    self._listener(NoticeEvent(f"{name}: {self.report.failed[name]}\nIts spikes are still captured."))
            if len(self.report.skipped) == len(self.report.recordings):  # no capture gave an output
                self.report.failed, self.report.skipped = self.report.skipped, {}
        return self.report

    def _start_workers(self, plans: list[RecordingPlan]) -> WorkerPool:
        if not self._pool:
            request, placement = self._request, self._placement
            pool = self._stack.enter_context(
                open_worker_pool(request, request.graph, placement, plans, self._executor, self.report, self._listener)
            )
            pool.start()
            self._pool = pool
        return self._pool

    def _follow_source(self, source: GrowingSource) -> None:
        request, listener = self._request, self._listener
        open_writer: WriterFactory = RecordingWriter
        if waited := self._wait_for_final_items(source):
            status, unbounded = waited
            request = replace(request, chunk=unbounded.chunk_size)
            recording_plan = RecordingPlan(status, unbounded.chunk_size)
            fuse_stateful = should_fuse_stateful(1, self._placement)
            plan = RunPlan(request, self._placement, fuse_stateful, (recording_plan,), {})
            open_writer, sized_plans = partial(FollowingWriter, source=source), [unbounded]
        else:
            finished = source.get_final_source()
            assert finished.opened_recording
            status = get_recording_status(request, finished, finished.opened_recording)
            check_not_stale(request, [status])
            plan = build_run_plan(request, [status], {}, self._placement)
            self.report.failed |= plan.errors
            sized_plans = plan.pending_recordings
        for text in summarize_reader_notes([status]):
            listener(NoticeEvent(text))
        if plan.pending_recordings:
            plan.check_disk_space()
            pool = self._start_workers(sized_plans)
            Scheduler(plan, pool, self.report, self._forward_event, open_writer).run_recordings()
        elif not plan.errors:
            self.report.add_finished_recording(status, set())

    def _forward_event(self, event: Event) -> None:
        if self._stop.interrupted.is_set() and not self._has_reported_interrupt:
            self._has_reported_interrupt = True
            self._listener(NoticeEvent("finishing the outputs; a second Ctrl-C leaves them unfinished"))
        self._listener(event)

    def _wait_for_final_items(self, source: GrowingSource) -> tuple[RecordingStatus, RecordingPlan] | None:
        """Return the first status that has final items and its unbounded plan, or None if the source ends first."""
        request, byte_count, notice = self._request, 0, RepeatedNotice(self._listener)
        while True:
            source.poll()
            if source.has_ended:
                return None
            if source.byte_count != byte_count:
                byte_count = source.byte_count
                if status := self._get_status(source):
                    check_not_stale(request, [status])
                    unbounded = plan_unbounded_recording(request, status, self._placement)
                    snapshot = cast(DatRecording, status.recording)
                    if (stop := find_usable_stop(request, status, snapshot)) is None:
                        source.end()
                    elif final_status := select_final_items(status, snapshot, stop, status.current_outputs, None):
                        return final_status, unbounded
            notice.update_text(source.describe_wait())
            time.sleep(max(source.poll_seconds, RETRY_SECONDS * bool(byte_count)))

    def _get_status(self, source: GrowingSource) -> RecordingStatus | None:
        """Return the status of a new snapshot, or None if it has too few read-outs."""
        request = self._request
        if not (recording := source.open_snapshot(reopen=True)):
            return None
        try:
            return get_recording_status(request, source.source, recording)
        except StartBeyondEndError:
            return None
        except InputError:
            if request.stop is not None and parse_readouts(request.stop, request.rate) <= recording.readouts.stop:
                raise
            return None
