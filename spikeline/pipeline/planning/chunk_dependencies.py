"""Which chunks of each stage one pass over one segment must compute.

Chunk k of a series is its items from k * n up to (k + 1) * n, where n items span one chunk of read-outs. Boundary k
lies between the chunks k - 1 and k.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from spikeline.core.range_set import RangeSet, ceil_div, get_chunk_indices
from spikeline.core.series import find_index_slice
from spikeline.errors import ParameterError
from spikeline.parameters import format_parameter
from spikeline.pipeline.graph.dag import Node, get_producer_name
from spikeline.pipeline.planning.recording_plan import FORWARD, PassPlan, RecordingPlan


class ChunkDependencies:
    """The chunk arithmetic of one pass over one segment. It has no mutable state, and does no I/O.

    Attributes:
        plan: The recording's plan.
        pass_plan: The pass.
        segment: The read-outs that it writes, counted from the first selected one.
        computed_series: By edge, the items and pixels that are computed. A store may hold only a part of them.
        computed_inputs: By node, the input edges that other nodes of the pass compute, with the context that it reads.
        initial_boundaries: By stateful node, the boundary at which its state is empty.
    """

    def __init__(self, plan: RecordingPlan, pass_plan: PassPlan, segment: range) -> None:
        self.plan, self.pass_plan, self.segment = plan, pass_plan, segment
        self.computed_series = plan.status.computed_series
        self._segment_chunks = get_chunk_indices(segment, plan.chunk_size)
        self.computed_inputs = {
            node.name: {
                edge: context
                for edge, context in plan.status.graph.get_task_inputs(node).items()
                if edge not in pass_plan.stored_edges
            }
            for node in pass_plan.nodes
        }
        self.initial_boundaries = {
            node.name: self._get_initial_boundary(node) for node in pass_plan.nodes if node.carries_state
        }

    def get_items_per_chunk(self, edge: str) -> int:
        return self.plan.chunk_size // self.computed_series[edge].readouts.step

    def get_readouts(self, edge: str, chunk_indices: range) -> range:
        """Return the read-outs of the items of `edge` in the given chunks."""
        item_count = self.get_items_per_chunk(edge)
        return self.computed_series[edge].readouts[chunk_indices.start * item_count : chunk_indices.stop * item_count]

    def find_items(self, edge: str, first_readout: int, last_readout: int) -> range:
        """Return the indices of the items of `edge` between two read-outs, inclusive.

        The range is never empty, so that even a stage whose context holds no item gets an input of the right type.
        """
        readouts = self.computed_series[edge].readouts
        indices = find_index_slice(readouts, first_readout, last_readout)
        start = min(indices.start, len(readouts) - 1)
        return range(start, max(indices.stop, start + 1))

    def get_entry_boundary(self, chunk_indices: range) -> int:
        """Return the boundary at which the pass enters the given chunks."""
        return chunk_indices.start if self.pass_plan.direction == FORWARD else chunk_indices.stop

    def get_max_dependency_distance(self) -> int:
        """Return an upper bound on the difference between the chunk indices of a task and of its dependencies."""
        starts = [series.readouts.start for series in self.computed_series.values()]
        contexts = (max(context) for inputs in self.computed_inputs.values() for context in inputs.values())
        return (max(contexts, default=0) + max(starts) - min(starts)) // self.plan.chunk_size + 1

    def find_missing_chunks(self, edge: str, missing_items: RangeSet) -> RangeSet:
        """Return the chunks of the segment that hold any of the `missing_items` of `edge`."""
        chunks = missing_items.get_chunk_indices(self.plan.chunk_size // self.plan.status.series[edge].readouts.step)
        return chunks & RangeSet.from_ranges([self._segment_chunks])

    def find_required_chunks(
        self, missing_items: Mapping[str, RangeSet], checkpoint_boundaries: Mapping[str, Collection[int]]
    ) -> dict[str, RangeSet]:
        """Return, by node, the chunks that must be computed to produce the missing items.

        Starting, resuming, repairing and recovering from a lost worker all use this one computation.

        Args:
            missing_items: By target edge, the items that are not committed.
            checkpoint_boundaries: By stateful node, the boundaries at which its state is saved.
        """
        required = {node.name: RangeSet() for node in self.pass_plan.nodes}
        for edge in self.pass_plan.targets:
            required[get_producer_name(edge)] |= self.find_missing_chunks(edge, missing_items[edge])
        for node in reversed(self.pass_plan.nodes):
            name = node.name
            if node.carries_state and required[name]:
                required[name] = self._extend_to_known_state(
                    name, required[name].bounding_range, checkpoint_boundaries[name]
                )
            for edge, (before, after) in self.computed_inputs[name].items():
                spans = (self.get_readouts(node.first_edge, chunks) for chunks in required[name].ranges)
                item_ranges = (self.find_items(edge, span[0] - before, span[-1] + after) for span in spans)
                items = RangeSet.from_ranges(item_ranges)
                required[get_producer_name(edge)] |= items.get_chunk_indices(self.get_items_per_chunk(edge))
        return required

    def _get_initial_boundary(self, node: Node) -> int:
        chunk_count = ceil_div(len(self.computed_series[node.first_edge]), self.get_items_per_chunk(node.first_edge))
        margin, own = ceil_div(self.plan.status.warm_up_readouts, self.plan.chunk_size), self._segment_chunks
        return self.get_entry_boundary(range(max(0, own.start - margin), min(chunk_count, own.stop + margin)))

    def _extend_to_known_state(self, name: str, chunks: range, checkpoint_boundaries: Collection[int]) -> RangeSet:
        direction, entry = self.pass_plan.direction, self.get_entry_boundary(chunks)
        boundaries = (self.initial_boundaries[name], *checkpoint_boundaries)
        candidates = [boundary for boundary in boundaries if direction * (entry - boundary) >= 0]
        if not candidates:
            raise ParameterError(
                f"a stage reads more context of {name!r} than a segment warms up; use {format_parameter('segments', 1)}"
            )
        if direction == FORWARD:
            return RangeSet.from_ranges([range(max(candidates), chunks.stop)])
        return RangeSet.from_ranges([range(chunks.start, min(candidates))])
