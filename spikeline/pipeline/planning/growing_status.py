"""The status of a recording that is still growing. It is cut to the final items, so every result is permanent."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace

from spikeline.core.series import Series
from spikeline.errors import ConfigError, InputError
from spikeline.parameters import format_parameter
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Graph
from spikeline.pipeline.planning.chunk_size import MIN_SIZE_OVER_CONTEXT, select_chunk_size
from spikeline.pipeline.planning.extension import count_items_before, find_final_ends, is_prefix, truncate_series
from spikeline.pipeline.planning.output_status import OutputState, OutputStatus
from spikeline.pipeline.planning.placement import Placement
from spikeline.pipeline.planning.recording_plan import RecordingPlan
from spikeline.pipeline.planning.recording_status import RecordingStatus
from spikeline.pipeline.request import RunRequest
from spikeline.storage.readers.base import Recording
from spikeline.storage.store.output import Output

MAX_CHUNK_READOUTS = 2560  # 0.13 s at 20 kHz; an item usually waits for the rest of its chunk
MAX_LOOKAHEAD = 10**8  # read-outs; a stage with more context is taken to need the whole recording
NOMINAL_READOUT_COUNT = 10**10  # the length of the recording that a growing one is planned as


def check_runs_forward(graph: Graph) -> None:
    """Raise `ConfigError` if a stage of `graph` needs the end of a recording before it can start."""
    for name, node in graph.nodes.items():
        if node.stage.stateful and node.stage.runs_backward():
            raise _make_future_error(name, "runs backward from the end of the recording")


def plan_unbounded_recording(request: RunRequest, status: RecordingStatus, placement: Placement) -> RecordingPlan:
    """Return a plan without passes for an endless version of the recording, with the chunk size to follow it with.

    Raises:
        ConfigError: A stage's items depend on the length of the recording.
    """
    graph, start = status.graph, status.series[RECORDING_EDGE].readouts.start
    readouts = range(start, start + NOMINAL_READOUT_COUNT)
    series = graph.infer_series(replace(status.series[RECORDING_EDGE], readouts=readouts))
    ends = find_final_ends(graph, series)
    for name, node in graph.nodes.items():
        edge = node.first_edge
        if (
            not is_prefix(status.series[edge], series[edge])
            or ends[edge] < readouts.stop - MAX_LOOKAHEAD - series[edge].readouts.step
        ):
            raise _make_future_error(name, "has items that depend on the length of the recording")
    unbounded = replace(
        status,
        series=series,
        computed_series=graph.get_computed_series(series),
        context=replace(status.context, readouts=readouts),
        outputs=_resize_outputs(status, status.current_outputs, series),
    )
    chunk_size = select_chunk_size(request, unbounded, placement)
    is_recorded = any(output.record.committed_items for output in status.current_outputs.values())
    if request.chunk is None and not is_recorded:
        max_size = max(MAX_CHUNK_READOUTS, MIN_SIZE_OVER_CONTEXT * get_lookahead(graph))
        while chunk_size > max_size and chunk_size % (2 * status.chunk_alignment) == 0:
            chunk_size //= 2
    return RecordingPlan(unbounded, chunk_size)


def get_lookahead(graph: Graph) -> int:
    """Return an upper bound on the read-outs after an item that it depends on."""
    return sum(max(after for _, after in node.context.values()) for node in graph.nodes.values())


def select_final_items(
    status: RecordingStatus, recording: Recording, stop: int, outputs: Mapping[str, Output], chunk_size: int | None
) -> RecordingStatus | None:
    """Return `status` for a later snapshot, with only the items that the read-outs before `stop` determine.

    Args:
        status: An earlier status of the growing recording. Its fingerprints are kept.
        recording: The later snapshot.
        stop: The end of the read-outs that may be used.
        outputs: By edge, the outputs that exist.
        chunk_size: If given, the outputs end with a whole chunk of this size, so that no chunk is computed twice.

    Returns:
        None if an edge has no final item yet, or fewer than its output has committed.
    """
    graph, selected = status.graph, status.series[RECORDING_EDGE]
    try:
        series = graph.infer_series(replace(selected, readouts=range(selected.readouts.start, stop)))
    except InputError:
        return None
    computed, ends = graph.get_computed_series(series), find_final_ends(graph, series)
    counts = {edge: count_items_before(computed[edge], end) for edge, end in ends.items()}
    committed_ends = {
        edge: output.record.series.readouts[output.record.committed_items.bounding_range[-1]]
        for edge, output in outputs.items()
        if output.record.committed_items
    }
    if not all(counts.values()) or any(computed[e].readouts[counts[e] - 1] < end for e, end in committed_ends.items()):
        return None

    last_needed: dict[str, int] = {}  # by edge, the last read-out that a consumer reads
    for node in reversed(graph.nodes.values()):
        readouts, final_count = computed[node.first_edge].readouts, counts[node.first_edge]
        saved_count = 0
        if saved_edges := [edge for edge in node.outputs if edge in status.persisted_edges]:
            chunk_item_count = chunk_size // readouts.step if chunk_size else 1
            saved_count = max(
                final_count // chunk_item_count * chunk_item_count or final_count,
                *(bisect_right(readouts, committed_ends.get(edge, -1)) for edge in saved_edges),
            )
        needed_count = max(bisect_right(readouts, last_needed.get(edge, -1)) for edge in node.outputs)
        count = min(max(saved_count, needed_count, 1), final_count)
        for port, edge in node.inputs.items():
            last_needed[edge] = max(last_needed.get(edge, -1), readouts[count - 1] + node.context[port][1])
        if saved_count and node.is_inlined and node.first_edge in status.context.edges:
            count = saved_count  # its consumers take their read-outs from the context
        for edge in node.outputs:
            computed[edge] = truncate_series(computed[edge], readouts[count - 1] + 1)
            series[edge] = truncate_series(series[edge], readouts[count - 1] + 1)
    if not all(series.values()):
        return None
    return replace(
        status,
        recording=recording,
        series=series,
        computed_series=computed,
        segments=(range(NOMINAL_READOUT_COUNT),),
        context=replace(status.context, readouts=range(status.context.readouts.start, stop)),
        outputs=_resize_outputs(status, outputs, series),
    )


def _resize_outputs(
    status: RecordingStatus, outputs: Mapping[str, Output], series: Mapping[str, Series]
) -> dict[str, OutputStatus]:
    """Return the statuses of `status`, with each of `outputs` as a current output of its new `series`."""
    statuses = dict(status.outputs)
    for edge, output in outputs.items():
        resized = Output(output.directory, replace(output.record, series=series[edge]))
        statuses[edge] = replace(statuses[edge], state=OutputState.CURRENT, output=resized)
    return statuses


def _make_future_error(stage_name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"stage {stage_name!r} {cause}, so the graph cannot be used with {format_parameter('follow', True)}; "
        "run it when the recording is finished"
    )
