"""The tasks of one pass over one segment. They are generated lazily, so a recording's length costs no memory."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from spikeline.core.range_set import RangeSet, get_chunk_indices
from spikeline.core.series import find_index_slice
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Node, get_producer_name
from spikeline.pipeline.planning.chunk_dependencies import ChunkDependencies
from spikeline.pipeline.planning.fusion import FusedStages
from spikeline.pipeline.planning.recording_plan import FORWARD
from spikeline.pipeline.planning.sparse_reading import plan_sparse_reading
from spikeline.pipeline.planning.tasks import ChunkWrite, StageCall, StateOrigin, StateSpec, Task, TaskResult
from spikeline.stages.strided_invocation import StridedCall
from spikeline.storage.store.checkpoints import CheckpointStore
from spikeline.storage.store.output import Output

type TaskKey = tuple[FusedStages, int]  # a group and a chunk index
type ReadoutBounds = tuple[int, int]  # the first and the last read-out


@dataclass(eq=False)
class ScheduledTask:
    """A task with its scheduling state.

    Attributes:
        group: The stages that it runs.
        task: What is sent to the worker.
        dependencies: The tasks whose intermediate outputs it reads. Emptied on submission, so that those can be freed.
        submitted: Whether it was sent to a worker.
        result: What the worker returned, once it has.
        intermediate_outputs: The executor's reference to the values that later tasks read.
    """

    group: FusedStages
    task: Task
    dependencies: list[ScheduledTask]
    submitted: bool = False
    result: TaskResult | None = None
    intermediate_outputs: Any = field(default=None, repr=False)


class TaskGenerator:
    """Builds tasks from a snapshot of the outputs and checkpoints. It does no I/O."""

    def __init__(
        self,
        dependencies: ChunkDependencies,
        outputs: Mapping[str, Output],
        checkpoint_stores: Mapping[str, CheckpointStore],
        checkpoint_boundaries: Mapping[str, set[int]],
        resolved_params: Mapping[str, dict[str, Any]],
    ) -> None:
        """Work out the chunks to compute.

        Args:
            dependencies: The pass and the segment.
            outputs: By edge, the outputs that the pass writes or reads.
            checkpoint_stores: By stateful node, where its state is saved.
            checkpoint_boundaries: By stateful node, the boundaries that have an intact checkpoint.
            resolved_params: By node, the parameters that an earlier run chose from its hardware.
        """
        self._dependencies, self._pass, self._status = dependencies, dependencies.pass_plan, dependencies.plan.status
        self._checkpoint_stores, self._resolved_params = checkpoint_stores, resolved_params
        self._arrays = {edge: output.array for edge, output in outputs.items()}
        self._pass_id = secrets.token_hex(8)
        missing_items = {edge: outputs[edge].record.missing_items for edge in self._pass.targets}
        self._missing_chunks = {
            edge: dependencies.find_missing_chunks(edge, items) for edge, items in missing_items.items()
        }
        self._required_chunks = dependencies.find_required_chunks(missing_items, checkpoint_boundaries)
        self._group_by_stage = {name: group for group in self._pass.groups for name in group.stage_names}
        self._intermediate_edges = {
            edge
            for name, inputs in dependencies.computed_inputs.items()
            for edge in inputs
            if self._group_by_stage[get_producer_name(edge)] != self._group_by_stage[name]
        }

    def iter_tasks(self) -> Iterator[ScheduledTask]:
        """Yield every task after its dependencies. The groups advance through the recording together."""
        direction, max_distance = self._pass.direction, self._dependencies.get_max_dependency_distance()
        iterators = {group: self._iter_chunk_indices(group) for group in self._pass.groups}
        next_indices = {group: next(iterator, None) for group, iterator in iterators.items()}
        recent_tasks: dict[TaskKey, ScheduledTask] = {}

        def generate_through(group: FusedStages, last_index: int) -> Iterator[ScheduledTask]:
            while (index := next_indices[group]) is not None and direction * index <= direction * last_index:
                task, dependency_keys = self._build_task(group, index)
                for key in dependency_keys:
                    yield from generate_through(*key)
                recent_tasks[group, index] = ScheduledTask(group, task, [recent_tasks[key] for key in dependency_keys])
                next_indices[group] = next(iterators[group], None)
                yield recent_tasks[group, index]

        while positions := {group: direction * index for group, index in next_indices.items() if index is not None}:
            group = min(positions, key=positions.__getitem__)
            for key in [key for key in recent_tasks if direction * key[1] < positions[group] - max_distance]:
                del recent_tasks[key]
            yield from generate_through(group, direction * positions[group])

    def _iter_chunk_indices(self, group: FusedStages) -> Iterator[int]:
        spans = (span for name in group.stage_names for span in self._required_chunks[name].ranges)
        indices = RangeSet.from_ranges(spans)
        return iter(indices) if self._pass.direction == FORWARD else reversed(indices)

    def _build_task(self, group: FusedStages, chunk_index: int) -> tuple[Task, list[TaskKey]]:
        """Return the task, and the keys of the tasks whose intermediate outputs it reads."""
        calls, input_bounds = self._build_stage_calls(group, chunk_index)
        output_edges = [edge for call in calls if call.stage_name in group.stage_names for edge in call.outputs]
        recording_input = recording_windows = None
        if bounds := input_bounds.pop(RECORDING_EDGE, None):
            recording_input = self._status.recording, self._select_readouts(RECORDING_EDGE, bounds)
            calls, recording_windows = plan_sparse_reading(self._status.graph, self._status.context, calls)
        stored_inputs, intermediate_inputs = {}, {}
        dependency_positions: dict[TaskKey, int] = {}
        for edge, bounds in input_bounds.items():
            items = self._dependencies.find_items(edge, *bounds)
            if edge in self._pass.stored_edges:
                stored_inputs[edge] = self._arrays[edge], items
            elif edge in self._intermediate_edges and edge not in output_edges:
                producer_group = self._group_by_stage[get_producer_name(edge)]
                intermediate_inputs[edge] = tuple(
                    dependency_positions.setdefault((producer_group, index), len(dependency_positions))
                    for index in get_chunk_indices(items, self._dependencies.get_items_per_chunk(edge))
                )
        task = Task(
            recording_name=self._status.name,
            recording_input=recording_input,
            stored_inputs=stored_inputs,
            intermediate_inputs=intermediate_inputs,
            stage_calls=calls,
            writes={
                edge: self._build_write(edge, chunk_index)
                for edge in output_edges
                if chunk_index in self._missing_chunks.get(edge, ())
            },
            intermediate_outputs=tuple(edge for edge in output_edges if edge in self._intermediate_edges),
            recording_windows=recording_windows,
        )
        return task, list(dependency_positions)

    def _build_stage_calls(
        self, group: FusedStages, chunk_index: int
    ) -> tuple[tuple[StageCall, ...], dict[str, ReadoutBounds]]:
        """Return the calls of the group's stages and of the views that they read, and the bounds of every input."""
        calls: list[StageCall] = []
        input_bounds: dict[str, ReadoutBounds] = {}
        for name, node in reversed(self._status.graph.nodes.items()):
            if name in group.stage_names and chunk_index in self._required_chunks[name]:
                readouts = self._get_chunk_readouts(node, chunk_index)
            elif node.is_inlined and name in input_bounds:
                readouts = self._select_readouts(name, input_bounds[name])
            else:
                continue
            inputs = {}
            for port, edge in node.inputs.items():
                first, last = readouts[0] - node.context[port][0], readouts[-1] + node.context[port][1]
                inputs[port] = edge, first, last
                other_first, other_last = input_bounds.get(edge, (first, last))
                input_bounds[edge] = min(other_first, first), max(other_last, last)
            series = self._dependencies.computed_series
            calls.append(
                StageCall(
                    stage_name=name,
                    resolved_params=self._resolved_params.get(name, {}),
                    inputs=inputs,
                    outputs={edge: replace(series[edge], readouts=readouts) for edge in node.outputs},
                    state_spec=self._build_state_spec(name, chunk_index) if node.carries_state else None,
                    input_crops=self._status.graph.get_input_crops(node),
                    strided_call=self._build_strided_call(node, readouts),
                    rate=self._status.rate,
                )
            )
        return tuple(reversed(calls)), input_bounds

    def _build_strided_call(self, node: Node, readouts: range) -> StridedCall | None:
        striding, selected = node.striding, self._status.series[RECORDING_EDGE].readouts
        return StridedCall(striding.split, readouts, striding.get_available_readouts(selected)) if striding else None

    def _get_chunk_readouts(self, node: Node, chunk_index: int) -> range:
        """A view with its own workers extends its first and last chunk over the context beyond start and stop."""
        readouts = self._dependencies.get_readouts(node.first_edge, range(chunk_index, chunk_index + 1))
        context, selected = self._status.context, self._status.series[RECORDING_EDGE].readouts
        if node.is_inlined or node.first_edge not in context.edges:
            return readouts
        start = context.readouts.start if readouts.start == selected.start else readouts.start
        return range(start, context.readouts.stop if readouts.stop == selected.stop else readouts.stop)

    def _select_readouts(self, edge: str, bounds: ReadoutBounds) -> range:
        """Return the read-outs of `edge` within `bounds`. Views of the recording go beyond start and stop."""
        context = self._status.context
        if edge in context.edges:
            return context.readouts[find_index_slice(context.readouts, *bounds)]
        items = self._dependencies.find_items(edge, *bounds)
        return self._dependencies.computed_series[edge].readouts[items.start : items.stop]

    def _build_state_spec(self, name: str, chunk_index: int) -> StateSpec:
        dependencies, direction, required = self._dependencies, self._pass.direction, self._required_chunks[name]
        boundary = dependencies.get_entry_boundary(range(chunk_index, chunk_index + 1))
        if boundary != dependencies.get_entry_boundary(required.bounding_range):
            origin = StateOrigin.PREVIOUS_TASK
        else:
            origin = StateOrigin.EMPTY if boundary == dependencies.initial_boundaries[name] else StateOrigin.CHECKPOINT
        chunk_size = dependencies.plan.chunk_size
        output_boundary = (boundary + direction) * chunk_size if chunk_index + direction in required else None
        return StateSpec(self._pass_id, boundary * chunk_size, output_boundary, origin, self._checkpoint_stores[name])

    def _build_write(self, edge: str, chunk_index: int) -> ChunkWrite:
        array, computed = self._arrays[edge], self._dependencies.computed_series[edge].region
        item_count = self._dependencies.plan.chunk_size // array.series.readouts.step
        items = range(len(array.series))[chunk_index * item_count : (chunk_index + 1) * item_count]
        stored = array.series.region
        return ChunkWrite(array, items, None if stored == computed else stored.relative_to(computed))
