"""The plan of a whole run. It is checked before anything is written, and a dry run prints it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from spikeline.core.units import format_bytes, format_count
from spikeline.errors import ResourceError, SpikelineError
from spikeline.parameters import format_parameter
from spikeline.pipeline.planning.placement import SHARED_POOL, Placement
from spikeline.pipeline.planning.recording_plan import BACKWARD, RecordingPlan, plan_recording
from spikeline.pipeline.planning.recording_status import RecordingStatus
from spikeline.pipeline.request import RunRequest


@dataclass(frozen=True)
class RunPlan:
    """What a run will do.

    Attributes:
        request: The graph, the store and the options.
        placement: The workers.
        fuse_stateful: Whether stateless stages share tasks with stateful ones.
        recordings: The plan of each recording that can run.
        errors: By name, why each other recording cannot.
    """

    request: RunRequest
    placement: Placement
    fuse_stateful: bool
    recordings: tuple[RecordingPlan, ...]
    errors: Mapping[str, str]

    @property
    def pending_recordings(self) -> list[RecordingPlan]:
        """The recordings that must be locked, to compute, extend, verify or retime their outputs."""
        return [plan for plan in self.recordings if has_pending_work(self.request, plan.status)]

    @property
    def remaining_bytes(self) -> int:
        return sum(plan.status.remaining_bytes for plan in self.recordings)

    def check_disk_space(self) -> None:
        """Raise `ResourceError` if the outputs, uncompressed, exceed the free space and that of replaced outputs."""
        store = self.request.store
        if (free_bytes := store.get_free_bytes()) is None:
            return
        for plan in self.recordings:
            for stale in plan.status.stale_outputs.values():
                if stale.output:
                    free_bytes += sum(file.size for file in stale.output.array.directory.list_directory())
        if self.remaining_bytes > free_bytes:
            raise ResourceError(
                f"the outputs need up to {format_bytes(self.remaining_bytes)} before compression, "
                f"and the disk of {store.root} has {format_bytes(free_bytes)} free"
            )

    def __str__(self) -> str:
        lines = [f"executor: {self.placement.executor_name}"]
        worker_counts = Counter((spec.pool_name, spec.device, spec.thread_count) for spec in self.placement.workers)
        for (pool_name, device, thread_count), count in worker_counts.items():
            pool = f"for {pool_name}" if pool_name else "shared"
            lines.append(f"workers: {count} {pool}, on {device}, {format_count(thread_count, 'thread')}")
        for plan in self.recordings:
            lines += self._format_recording(plan)
        lines += [f"{name}: cannot run: {message}" for name, message in self.errors.items()]
        return "\n".join([*lines, f"to write: up to {format_bytes(self.remaining_bytes)} in {self.request.store.root}"])

    def _format_recording(self, plan: RecordingPlan) -> Iterator[str]:
        status, layout = plan.status, plan.status.recording.layout
        yield f"{status.name}: {layout.width}x{layout.height}, from {status.source.location}"
        inputs = {edge for node in status.nodes_to_compute for edge in status.graph.get_task_inputs(node)}
        for edge in dict.fromkeys([*status.persisted_edges, *sorted(inputs & status.reusable_edges)]):
            series = status.series[edge]
            size = f"{format_count(len(series), 'item')}, {format_bytes(len(series) * series.item_bytes)}"
            yield f"  {edge}: {self._format_action(status, edge)}; {size}"
        for pass_plan in plan.passes:
            for group in pass_plan.groups:
                stateful_order = "in reverse order" if pass_plan.direction == BACKWARD else "in order"
                order = stateful_order if group.stateful else "in any order"
                pool = "its own" if group.pool_name else "shared"
                yield f"  run {' + '.join(group.stage_names)}: {order}, on {pool} workers"
        if memory := plan.memory:
            yield (
                f"  chunks of {format_count(plan.chunk_size, 'read-out')}, "
                f"{format_count(len(status.segments), 'segment')}; "
                f"memory about {format_bytes(memory.required_bytes)} of {format_bytes(memory.budget_bytes)}"
            )

    def _format_action(self, status: RecordingStatus, edge: str) -> str:
        if stale := status.stale_outputs.get(edge):
            action = "replace" if self.request.overwrite else f"needs {format_parameter('overwrite', True)}"
            return f"{action} ({stale.reason})"
        missing_count = len(status.get_missing_items(edge))
        if missing_count == len(status.series[edge]):
            return "compute"
        if edge in status.extensions:
            return f"extend, {missing_count:,} to go"
        return f"resume, {missing_count:,} to go" if missing_count else "reuse"


def build_run_plan(
    request: RunRequest, statuses: Sequence[RecordingStatus], errors: Mapping[str, SpikelineError], placement: Placement
) -> RunPlan:
    """Plan every recording in `statuses`. One that cannot be planned is added to a copy of `errors`."""
    segment_count = sum(len(status.segments) for status in statuses if has_pending_work(request, status))
    fuse_stateful = should_fuse_stateful(segment_count, placement)
    plans, all_errors = [], {name: str(error) for name, error in errors.items()}
    for status in statuses:
        try:
            plans.append(plan_recording(request, status, placement, fuse_stateful=fuse_stateful))
        except SpikelineError as error:
            all_errors[status.name] = str(error)
    return RunPlan(request, placement, fuse_stateful, tuple(plans), all_errors)


def should_fuse_stateful(segment_count: int, placement: Placement) -> bool:
    """With a segment for every worker, there is nothing to gain from spreading one segment over several."""
    return segment_count >= sum(spec.pool_name == SHARED_POOL for spec in placement.workers)


def has_pending_work(request: RunRequest, status: RecordingStatus) -> bool:
    """Return whether the run must compute, follow, extend, verify or retime any output of the recording."""
    return bool(
        status.unfinished_edges or status.extensions or status.outputs_to_retime or status.is_growing or request.verify
    )
