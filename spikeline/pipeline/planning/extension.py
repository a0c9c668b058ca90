"""Continues an output over more read-outs, when its source has grown or `stop` is later.

An item is *final* if no later read-out can change it. An extension keeps the final items, and computes the others
again, because their context was cut at the old end.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from spikeline.core.hashing import hash_json
from spikeline.core.range_set import RangeSet
from spikeline.core.series import SPIKES, Series
from spikeline.errors import SpikelineError
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Graph
from spikeline.pipeline.planning.fingerprints import Fingerprints
from spikeline.pipeline.planning.source_context import SourceContext
from spikeline.pipeline.planning.source_id import Provenance, is_shorter_version
from spikeline.storage.readers.base import Recording, replace_identity
from spikeline.storage.readers.ingested import IngestedRecording
from spikeline.storage.store.commit_record import CommitRecord
from spikeline.storage.store.output import Output
from spikeline.storage.store.source_checksums import SourceVerifier


@dataclass(frozen=True)
class Extension:
    """How a stored output is continued.

    Attributes:
        output: The output with its new record, in which only the items that are kept are committed.
        final_boundaries: By stage, the last boundary at which a checkpoint of the shorter run is valid, in read-outs
            from the first selected one.
    """

    output: Output
    final_boundaries: Mapping[str, int]


def find_final_ends(graph: Graph, series: Mapping[str, Series], *, is_segmented: bool = False) -> dict[str, int]:
    """Return, by edge, a read-out before which every longer run has the same items, with the same values.

    Args:
        graph: The graph that `series` belongs to.
        series: The series of every edge.
        is_segmented: Whether stateful stages run in several segments, whose bounds depend on the length.
    """
    selected = series[RECORDING_EDGE].readouts
    ends = {RECORDING_EDGE: selected.stop}
    for name, node in graph.nodes.items():
        output = series[node.first_edge]
        end = min(ends[edge] - node.context[port][1] for port, edge in node.inputs.items())
        if graph.directions[name] < 0 or (is_segmented and graph.directions[name] > 0):
            end = selected.start
        elif node.striding:
            end = min(end, node.striding.get_available_readouts(selected).stop - node.striding.split.window[1])
        else:
            end = output.readouts.start + count_items_before(output, end) * output.readouts.step
        ends |= dict.fromkeys(node.outputs, end)
    return ends


def count_items_before(series: Series, readout: int) -> int:
    """Return the number of items of `series` whose read-out is less than `readout`."""
    return bisect_left(series.readouts, readout)


def truncate_series(series: Series, end: int) -> Series:
    """Return the items of `series` before the read-out `end`."""
    return replace(series, readouts=series.readouts[: count_items_before(series, end)])


def is_prefix(shorter: Series, longer: Series) -> bool:
    """Return whether `longer` begins with the items of `shorter`."""
    return replace(longer, readouts=longer.readouts[: len(shorter)]) == shorter


@dataclass(frozen=True)
class ExtensionPlanner:
    """Decides which stored outputs are shorter versions of those that a run would write.

    Attributes:
        graph: The graph of the run.
        series: By edge, what the run would write.
        context: The read-outs that the run reads.
        is_segmented: Whether the run has several segments.
        fingerprints: The fingerprints of the run.
        compute_fingerprints: Returns those of the same graph for another recording, range of read-outs, and set of
            stages with source context.
        provenance: The provenance of the run's outputs.
        verifier: Compares checksums with the run's recording.
    """

    graph: Graph
    series: Mapping[str, Series]
    context: SourceContext
    is_segmented: bool
    fingerprints: Fingerprints
    compute_fingerprints: Callable[[Recording, range, Collection[str]], Fingerprints]
    provenance: Provenance
    verifier: SourceVerifier

    def plan_extension(self, edge: str, output: Output) -> Extension | None:
        """Return how `output` becomes the run's output of `edge`, or None if it is not a shorter version of that."""
        record, selected = output.record, self.series[RECORDING_EDGE].readouts
        if record.source_id != self.provenance.source_id or record.recipe.get("source.start") != selected.start:
            return None
        if record.format == 1 and self.context.readouts.start < selected.start:  # it had no context before `start`
            return None
        old_selected = range(selected.start, record.recipe["source.stop"])
        graph = replace(self.graph, nodes={node.name: node for node in self.graph.get_upstream_nodes([edge])})
        if not self._has_same_stages(edge, record, old_selected):
            return None
        if (ends := self._find_shared_ends(graph, edge, record, old_selected)) is None:
            return None
        if not self._has_same_frames(record, has_later_stop=old_selected.stop < selected.stop):
            return None
        computed = graph.get_computed_series(self.series)
        boundaries = {
            name: count_items_before(series := computed[node.first_edge], ends[node.first_edge]) * series.readouts.step
            for name, node in graph.nodes.items()
        }
        extended = self._extend_record(edge, record, count_items_before(record.series, ends[edge]))
        return Extension(Output(output.directory, extended), boundaries)

    def _has_same_stages(self, edge: str, record: CommitRecord, old_selected: range) -> bool:
        """Compute the fingerprint for the old source, since the recipe does not show how the stages are connected."""
        identity = {
            key.removeprefix("source."): value for key, value in record.recipe.items() if key.startswith("source.")
        }
        context_stages = [name for name in self.graph.nodes if f"{name}.(context)" in record.recipe]
        old_recording = replace_identity(self.verifier.recording, identity)
        return (
            self.compute_fingerprints(old_recording, old_selected, context_stages).by_edge[edge] == record.fingerprint
        )

    def _find_shared_ends(
        self, graph: Graph, edge: str, record: CommitRecord, old_selected: range
    ) -> dict[str, int] | None:
        """Return, by edge, the end of the items that the old and the new run share; None if the new one is shorter."""
        if record.is_growing:  # only final items were computed
            ends = find_final_ends(graph, self.series, is_segmented=self.is_segmented)
            return ends if is_prefix(record.series, truncate_series(self.series[edge], ends[edge])) else None
        if old_selected.stop > self.series[RECORDING_EDGE].readouts.stop:
            return None
        try:
            old_series = graph.infer_series(replace(self.series[RECORDING_EDGE], readouts=old_selected))
        except SpikelineError:
            return None
        if not all(is_prefix(series, self.series[name]) for name, series in old_series.items()):
            return None
        return find_final_ends(graph, old_series, is_segmented=self.is_segmented)

    def _has_same_frames(self, record: CommitRecord, *, has_later_stop: bool) -> bool:
        """Return whether the frames that `record` was computed from are unchanged, and there are more to read."""
        recording, origin = self.verifier.recording, self.provenance.origin
        if isinstance(recording, IngestedRecording):
            versions = (recording.identity["ingested"], *recording.prefix_fingerprints)
            return record.recipe.get("source.ingested") in versions
        if "source.ingested" in record.recipe:
            return False
        if record.origin == origin or (is_shorter_version(record.origin, origin) and not record.committed_items):
            return True
        is_longer = has_later_stop or is_shorter_version(record.origin, origin)
        return is_longer and bool(record.source_checksums) and self.verifier.matches(record.source_checksums)

    def _extend_record(self, edge: str, record: CommitRecord, valid_count: int) -> CommitRecord:
        series, fingerprint = self.series[edge], self.fingerprints.by_edge[edge]
        kept_items = record.committed_items & RangeSet.from_ranges([range(valid_count)])
        is_readable_prefix = series.kind == SPIKES and len(record.series) <= valid_count
        prefix_fingerprints = (*record.prefix_fingerprints, record.fingerprint) if is_readable_prefix else ()
        # An output of less than one task has files of its own length, which do not suit a longer one.
        task_item_count = record.task_readout_count // series.readouts.step
        if len(record.series) < task_item_count != record.items_per_part:
            kept_items = RangeSet()
        return replace(
            record,
            series=series,
            fingerprint=fingerprint,
            recipe=self.fingerprints.get_recipe(edge),
            origin=self.provenance.origin,
            source_checksums=self.provenance.source_checksums or record.source_checksums,
            committed_items=kept_items,
            prefix_fingerprints=prefix_fingerprints,
            extension_starts=(*record.extension_starts, valid_count) if record.parts_per_shard > 1 else (),
            # Format 1 stores no identifier, and derives it from the fingerprint.
            output_id=record.output_id if record.format > 1 else hash_json([fingerprint, record.items_per_chunk]),
        )
