"""The saved states of one pass over one segment."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from spikeline.core.hashing import hash_json
from spikeline.core.range_set import RangeSet
from spikeline.errors import CorruptStoreError
from spikeline.pipeline.planning.chunk_dependencies import ChunkDependencies
from spikeline.pipeline.planning.recording_status import RecordingStatus
from spikeline.pipeline.planning.task_generator import ScheduledTask
from spikeline.pipeline.planning.tasks import StageCall, Task
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.store import Store


def _compute_key(status: RecordingStatus, stage_name: str, initial_readout: int, segment_start: int) -> str:
    """The key covers everything that determines the state, and names its directory in the store."""
    key: list[object] = [status.fingerprints.by_edge[stage_name], initial_readout]
    if (source_id := status.provenance.source_id) != status.recording.identity["content"]:
        key.append(source_id)  # a change that the fingerprint may not cover
    if len(status.segments) > 1:  # two segments may start from one boundary, and must not prune each other's files
        key.append(segment_start)
    return hash_json(key)


def get_extension_keys(status: RecordingStatus, edge: str) -> dict[str, str]:
    """Return, by stateful stage, the key of the checkpoints from which a longer run would continue `edge`."""
    nodes = status.graph.get_upstream_nodes([edge]) if status.final_item_counts[edge] else []
    return {node.name: _compute_key(status, node.name, 0, 0) for node in nodes if node.stage.stateful}


def copy_final_checkpoints(store: Store, status: RecordingStatus, edge: str) -> None:
    """Copy the checkpoints that remain valid when the output of `edge` is extended, from their old keys to the new."""
    extension = status.extensions[edge]
    for stage_name, key in get_extension_keys(status, edge).items():
        if old_key := extension.output.record.checkpoint_keys.get(stage_name):
            old, new = (store.get_checkpoint_store(status.name, name) for name in (old_key, key))
            for boundary in old.list_boundaries():
                if boundary <= extension.final_boundaries[stage_name]:
                    with contextlib.suppress(CorruptStoreError):  # the state is computed again from an earlier one
                        new.save(boundary, old.load(boundary))


class CheckpointTracker:
    """Finds the checkpoints of each stateful stage, follows new ones, and names those that are obsolete.

    Attributes:
        stores: By stage, where its state is saved.
        boundaries: By stage, the chunk boundaries that have a checkpoint.
    """

    def __init__(self, store: Store, dependencies: ChunkDependencies, missing_items: Mapping[str, RangeSet]) -> None:
        """List the checkpoints, and verify those from which `missing_items`, by edge, would be computed."""
        self._dependencies, self._chunk_size = dependencies, dependencies.plan.chunk_size
        name = dependencies.plan.status.name
        self.stores = {
            stage_name: store.get_checkpoint_store(name, self._compute_key(stage_name))
            for stage_name in dependencies.initial_boundaries
        }
        self.boundaries = {
            stage_name: {
                readout // self._chunk_size
                for readout in checkpoints.list_boundaries()
                if not readout % self._chunk_size
            }
            for stage_name, checkpoints in self.stores.items()
        }
        while any(self.boundaries.values()) and not self._verify_entry_checkpoints(missing_items):
            pass

    def record_task(self, task: Task) -> None:
        """Note the checkpoints that the finished `task` has saved."""
        for call in task.stage_calls:
            if call.state_spec and call.state_spec.output_boundary is not None:
                self.boundaries[call.stage_name].add(call.state_spec.output_boundary // self._chunk_size)

    def request_last_checkpoints(self, tasks: Iterable[ScheduledTask]) -> Iterator[ScheduledTask]:
        """Yield `tasks`, so that the state is also saved after a stage's last chunk, if that chunk is complete."""

        def add_output_boundary(call: StageCall) -> StageCall:
            spec, (edge, series) = call.state_spec, next(iter(call.outputs.items()))
            if not spec or spec.output_boundary is not None:
                return call
            if len(series) < self._dependencies.get_items_per_chunk(edge):
                return call
            boundary = spec.input_boundary + self._chunk_size
            return replace(call, state_spec=replace(spec, output_boundary=boundary, has_next_task=False))

        for scheduled in tasks:
            calls = tuple(map(add_output_boundary, scheduled.task.stage_calls))
            scheduled.task = replace(scheduled.task, stage_calls=calls)
            yield scheduled

    def prune(self, missing_items: Mapping[str, RangeSet]) -> list[Location]:
        """Forget the checkpoints that neither a resumed nor an extended run would start from, and return their files.

        Args:
            missing_items: By edge, the items that are not committed.
        """
        files: list[Location] = []
        if not self.stores:
            return files
        direction, status = self._dependencies.pass_plan.direction, self._dependencies.plan.status
        resume_entries = self._find_entry_boundaries(missing_items)
        extension_entries = self._find_entry_boundaries(self._get_extension_items())
        for name, boundaries in self.boundaries.items():
            entry = resume_entries.get(name)
            if status.is_growing and name in extension_entries:
                entry = extension_entries[name] if entry is None else min(extension_entries[name], entry)
            if entry is not None:
                obsolete = {boundary for boundary in boundaries if direction * (boundary - entry) < 0}
            else:
                obsolete = set(boundaries) if name in extension_entries else set()
            for boundary in obsolete - {extension_entries.get(name)}:
                files.append(self.stores[name].get_file(boundary * self._chunk_size))
                boundaries.remove(boundary)
        return files

    def _find_entry_boundaries(self, missing_items: Mapping[str, RangeSet]) -> dict[str, int]:
        """Return, for each stateful stage that `missing_items` depend on, the boundary at which it would start."""
        required = self._dependencies.find_required_chunks(missing_items, self.boundaries)
        return {
            name: self._dependencies.get_entry_boundary(required[name].bounding_range)
            for name in self.boundaries
            if required[name]
        }

    def _get_extension_items(self) -> dict[str, RangeSet]:
        """Return, by target edge, the first item that a longer run computes again, or else the last item."""
        status, items = self._dependencies.plan.status, {}
        for edge in self._dependencies.pass_plan.targets:
            final_count = status.final_item_counts[edge]
            index = min(final_count, len(status.series[edge]) - 1)
            items[edge] = RangeSet.from_ranges([range(index, index + 1)] if final_count else [])
        return items

    def _compute_key(self, stage_name: str) -> str:
        initial_readout = self._dependencies.initial_boundaries[stage_name] * self._chunk_size
        status, segment = self._dependencies.plan.status, self._dependencies.segment
        return _compute_key(status, stage_name, initial_readout, segment.start)

    def _verify_entry_checkpoints(self, missing_items: Mapping[str, RangeSet]) -> bool:
        """Return whether the checkpoints that the pass would load are intact. The first that is not is deleted."""
        for name, boundary in self._find_entry_boundaries(missing_items).items():
            if boundary in self.boundaries[name]:
                try:
                    self.stores[name].load(boundary * self._chunk_size)
                except CorruptStoreError:  # an earlier checkpoint, or the empty state, serves instead
                    self.stores[name].get_file(boundary * self._chunk_size).remove()
                    self.boundaries[name].remove(boundary)
                    return False
        return True
