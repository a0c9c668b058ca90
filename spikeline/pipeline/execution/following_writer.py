"""The writer of a recording that grows. Each pass computes the items that have become final since the previous one."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from spikeline.core.events import Listener
from spikeline.core.range_set import RangeSet
from spikeline.core.series import Series
from spikeline.errors import StoreError
from spikeline.pipeline.execution.lag_reporter import LagReporter
from spikeline.pipeline.execution.recording_writer import FinishedTask, RecordingWriter, SegmentTasks
from spikeline.pipeline.graph.dag import RECORDING_EDGE
from spikeline.pipeline.planning.growing_status import get_lookahead, select_final_items
from spikeline.pipeline.planning.recording_plan import RecordingPlan
from spikeline.pipeline.planning.recording_status import RecordingStatus, select_readouts
from spikeline.pipeline.planning.run_plan import RunPlan
from spikeline.pipeline.request import RunRequest
from spikeline.storage.readers.dat.reader import DatRecording
from spikeline.storage.readers.discovery import RecordingSource
from spikeline.storage.readers.growing import GrowingSource, get_checked_end
from spikeline.storage.store.commit_record import CommitRecord
from spikeline.storage.store.layout import enable_merging
from spikeline.storage.store.output import Output
from spikeline.storage.store.shard_merger import MergeSubmitter
from spikeline.storage.store.source_checksums import SourceVerifier

FLUSH_SECONDS = 0.25  # after which the items of an incomplete chunk are committed, and later computed again
SCAN_INTERVAL_SECONDS = 0.1  # between snapshots of a recording that is still so short that each one is scanned
METADATA_INTERVAL_SECONDS = 5  # between updates of the array shapes that other Zarr readers see


def find_usable_stop(request: RunRequest, status: RecordingStatus, recording: DatRecording) -> int | None:
    """Return the end of the read-outs that can be used so far, or None if all that the request needs have arrived."""
    checked_end, stop = get_checked_end(recording), select_readouts(request, recording.readouts, status.rate).stop
    is_complete = stop < recording.readouts.stop and stop + get_lookahead(status.graph) <= checked_end
    return None if is_complete else min(stop, checked_end)


def _get_indices(series: Series) -> RangeSet:
    return RangeSet.from_ranges([range(len(series))])


class FollowingWriter(RecordingWriter):
    """Keeps the recording's lock until its source ends, and then finishes the outputs by an ordinary extension."""

    def __init__(
        self,
        run_plan: RunPlan,
        plan: RecordingPlan,
        listener: Listener,
        submit_merge: MergeSubmitter,
        *,
        source: GrowingSource,
    ) -> None:
        """Lock the recording, and prepare its outputs for growth.

        Args:
            run_plan: Its request has the chunk size.
            plan: Its status is that of a snapshot that has final items.
            listener: Gets the notices and the lag.
            submit_merge: Runs the merges of shards.
            source: The recording.
        """
        self._source, self._chunk_size = source, plan.chunk_size
        self._lag_reporter = LagReporter(source, plan.chunk_size, listener)
        self._snapshot_byte_count, self.poll_seconds = 0, source.poll_seconds
        self._pass_time = self._scan_time = self._metadata_time = time.monotonic()
        self._metadata_lengths: dict[str, int] = {}
        self._snapshot = cast(DatRecording, plan.status.recording)
        super().__init__(run_plan, plan, listener, submit_merge)

    def start_next_pass(self) -> list[SegmentTasks]:
        """Wait until there are new final items or the source has ended, and return the tasks for them."""
        while self.plan.status.is_growing and not any(self.missing_items.values()):
            self._source.poll()
            if self._source.has_ended:
                self._finish_outputs()
            elif not self._grow_outputs(allow_flush=True):
                self._lag_reporter.report_lag(self.plan.status, self.missing_items)
                time.sleep(self._source.poll_seconds)
            self._update_array_metadata()
        if outputs := self._find_outputs_to_merge():  # no task is in flight, so none has the previous layout
            for output in outputs:
                output.record = enable_merging(output.record)
            self._recording.prepare_outputs(outputs)
        return super().start_next_pass()

    def start_overlapping_pass(self) -> SegmentTasks | None:
        """Return the tasks of new whole chunks, unless they need a state or a shard of the tasks in flight."""
        status = self.plan.status
        series = {edge: status.series[edge] for edge in status.persisted_edges}
        if not status.is_growing or self._source.has_ended or any(status.graph.directions.values()):
            return None
        if any(len(items) * items.readouts.step % self._chunk_size for items in series.values()):
            return None
        if self._find_outputs_to_merge() or not self._grow_outputs(allow_flush=False):
            return None
        outputs = {
            edge: Output(output.directory, replace(output.record, committed_items=_get_indices(series[edge])))
            for edge, output in self._outputs.items()
        }
        (pass_plan,), (segment,) = self.plan.passes, self.plan.status.segments
        return self._generate_tasks(pass_plan, segment, outputs)

    def poll_source(self) -> None:
        """Poll the source, which may end or grow during a long pass, and report the lag."""
        self._source.poll()
        self._lag_reporter.report_lag(self.plan.status, self.missing_items)

    def commit(self, finished_tasks: Sequence[FinishedTask]) -> bool:
        """Commit, tell the source which frames are processed, and update the array shapes if that is due."""
        has_items = super().commit(finished_tasks)
        if starts := [done.task.recording_input[1].start for done in finished_tasks if done.task.recording_input]:
            self._source.mark_processed(min(starts))
        self._update_array_metadata()
        return has_items

    def _read_status(self, source: RecordingSource, verifier: SourceVerifier) -> RecordingStatus:
        status = super()._read_status(source, verifier)
        if not status.is_growing:
            return status
        stop = self.plan.status.series[RECORDING_EDGE].readouts.stop
        final_status = select_final_items(status, status.recording, stop, status.current_outputs, None)
        if not final_status:
            raise StoreError(f"another run has changed {self._store.root / status.name}; repeat the command")
        return final_status

    def _notify_continuation(self, edge: str, record: CommitRecord) -> None:
        if self.plan.status.is_growing:  # the extension at the end is part of following
            super()._notify_continuation(edge, record)

    def _check_source(self, *, thorough: bool) -> None:
        self._source.check_unchanged()

    def _grow_outputs(self, *, allow_flush: bool) -> bool:
        """Plan the items that have become final, and return whether there are any.

        They end with a whole chunk, unless `allow_flush` is set and no chunk was completed in `FLUSH_SECONDS`.
        """
        source, status, now = self._source, self.plan.status, time.monotonic()
        is_flush_due = allow_flush and now > self._pass_time + FLUSH_SECONDS
        is_snapshot_allowed = not source.needs_scan or now > self._scan_time + SCAN_INTERVAL_SECONDS
        if source.byte_count != self._snapshot_byte_count and is_snapshot_allowed:
            self._scan_time = now
            self._snapshot, self._snapshot_byte_count = source.open_snapshot() or self._snapshot, source.byte_count
        elif not is_flush_due:
            return False
        if (stop := find_usable_stop(self._run_plan.request, status, self._snapshot)) is None:
            source.end()
            return False
        if is_flush_due:
            self._pass_time = now
        for chunk_size in (self._chunk_size, None)[: 1 + is_flush_due]:
            grown = select_final_items(status, self._snapshot, stop, self._outputs, chunk_size)
            if grown and any(len(grown.series[edge]) > len(status.series[edge]) for edge in status.persisted_edges):
                for edge, output in self._outputs.items():
                    output.record = replace(output.record, series=grown.series[edge])
                self._replan(grown)
                self._pass_time = now
                return True
        return False

    def _find_outputs_to_merge(self) -> list[Output]:
        """Return the growing outputs that have too many parts, and are not merged yet."""
        outputs = [output for output in self._outputs.values() if output.record.is_growing]
        return [output for output in outputs if enable_merging(output.record) is not output.record]

    def _update_array_metadata(self) -> None:
        if self.plan.status.is_growing and time.monotonic() > self._metadata_time + METADATA_INTERVAL_SECONDS:
            self._metadata_time = time.monotonic()
            for edge, output in self._outputs.items():
                if self._metadata_lengths.get(edge) != len(output.record.series):
                    self._metadata_lengths[edge] = len(output.record.series)
                    output.write_array_metadata()

    def _finish_outputs(self) -> None:
        source = self._source.get_final_source()
        assert source.opened_recording
        records = (output.record for output in self._outputs.values())
        checksums = [entry for record in records for entry in record.source_checksums]
        if not self._source.is_trusted:
            self._notify(f"{source.name}: finishing, after a check that the frames read so far are unchanged")
        self._open_outputs(
            source, SourceVerifier(source.opened_recording, checksums if self._source.is_trusted else ())
        )
