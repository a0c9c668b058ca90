"""One recording while it is being written: its lock, its outputs and its commits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from spikeline.core.events import Listener, NoticeEvent
from spikeline.core.range_set import RangeSet
from spikeline.core.series import SPIKES
from spikeline.errors import CorruptStoreError
from spikeline.pipeline.execution.checkpoint_tracker import (
    CheckpointTracker,
    copy_final_checkpoints,
    get_extension_keys,
)
from spikeline.pipeline.execution.source_monitor import SourceChangedError, SourceMonitor
from spikeline.pipeline.planning.camera_bytes import needs_residuals, read_file_ends
from spikeline.pipeline.planning.chunk_dependencies import ChunkDependencies
from spikeline.pipeline.planning.output_status import OutputState
from spikeline.pipeline.planning.recording_plan import PassPlan, RecordingPlan, plan_passes, plan_recording
from spikeline.pipeline.planning.recording_status import (
    STATUS_THREAD_COUNT,
    RecordingStatus,
    check_not_stale,
    get_recording_status,
)
from spikeline.pipeline.planning.run_plan import RunPlan
from spikeline.pipeline.planning.task_generator import ScheduledTask, TaskGenerator
from spikeline.pipeline.planning.tasks import Task, TaskResult
from spikeline.storage.filesystem.location import remove_files
from spikeline.storage.readers.discovery import RecordingSource
from spikeline.storage.readers.ingested import IngestedRecording
from spikeline.storage.store.commit_record import CommitRecord, NewerFormatError
from spikeline.storage.store.layout import choose_part_layout, enable_merging
from spikeline.storage.store.locked_recording import Commit, LockedRecording
from spikeline.storage.store.output import Output
from spikeline.storage.store.shard_merger import MergeSubmitter
from spikeline.storage.store.source_checksums import SourceChecksum, SourceVerifier


@dataclass(frozen=True)
class SegmentTasks:
    """The tasks of one pass over one segment, the number of stage groups in each chunk, and their checkpoints."""

    tasks: Iterator[ScheduledTask]
    group_count: int
    checkpoints: CheckpointTracker


@dataclass(frozen=True)
class FinishedTask:
    """A task whose data and state are durable."""

    segment: SegmentTasks
    task: Task
    result: TaskResult


class RecordingWriter:
    """Holds a recording's lock, and alone changes its commit records. One thread at a time may call it.

    The iterators of its tasks do no I/O, and may advance during a commit.

    Attributes:
        plan: The recording's plan, made again once the lock was taken.
        written_edges: The outputs that this run has committed to.
        poll_seconds: For a growing recording, the interval at which the scheduler calls `poll_source`.
    """

    poll_seconds: float | None = None

    def __init__(
        self, run_plan: RunPlan, plan: RecordingPlan, listener: Listener, submit_merge: MergeSubmitter
    ) -> None:
        """Lock the recording, and create its missing outputs. The lock is released if that fails."""
        self._run_plan, self._store, self._listener = run_plan, run_plan.request.store, listener
        self.plan = plan
        self.written_edges: set[str] = set()
        self._outputs: dict[str, Output] = {}
        self._resolved_params: dict[str, dict[str, Any]] = {}
        self._segments: list[SegmentTasks] = []
        self._source_changed = False
        self._recording = LockedRecording(self._store, plan.status.name, self._notify, submit_merge)
        try:
            self._open_outputs(plan.status.source, plan.status.verifier)
        except BaseException:
            self._recording.close()
            raise

    @property
    def missing_items(self) -> dict[str, RangeSet]:
        """By edge, the items that are not committed yet."""
        return {edge: output.record.missing_items for edge, output in self._outputs.items()}

    def start_next_pass(self) -> list[SegmentTasks]:
        """Return the tasks of the first pass that is unfinished, from its last commit. None are left at the end."""
        missing_items = self.missing_items
        unfinished = (plan for plan in self.plan.passes if any(missing_items[edge] for edge in plan.targets))
        self._source_monitor.reset_assignments()
        if pass_plan := next(unfinished, None):
            self._segments = self._generate_segments(pass_plan)
        else:
            self._segments = []
            self._delete_checkpoints()
        return self._segments

    def split_stateful_stages(self) -> None:
        """From the next pass on, give stateless stages tasks of their own, which any worker can run."""
        self._run_plan = replace(self._run_plan, fuse_stateful=False)
        passes = plan_passes(self.plan.status, self._run_plan.placement, fuse_stateful=False)
        self.plan = replace(self.plan, passes=tuple(passes))

    def poll_source(self) -> None:
        """Observe a growing recording, and report the lag. A finished one needs nothing."""

    def start_overlapping_pass(self) -> SegmentTasks | None:
        """Return tasks that can begin before the current pass is committed. A finished recording has none."""
        return None

    def commit(self, finished_tasks: Sequence[FinishedTask]) -> bool:
        """Publish the items of `finished_tasks`, delete obsolete checkpoints, and return whether there were items."""
        new_items = self._record_results(finished_tasks)
        if not new_items or self._source_changed:
            return False
        missing_items = self.missing_items
        self._check_source(thorough=any(not missing_items[edge] - items for edge, items in new_items.items()))
        commits = []
        for edge, items in new_items.items():
            upstream = {node.name for node in self.plan.status.graph.get_upstream_nodes([edge])}
            resolved_params = {name: params for name, params in self._resolved_params.items() if name in upstream}
            checksums = {*self._initial_checksums[edge], *self._source_monitor.checksums}
            commits.append(Commit(self._outputs[edge], items, resolved_params, sorted(checksums)))
        self._recording.commit(commits)
        self.written_edges.update(new_items)
        missing_items = self.missing_items
        remove_files([file for segment in self._segments for file in segment.checkpoints.prune(missing_items)])
        return True

    def close(self) -> None:
        """Release the lock. No worker may be writing."""
        self._recording.close()

    def _notify(self, text: str) -> None:
        self._listener(NoticeEvent(text))

    def _record_results(self, finished_tasks: Sequence[FinishedTask]) -> dict[str, RangeSet]:
        """Note the checkpoints, parameters and checksums of `finished_tasks`, and return their items by edge."""
        item_ranges: dict[str, list[range]] = {}
        for finished in finished_tasks:
            finished.segment.checkpoints.record_task(finished.task)
            self._resolved_params |= finished.result.resolved_params
            for edge, write in finished.task.writes.items():
                item_ranges.setdefault(edge, []).append(write.items)
        self._source_monitor.add_checksums(entry for done in finished_tasks for entry in done.result.source_checksums)
        return {edge: RangeSet.from_ranges(ranges) for edge, ranges in item_ranges.items()}

    def _open_outputs(self, source: RecordingSource, verifier: SourceVerifier) -> None:
        """Plan for the recording of `verifier`, and make the outputs agree with that plan."""
        status = self._read_status(source, verifier)
        self._source_monitor = SourceMonitor(status, self._run_plan.request.reader_options)
        self._replan(status)
        self._prepare_outputs()
        self._initial_records = {edge: output.record for edge, output in self._outputs.items()}
        self._initial_checksums = {edge: self._collect_checksums(edge) for edge in status.persisted_edges}

    def _read_status(self, source: RecordingSource, verifier: SourceVerifier) -> RecordingStatus:
        """Read the store again, now that no other run can change it."""
        request = self._run_plan.request
        status = get_recording_status(request, source, verifier.recording, locked=True, verifier=verifier)
        if request.verify and isinstance(status.recording, IngestedRecording):
            status.recording.verify_chunks()
        check_not_stale(request, [status])
        return status

    def _replan(self, status: RecordingStatus) -> None:
        run_plan = self._run_plan
        self.plan = plan_recording(run_plan.request, status, run_plan.placement, fuse_stateful=run_plan.fuse_stateful)

    def _collect_checksums(self, edge: str) -> set[SourceChecksum]:
        """Return the source checksums of `edge`, and those of the stored outputs that it is computed from."""
        status = self.plan.status
        nodes = status.graph.get_upstream_nodes([edge], status.reusable_edges)
        stored_inputs = status.reusable_edges.intersection(name for node in nodes for name in node.inputs.values())
        return {entry for name in (edge, *stored_inputs) for entry in self._outputs[name].record.source_checksums}

    def _prepare_outputs(self) -> None:
        status, verify = self.plan.status, self._run_plan.request.verify
        for output_status in status.outputs.values():
            if output_status.reason and output_status.state is not OutputState.STALE:
                self._notify(f"repairing: {output_status.reason}")
        if verify and (names := [edge for edge, output in status.current_outputs.items() if output.record.format == 1]):
            self._notify(
                f"{status.name}: {', '.join(names)} has format 1, which records no checksums of the source, "
                "so only its own chunks were verified"
            )
        self._outputs = {edge: replace(output) for edge, output in status.current_outputs.items()}
        changed = {name: replace(output) for name, output in status.outputs_to_retime.items()}
        for edge in status.persisted_edges:
            output, extension = self._outputs.get(edge), status.extensions.get(edge)
            if extension:
                copy_final_checkpoints(self._store, status, edge)  # before the record loses their old keys
            if not output or not output.record.committed_items:
                output = self._outputs[edge] = Output(self._store.root / status.name / edge, self._build_record(edge))
            elif edge in status.unfinished_edges:
                self._notify_continuation(edge, output.record)
            elif edge not in changed and not verify and not extension:
                continue
            if extension:
                prefix_fingerprints, source = extension.output.record.prefix_fingerprints, str(status.source.location)
                output.record = replace(output.record, prefix_fingerprints=prefix_fingerprints, source=source)
            if extension or edge in status.unfinished_edges:
                output.record = replace(output.record, checkpoint_keys=get_extension_keys(status, edge))
            if extension or not output.record.committed_items:
                output.record = enable_merging(output.record)
            output.new_file_ends = read_file_ends(status, output)
            changed[edge] = output
        for output in changed.values():
            output.record = replace(output.record, rate=status.rate or output.record.rate)
        self._recording.prepare_outputs(changed.values(), repair=verify)

    def _notify_continuation(self, edge: str, record: CommitRecord) -> None:
        status = self.plan.status
        verb = "extending" if edge in status.extensions else "resuming"
        self._notify(f"{verb} {status.name}/{edge}: {len(record.committed_items):,} of {len(record.series):,} are done")

    def _build_record(self, edge: str) -> CommitRecord:
        status, series = self.plan.status, self.plan.status.series[edge]
        if status.is_growing:  # the layout must suit a whole task
            series = replace(series, readouts=range(0, self.plan.chunk_size, series.readouts.step))
        items_per_chunk, chunks_per_part = choose_part_layout(series, self.plan.chunk_size)
        return CommitRecord(
            series=status.series[edge],
            rate=status.rate,
            items_per_chunk=items_per_chunk,
            chunks_per_part=chunks_per_part,
            has_spike_codecs=series.kind == SPIKES,
            has_residuals=needs_residuals(status, edge),
            fingerprint=status.fingerprints.by_edge[edge],
            recipe=status.fingerprints.get_recipe(edge),
            source=str(status.source.location),
            source_id=status.provenance.source_id,
            origin=status.provenance.origin,
            source_checksums=status.provenance.source_checksums,
            graph=status.graph.to_document(),
            task_readout_count=self.plan.chunk_size,
            device=self._run_plan.placement.device,
        )

    def _generate_segments(self, pass_plan: PassPlan) -> list[SegmentTasks]:
        """Each segment lists and reads its checkpoints, so several are prepared concurrently."""
        segments = self.plan.status.segments
        if len(segments) == 1:
            return [self._generate_tasks(pass_plan, segments[0], self._outputs)]
        with ThreadPoolExecutor(STATUS_THREAD_COUNT) as pool:
            return list(pool.map(lambda segment: self._generate_tasks(pass_plan, segment, self._outputs), segments))

    def _generate_tasks(self, pass_plan: PassPlan, segment: range, outputs: Mapping[str, Output]) -> SegmentTasks:
        dependencies = ChunkDependencies(self.plan, pass_plan, segment)
        checkpoints = CheckpointTracker(
            self._store, dependencies, {edge: outputs[edge].record.missing_items for edge in pass_plan.targets}
        )
        generator = TaskGenerator(
            dependencies, outputs, checkpoints.stores, checkpoints.boundaries, self._get_recorded_params()
        )
        tasks = self._source_monitor.assign_checksum_ranges(generator.iter_tasks())
        if self.plan.status.is_growing:
            tasks = checkpoints.request_last_checkpoints(tasks)
        return SegmentTasks(tasks, len(pass_plan.groups), checkpoints)

    def _get_recorded_params(self) -> dict[str, dict[str, Any]]:
        """Return the precision and kernels of the first commit, unless that ran on another kind of device."""
        nodes, device = self.plan.status.graph.nodes, self._run_plan.placement.device
        records = (self._outputs[edge].record for edge in self.plan.status.unfinished_edges)
        return {
            name: params
            for record in records
            if record.missing_items and record.device == device
            for name, params in record.resolved_params.items()
            if name in nodes and params.keys() <= type(nodes[name].stage).model_fields.keys()
        }

    def _check_source(self, *, thorough: bool) -> None:
        try:
            self._source_monitor.check_unchanged(thorough=thorough)
        except SourceChangedError as error:
            self._source_changed = True
            if not error.earlier_commits_valid:  # they may mix two contents, so withdraw them
                for edge in self.plan.status.unfinished_edges:
                    record = self._initial_records[edge]
                    self._outputs[edge].record = record
                    self._recording.commit([Commit(self._outputs[edge], RangeSet(), {}, record.source_checksums)])
            raise

    def _delete_checkpoints(self) -> None:
        """Delete the checkpoints that no extension needs, unless an output of another graph is unfinished."""
        store, status = self._store, self.plan.status
        other_names = (name for name in store.list_outputs(status.name) if name not in status.persisted_edges)
        try:
            others = [output.record for name in other_names if (output := store.find_output(status.name, name))]
            if not any(record.missing_items for record in others):
                records = [*others, *(output.record for output in self._outputs.values())]
                keys = {key for record in records for key in record.checkpoint_keys.values()}
                store.delete_checkpoints(status.name, keys)
        except (CorruptStoreError, NewerFormatError) as error:
            self._notify(str(error))
