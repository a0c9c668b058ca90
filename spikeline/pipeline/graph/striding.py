"""Applies a stride to a graph: decides for each stage which items it computes, and in which calls."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from spikeline.core.series import CLIP_STRIDE, INTERVALS, SPIKES, Series
from spikeline.core.units import parse_readouts
from spikeline.errors import ConfigError, ParameterError
from spikeline.parameters import format_parameter
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Graph, Node, Striding, get_producer_name
from spikeline.stages.base import Context
from spikeline.stages.strided_invocation import CallSplit, StrideMethod

MAX_STRIDE = 10**9  # read-outs
WARM_UP_CLIPS = 2  # before each item of a stateful stage, at a stride for which streams would compute more clips


def parse_stride(text: str | int, rate: float | None) -> int:
    """Return the stride in read-outs, from a count or, given the `rate` in read-outs a second, from a time."""
    try:
        stride = parse_readouts(text, rate)
    except ParameterError as error:
        raise ParameterError(f"{format_parameter('stride')}: {error}") from None
    if not 1 <= stride <= MAX_STRIDE:
        rounding = "" if str(text) == str(stride) else f", which is {stride:,} read-outs"
        raise ParameterError(
            f"{format_parameter('stride')} must be from 1 to {MAX_STRIDE:,} read-outs, not {text}{rounding}"
        )
    return stride


def apply_stride(graph: Graph, stride: int, recording: Series) -> Graph:
    """Return `graph` with one item every `stride` read-outs on each edge that has one item for each clip.

    Args:
        graph: A graph at the default stride.
        stride: The number of read-outs from one item to the next.
        recording: The frame size. The result does not depend on the read-outs.

    Raises:
        ParameterError: The graph has no stage that `stride` applies to.
        ConfigError: A stage works only at the default stride.
    """
    if stride == CLIP_STRIDE:
        return graph
    series = graph.infer_unbounded_series(recording)
    if not (margins := _find_strided_nodes(graph, series, stride)):
        raise ParameterError(
            f"{format_parameter('stride')} applies to stages that work on clips, and the graph has none"
        )

    # Streams compute every item on a finer grid, and their state is as long as at the default stride.
    stream_step = math.gcd(stride, CLIP_STRIDE)
    has_one_grid = all((start - CLIP_STRIDE) % stride == 0 for start, _ in margins.values())
    uses_streams = stride // stream_step <= WARM_UP_CLIPS + 1 and has_one_grid

    nodes = dict(graph.nodes)
    windows: dict[str, Context] = {}  # by node, what its consumers need around each item
    dense_names: set[str] = set()  # the nodes whose consumers need items between those of the stride
    for node in (graph.nodes[name] for name in reversed(margins)):
        name, stage = node.name, node.stage
        ports = frozenset(port for port, edge in node.inputs.items() if get_producer_name(edge) in margins)
        if name not in dense_names and _supports_any_stride(node, ports):
            striding = Striding(stride, stride, margins[name], CallSplit(StrideMethod.DIRECT, node.context, ports))
            nodes[name] = replace(node, striding=striding)
            continue
        is_dense = stage.stateful or name in dense_names
        if uses_streams:
            step = stream_step if is_dense else stride
            method = StrideMethod.STREAMS if step == stream_step else StrideMethod.WINDOWS
            split = CallSplit(method, node.context, ports)
        else:
            step, split = stride, _plan_windows(node, ports, margins, windows.get(name))
        nodes[name] = replace(node, striding=Striding(stride, step, margins[name], split, not uses_streams))
        for port in ports:
            producer = get_producer_name(node.inputs[port])
            sides = zip(windows.get(producer, (0, 0)), split.window, split.contexts[port], strict=True)
            before, after = (max(other, own + context // CLIP_STRIDE * CLIP_STRIDE) for other, own, context in sides)
            windows[producer] = before, after
            if is_dense or any(split.contexts[port]):
                dense_names.add(producer)
    return replace(graph, nodes=nodes)


def _find_strided_nodes(graph: Graph, series: Mapping[str, Series], stride: int) -> dict[str, Context]:
    """Return the nodes with one item for each clip, and the read-outs without an item at each end of a recording."""
    recording = series[RECORDING_EDGE].readouts
    clips = series[RECORDING_EDGE].clips().readouts
    margins: dict[str, Context] = {}
    for name, node in graph.nodes.items():
        readouts = series[node.first_edge].readouts
        input_margins = [margins[key] for key in map(get_producer_name, node.inputs.values()) if key in margins]
        if readouts.step == CLIP_STRIDE and readouts[0] in clips and readouts[-1] in clips:
            margins[name] = start, stop = readouts[0], recording.stop - clips.stop + clips[-1] - readouts[-1]
            is_supported = (
                all(other_start <= start and other_stop <= stop for other_start, other_stop in input_margins)
                and not {SPIKES, INTERVALS} & set(node.outputs.values())
                and all(
                    get_producer_name(edge) in margins or series[edge].readouts.step == 1 or any(node.context[port])
                    for port, edge in node.inputs.items()
                )
            )
        else:
            is_supported = not input_margins
        if not is_supported:
            raise ConfigError(
                f"stage {name!r} does not produce an image, flow, saliency or table at the read-outs of its inputs, "
                f"so it does not support {format_parameter('stride', stride)}"
            )
    return margins


def _supports_any_stride(node: Node, strided_ports: frozenset[str]) -> bool:
    if node.stage.supports_any_stride is not None:
        return node.stage.supports_any_stride
    return all(port in strided_ports and not any(context) for port, context in node.context.items())


def _plan_windows(
    node: Node, strided_ports: frozenset[str], margins: Mapping[str, Context], required: Context | None
) -> CallSplit:
    """Return the calls of a node whose consumers need the `required` read-outs around each item, if any has windows."""
    window, contexts = list(required or (0, 0)), dict(node.context)
    if node.stage.stateful:
        side = int(node.stage.runs_backward())  # on which the state is empty
        window[side] = max(window[side], WARM_UP_CLIPS * CLIP_STRIDE)
        for port in strided_ports:  # the inputs begin with the window, as they would with a recording
            context, producer = list(contexts[port]), get_producer_name(node.inputs[port])
            context[side] = min(context[side], margins[node.name][side] - margins[producer][side])
            contexts[port] = context[0], context[1]
    return CallSplit(
        StrideMethod.WINDOWS, contexts, strided_ports, (window[0], window[1]), keeps_windows=required is not None
    )
