"""The spikes beyond `start` and `stop` that stages read as context."""

from __future__ import annotations

from dataclasses import dataclass

from spikeline.core.series import Series
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Graph, Node
from spikeline.storage.readers.base import Recording, RecordingGapError


@dataclass(frozen=True)
class SourceContext:
    """The part of a recording that a run reads.

    Attributes:
        readouts: The selected read-outs, and those around them that any stage needs and the recording has.
        edges: The recording's edge and the views of it. They extend over all of `readouts`.
        stages: The stages whose result depends on read-outs that are not selected.
    """

    readouts: range
    edges: frozenset[str]
    stages: frozenset[str]


def find_source_context(graph: Graph, series: dict[str, Series], recording: Recording) -> SourceContext:
    """Return the context of a run of `graph` whose edges have the given `series`."""
    selected = series[RECORDING_EDGE].readouts
    edges = {RECORDING_EDGE}
    for node in graph.nodes.values():
        if node.stage.view and edges.issuperset(node.inputs.values()) and series[node.first_edge].readouts == selected:
            edges.update(node.outputs)

    needed = dict.fromkeys(edges, selected)
    requests: list[tuple[Node, range]] = []
    for node in reversed(graph.nodes.values()):
        striding = node.striding
        node_readouts = striding.get_available_readouts(selected) if striding else series[node.first_edge].readouts
        readouts = needed.get(node.first_edge, node_readouts)
        for port, edge in node.inputs.items():
            if edge in edges:
                before, after = node.declared_context[port]
                start, stop = readouts[0] - before, readouts[-1] + after + 1
                needed[edge] = range(min(needed[edge].start, start), max(needed[edge].stop, stop))
                requests.append((node, range(node_readouts[0] - before, node_readouts[-1] + after + 1)))

    before_start = _find_readable_margin(recording, range(needed[RECORDING_EDGE].start, selected.start), keep_end=True)
    after_stop = _find_readable_margin(recording, range(selected.stop, needed[RECORDING_EDGE].stop), keep_end=False)
    stages = {
        node.name
        for node, span in requests
        if (before_start and span.start < selected.start) or (after_stop and span.stop > selected.stop)
    }
    readouts = range(selected.start - len(before_start), selected.stop + len(after_stop))
    return SourceContext(readouts, frozenset(edges), frozenset(stages))


def _find_readable_margin(recording: Recording, margin: range, *, keep_end: bool) -> range:
    """Cut `margin` at the recording's ends and at any gap, keeping the part that adjoins the selected read-outs."""
    margin = range(max(margin.start, recording.readouts.start), min(margin.stop, recording.readouts.stop))
    while margin and margin[-1] in recording.seekable_readouts:  # the rest is compressed arrays, which have no gaps
        try:
            recording.read(margin)
        except RecordingGapError as error:
            gap = error.readouts
            if keep_end:
                margin = range(max(gap.stop, margin.start + 1), margin.stop)
            else:
                margin = range(margin.start, min(gap.start, margin.stop - 1))
        else:
            break
    return margin
