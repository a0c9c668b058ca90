"""The graph that runs on one recording: the requested graph with the run's crop and stride."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from spikeline.core.bayer import check_mosaic_size
from spikeline.core.series import CLIP_STRIDE, Series
from spikeline.pipeline.graph.bayer import is_demosaic, is_pattern_required
from spikeline.pipeline.graph.cropping import apply_crop
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Graph, Node, get_producer_name
from spikeline.pipeline.graph.striding import apply_stride, parse_stride
from spikeline.pipeline.planning.sparse_reading import count_read_readouts
from spikeline.pipeline.request import RunRequest
from spikeline.stages.color.detection import check_not_mosaic
from spikeline.stages.strided_invocation import StrideMethod
from spikeline.storage.readers.base import Recording


def build_recording_graph(request: RunRequest, recording: Series, rate: float | None) -> Graph:
    """Return the graph of `request` for a recording. It does not depend on the recording's length.

    Args:
        request: The graph, the stride and the crop.
        recording: The frame size.
        rate: Read-outs a second, which a stride that is a time requires.
    """
    graph = apply_stride(
        apply_crop(request.graph, request.crop, recording), parse_stride(request.stride, rate), recording
    )
    for node in filter(is_demosaic, graph.nodes.values()):
        series = node.get_computed_series(graph.infer_unbounded_series(recording))[node.first_edge]
        check_mosaic_size(series.height, series.width)
    nodes = dict(graph.nodes)
    for name in map(get_producer_name, graph.materialized_edges):  # the next pass needs all that was computed
        node = nodes[name]
        striding = node.striding and replace(node.striding, stride=node.striding.step)
        nodes[name] = replace(node, striding=striding, stored_region=node.region)
    return replace(graph, nodes=nodes)


def check_bayer_option(request: RunRequest, recording: Recording, readouts: range) -> None:
    """Raise `ParameterError` if `readouts` of `recording` show a Bayer mosaic that the graph would read as gray."""
    # A dry run does not decompress a whole array.
    if is_pattern_required(request.graph) and (recording.seekable_readouts or not request.dry_run):
        check_not_mosaic(recording, readouts)


def has_streams(nodes: Collection[Node]) -> bool:
    """Return whether any of `nodes` is computed as interleaved streams."""
    return any(node.striding and node.striding.split.method is StrideMethod.STREAMS for node in nodes)


def get_chunk_alignment(graph: Graph, series_by_edge: Mapping[str, Series]) -> int:
    """Return the smallest number of read-outs that holds a whole number of items of every edge and every stream."""
    steps = (series.readouts.step for series in series_by_edge.values())
    return math.lcm(CLIP_STRIDE if has_streams(graph.nodes.values()) else 1, *steps)


def estimate_seconds(graph: Graph, nodes: Collection[Node], series_by_edge: Mapping[str, Series]) -> float:
    """Return the approximate time on one core to compute `nodes` over the whole recording."""
    total, read_count = 0.0, count_read_readouts(graph, nodes, len(series_by_edge[RECORDING_EDGE]))
    for node in nodes:
        series = node.get_computed_series(series_by_edge)[node.first_edge]
        item_count = min(len(series), read_count or len(series)) if node.is_inlined else len(series)
        total += node.stage.seconds_per_pixel * item_count * node.items_per_window * series.height * series.width
    return total
