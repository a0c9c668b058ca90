"""At a large stride, a task reads and decodes only a window of the recording around each item."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from spikeline.core.range_set import ceil_div
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Graph, Node
from spikeline.pipeline.planning.source_context import SourceContext
from spikeline.pipeline.planning.tasks import RecordingWindows, StageCall
from spikeline.stages.base import Context
from spikeline.stages.preprocessing.crop import Crop
from spikeline.stages.preprocessing.decode import Decode
from spikeline.stages.preprocessing.interval import Interval
from spikeline.stages.strided_invocation import CallSplit, StridedCall, StrideMethod

MIN_SKIPPED_READOUTS = 40  # between two windows; reading fewer costs less than a separate read


def plan_sparse_reading(
    graph: Graph, context: SourceContext, calls: Sequence[StageCall]
) -> tuple[tuple[StageCall, ...], RecordingWindows | None]:
    """Return the `calls` of a task, with its views restricted to windows, and the windows of the recording.

    If the items are too close together, or not all stages have the same items, there are no windows.
    """
    items = {call.strided_call and call.strided_call.readouts for call in calls if call.stage_name not in context.edges}
    if len(items) != 1 or not (readouts := items.pop()):
        return tuple(calls), None
    nodes = [graph.nodes[call.stage_name] for call in calls]
    views = [node for node in nodes if node.name in context.edges]
    windows = _find_windows(nodes, context.edges, ignored_views=())
    # The raw frames show how far intervals extend, unless a view changes the spikes.
    keeps_spikes = all(isinstance(view.stage, Decode | Crop | Interval) for view in views)
    interval_views = [view.name for view in views if keeps_spikes and isinstance(view.stage, Interval)]
    core = _find_windows(nodes, context.edges, interval_views)[RECORDING_EDGE]
    recording_windows = RecordingWindows(readouts, context.readouts, core, windows[RECORDING_EDGE])
    if not _is_sparse(readouts.step, recording_windows.candidate_contexts[0]):
        return tuple(calls), None

    def restrict_view(node: Node, call: StageCall) -> StageCall:
        split = CallSplit(StrideMethod.VIEW, node.context, window=windows[node.name], keeps_windows=True)
        return replace(call, strided_call=StridedCall(split, readouts, context.readouts))

    pairs = zip(nodes, calls, strict=True)
    sparse_calls = tuple(restrict_view(node, call) if node.name in context.edges else call for node, call in pairs)
    return sparse_calls, recording_windows


def count_read_readouts(graph: Graph, nodes: Collection[Node], readout_count: int) -> int:
    """Return at most how many of `readout_count` consecutive read-outs of the recording the tasks of `nodes` read."""
    count = 0
    for node in nodes:
        window = graph.get_task_inputs(node).get(RECORDING_EDGE)
        if window and not (node.is_inlined and node.first_edge not in graph.save):
            step = node.striding.step if node.striding else 1
            is_sparse = _is_sparse(step, window)
            count = max(count, ceil_div(readout_count, step) * (sum(window) + 1) if is_sparse else readout_count)
    return count


def _is_sparse(step: int, window: Context) -> bool:
    return step > sum(window) + MIN_SKIPPED_READOUTS


def _find_windows(
    nodes: Sequence[Node], view_edges: Collection[str], ignored_views: Collection[str]
) -> dict[str, Context]:
    """Return the read-outs that an item needs of each of `view_edges`, without the context of `ignored_views`."""
    windows: dict[str, Context] = {}
    for node in reversed(nodes):
        own_before, own_after = windows.get(node.name, (0, 0))
        for port, edge in node.inputs.items():
            if edge in view_edges:
                before, after = (0, 0) if node.name in ignored_views else node.context[port]
                max_before, max_after = windows.get(edge, (0, 0))
                windows[edge] = max(max_before, own_before + before), max(max_after, own_after + after)
    return windows
