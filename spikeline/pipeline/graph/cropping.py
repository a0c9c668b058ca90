"""Applies a crop to a graph: decides for each stage which pixels it computes."""

from __future__ import annotations

from dataclasses import replace

from spikeline.core.bayer import ColorMode
from spikeline.core.range_set import ceil_div
from spikeline.core.region import Region
from spikeline.core.series import Series
from spikeline.errors import ParameterError
from spikeline.parameters import format_parameter
from spikeline.pipeline.graph.bayer import is_demosaic
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Graph, Node, get_producer_name

# Pixels. A network that downsamples gives the result of the whole frame only if its grid is in the same position.
ALIGNMENT = 8


def apply_crop(graph: Graph, crop: Region | None, recording: Series) -> Graph:
    """Return `graph` with outputs that cover only `crop`.

    A stage with `spatial_context` computes a margin around the crop, and so do the stages upstream of it. All others
    receive exactly the crop.

    Args:
        graph: A graph without a crop or a stride.
        crop: The region, or None for the whole frame.
        recording: The frame size. The result does not depend on the read-outs.

    Raises:
        ParameterError: `crop` extends beyond the frame.
    """
    frame = Region(0, 0, recording.width, recording.height)
    if crop is None or crop == frame:
        return graph
    if crop.right > frame.width or crop.bottom > frame.height:
        raise ParameterError(
            f"{format_parameter('crop', str(crop))} ends at {crop.right}x{crop.bottom}, "
            f"but the frame is {frame.width}x{frame.height}"
        )
    graph = replace(graph, crop=crop)
    series = graph.infer_unbounded_series(recording)

    # After a stage that resizes frames, pixels have no position in the sensor. Rows of a table cannot be cropped.
    positioned_names, expandable_names = {RECORDING_EDGE}, {RECORDING_EDGE}
    for name, node in graph.nodes.items():
        producers, output = set(map(get_producer_name, node.inputs.values())), series[node.first_edge]
        if producers <= positioned_names and (output.width, output.height) == (crop.width, crop.height):
            positioned_names.add(name)
            if producers <= expandable_names and not any(kind.max_rows for kind in node.outputs.values()):
                expandable_names.add(name)

    # The planes of a mosaic have half the resolution.
    scale = 2 if any(node.color_mode is ColorMode.PLANES for node in graph.nodes.values()) else 1
    nodes, margins = dict(graph.nodes), dict.fromkeys([RECORDING_EDGE, *graph.nodes], 0)
    for name, node in reversed(graph.nodes.items()):
        margin = max(margins[name], _get_spatial_context(node)) if name in expandable_names else 0
        if is_demosaic(node) and not margin and (crop.left % 2 or crop.top % 2):  # a margin starts at an even pixel
            raise ParameterError(
                f"the graph crops or resizes a Bayer mosaic, so {format_parameter('crop', str(crop))} "
                "must start in an even column and row"
            )
        for producer in map(get_producer_name, node.inputs.values()):
            margins[producer] = max(margins[producer], margin)
        if name in positioned_names:
            region = frame if node.reads_recording else _expand_region(crop, margin, frame, scale * ALIGNMENT)
            nodes[name] = replace(node, region=region, stored_region=crop)
    return replace(graph, nodes=nodes)


def _get_spatial_context(node: Node) -> int:
    context = node.stage.spatial_context
    if node.color_mode is ColorMode.PLANES:
        return 2 * (context + 1)  # linear demosaicing reads one more pixel of each plane
    return context + (node.color_mode is ColorMode.LUMINANCE)  # the radius of the luminance's filter


def _expand_region(crop: Region, margin: int, frame: Region, alignment: int) -> Region:
    if not margin:
        return crop
    left, top = (max(0, start - margin) // alignment * alignment for start in (crop.left, crop.top))
    right, bottom = (ceil_div(stop + margin, alignment) * alignment for stop in (crop.right, crop.bottom))
    return Region(left, top, min(right, frame.width) - left, min(bottom, frame.height) - top)
