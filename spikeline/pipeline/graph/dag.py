"""The validated graph, and the properties that follow from its structure.

An edge is the output of a node. Its name is STAGE, or STAGE.OUTPUT if the stage has several outputs.
A port is the name that a stage gives to one of its inputs or outputs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from spikeline.core.bayer import ColorMode
from spikeline.core.region import Region
from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE, COLOR_IMAGE, Kind, Series
from spikeline.core.units import format_count
from spikeline.errors import ConfigError, InputError, SpikelineError
from spikeline.pipeline.graph.schema import Resources
from spikeline.stages.base import Context, Stage
from spikeline.stages.strided_invocation import CallSplit

RECORDING_EDGE = "<recording>"  # the edge that feeds `decode`
UNBOUNDED_READOUTS = range(10**9)  # for properties of a graph that do not depend on a recording's length


def get_producer_name(edge: str) -> str:
    """Return STAGE of the edge STAGE or STAGE.OUTPUT."""
    return edge.partition(".")[0]


def get_port_name(edge: str) -> str:
    """Return OUTPUT of the edge STAGE.OUTPUT, or "" for a stage's only output."""
    return edge.partition(".")[2]


@dataclass(frozen=True)
class Striding:
    """The items of a node that has one item for each clip, in a run whose stride is not `CLIP_STRIDE`.

    Attributes:
        stride: The read-outs from one stored item to the next.
        step: The read-outs from one computed item to the next. It divides `stride`.
        end_margins: The read-outs at the start and at the end of a recording at which the stage has no item.
        split: How a chunk is divided into calls of the stage.
        is_windowed: Whether each item is computed from its own window of clips, and from nothing else.
    """

    stride: int
    step: int
    end_margins: Context
    split: CallSplit
    is_windowed: bool = False

    def get_available_readouts(self, recording: range) -> range:
        """Return the read-outs of `recording`, with step 1, at which the stage can produce an item."""
        return range(recording.start + self.end_margins[0], recording.stop - self.end_margins[1])

    def get_readouts(self, recording: range, step: int) -> range:
        """Return the available read-outs that are a multiple of `step` from the center of the first clip."""
        available = self.get_available_readouts(recording)
        return available[(recording.start + CLIP_LENGTH // 2 - available.start) % step :: step]


@dataclass(frozen=True)
class Node:
    """A stage with its connections.

    Attributes:
        name: The key of the stage in the graph.
        type: The stage type, as the graph spells it.
        stage: The stage, with validated parameters and resolved paths.
        inputs: The edge that feeds each input port.
        resources: The dedicated workers of the stage, or None if it uses the shared pool.
        striding: Its items, if the run's stride applies to it and is not the default.
        region: In a run with a crop, the pixels that it computes, unless it or an upstream stage resizes frames.
        stored_region: The part of `region` that is stored.
        color_mode: In a run with a Bayer pattern, how the stage is called.
    """

    name: str
    type: str
    stage: Stage
    inputs: dict[str, str]
    resources: Resources | None
    striding: Striding | None = None
    region: Region | None = None
    stored_region: Region | None = None
    color_mode: ColorMode | None = None

    @property
    def outputs(self) -> dict[str, Kind]:
        """The kind of each output, by edge."""
        kinds = self.stage.get_output_kinds()
        if self.color_mode is ColorMode.COMPONENTS:
            kinds = dict.fromkeys(kinds, COLOR_IMAGE)
        return {f"{self.name}.{port}" if port else self.name: kind for port, kind in kinds.items()}

    @property
    def first_edge(self) -> str:
        """The first output edge. All outputs of a node have the same read-outs and frame size."""
        return next(iter(self.outputs))

    @property
    def is_inlined(self) -> bool:
        """Whether the stage is recomputed in the task of each consumer."""
        return self.stage.view and not self.resources

    @property
    def reads_recording(self) -> bool:
        return RECORDING_EDGE in self.inputs.values()

    @property
    def carries_state(self) -> bool:
        """Whether a state passes from each chunk to the next."""
        return self.stage.stateful and not (self.striding and self.striding.is_windowed)

    @property
    def is_stored_whole(self) -> bool:
        """Whether a stored output holds everything that the consumers of the node receive."""
        striding = self.striding
        has_all_items = not striding or (striding.step == striding.stride and not striding.split.keeps_windows)
        return has_all_items and self.region == self.stored_region

    @property
    def items_per_window(self) -> int:
        """The number of items that the stage produces for each item of its series, including those of a warm-up."""
        return 1 + sum(self.striding.split.window) // CLIP_STRIDE if self.striding else 1

    @cached_property
    def declared_context(self) -> dict[str, Context]:
        """The context of every input port, (0, 0) where the stage declares none."""
        return dict.fromkeys(self.inputs, (0, 0)) | self.stage.context()

    @cached_property
    def context(self) -> dict[str, Context]:
        """The read-outs of every input port that an item depends on, including those of a warm-up."""
        if not self.striding or not self.striding.is_windowed:
            return self.declared_context
        split = self.striding.split  # an item of a strided input includes its window
        return {
            port: (0, 0) if port in split.strided_ports else (before + split.window[0], after + split.window[1])
            for port, (before, after) in split.contexts.items()
        }

    def get_computed_series(self, series_by_edge: Mapping[str, Series]) -> dict[str, Series]:
        """Return the items and pixels that are computed of each output edge, given the stored series of all edges."""
        series = series_by_edge[self.first_edge]
        if self.striding and self.striding.step != self.striding.stride:
            readouts = self.striding.get_readouts(series_by_edge[RECORDING_EDGE].readouts, self.striding.step)
            series = replace(series, readouts=readouts)
        series = series.crop(self.region) if self.region else series
        return {edge: replace(series, kind=kind, color_mode=self.color_mode) for edge, kind in self.outputs.items()}

    def infer_series(self, series_by_edge: Mapping[str, Series]) -> dict[str, Series]:
        """Return the series of each output edge, at the default stride.

        Args:
            series_by_edge: The series of at least the input edges and `RECORDING_EDGE`.

        Raises:
            ConfigError: The output's read-outs are outside the recording, or missing from an input without context.
        """
        inputs = {port: series_by_edge[edge] for port, edge in self.inputs.items()}
        output = self.stage.series(inputs)
        readouts, recording_readouts = output.readouts, series_by_edge[RECORDING_EDGE].readouts
        if readouts.step < 1 or any(readout not in recording_readouts for readout in (*readouts[:1], *readouts[-1:])):
            raise ConfigError(
                f"its read-outs must ascend within the recording's {recording_readouts}, but are {readouts}"
            )
        sizes = {(series.width, series.height) for series in (output, *inputs.values())}
        if self.color_mode is ColorMode.PLANES and len(sizes) > 1:
            raise ConfigError("it changes the frame size, so it cannot reconstruct the planes of a Bayer mosaic")
        for port, series in inputs.items():
            # The first two and the last element determine whether one range is a subset of another.
            is_subset = all(readout in series.readouts for readout in (*readouts[:2], *readouts[-1:]))
            if self.declared_context[port] == (0, 0) and not is_subset:
                raise ConfigError(
                    f"its read-outs ({_format_readouts(output)}) are not all in its input {port!r} "
                    f"({_format_readouts(series)}); connect an input with the same read-outs, or declare context"
                )
        return {edge: replace(output, kind=kind) for edge, kind in self.outputs.items()}


def _format_readouts(series: Series) -> str:
    return f"start {series.readouts.start}, step {series.readouts.step}"


@dataclass(frozen=True)
class Graph:
    """A directed acyclic graph of stages.

    Attributes:
        nodes: By name, in topological order.
        save: The edges to store.
        crop: The pixels that the outputs cover, or None for the whole frame.
    """

    nodes: dict[str, Node]
    save: tuple[str, ...]
    crop: Region | None = None

    def infer_series(self, recording: Series) -> dict[str, Series]:
        """Return the series that a store would hold of every edge, when `recording` is the series of `RECORDING_EDGE`.

        Raises:
            ConfigError: A stage rejects the read-outs or frame sizes of its inputs.
            InputError: The recording is too short for a stage to produce one item.
        """
        series_by_edge, stored_series = {RECORDING_EDGE: recording}, {RECORDING_EDGE: recording}
        for node in self.nodes.values():
            try:
                outputs = node.infer_series(series_by_edge)
            except SpikelineError as error:
                raise ConfigError(f"stage {node.name!r}: {error}") from None
            for edge, series in outputs.items():
                if self.crop and node.reads_recording:
                    series = outputs[edge] = replace(series, height=self.crop.height, width=self.crop.width)
                if node.striding:
                    readouts = node.striding.get_readouts(recording.readouts, node.striding.stride)
                    series = replace(series, readouts=readouts)
                stored_series[edge] = series.crop(node.stored_region) if node.stored_region else series
            if not all(outputs.values()) or not stored_series[node.first_edge]:
                is_below_one_clip = len(recording) < CLIP_LENGTH
                reason = f"a clip needs {CLIP_LENGTH}" if is_below_one_clip else f"the stage {node.name!r} needs more"
                raise InputError(f"there are only {format_count(len(recording), 'read-out')}, and {reason}")
            series_by_edge |= outputs
        return stored_series

    def infer_unbounded_series(self, recording: Series) -> dict[str, Series]:
        """Return the result of `infer_series` for the frames of `recording` at `UNBOUNDED_READOUTS`."""
        return self.infer_series(replace(recording, readouts=UNBOUNDED_READOUTS))

    def get_computed_series(self, series_by_edge: Mapping[str, Series]) -> dict[str, Series]:
        """Return the items and pixels that are computed of every edge, given the result of `infer_series`."""
        computed = {RECORDING_EDGE: series_by_edge[RECORDING_EDGE]}
        for node in self.nodes.values():
            computed |= node.get_computed_series(series_by_edge)
        return computed

    def get_input_crops(self, node: Node) -> dict[str, Region]:
        """Return, by port, the part of the input's frames that `node` receives, if that is not all of them."""
        region = node.region or self.crop
        producers = {port: self.nodes.get(get_producer_name(edge)) for port, edge in node.inputs.items()}
        return {
            port: region.relative_to(producer.region)
            for port, producer in producers.items()
            if region and producer and producer.region and producer.region != region
        }

    def get_upstream_nodes(self, edges: Iterable[str], stored_edges: Collection[str] = ()) -> list[Node]:
        """Return the nodes that must run to produce `edges`, in topological order.

        Args:
            edges: The edges to produce. Their producers are always included.
            stored_edges: Edges that can be read from the store, at which the traversal stops.
        """
        required_names = set(map(get_producer_name, edges))
        for node in reversed(self.nodes.values()):
            if node.name in required_names:
                required_names |= {get_producer_name(edge) for edge in node.inputs.values() if edge not in stored_edges}
        return [node for node in self.nodes.values() if node.name in required_names]

    def prune_unused_nodes(self) -> Graph:
        """Return the graph without the nodes that no saved edge depends on."""
        return replace(self, nodes={node.name: node for node in self.get_upstream_nodes(self.save)})

    @cached_property
    def directions(self) -> dict[str, int]:
        """The order in which each node's chunks are computed: 1 for forward, -1 for backward, 0 for any order.

        A stateless node inherits the direction of its inputs, so 0 means that no stateful stage is upstream.
        """
        directions = {RECORDING_EDGE: 0}
        for node in self.nodes.values():
            input_directions = {directions[get_producer_name(edge)] for edge in node.inputs.values()} - {0}
            stage_direction = -1 if node.stage.runs_backward() else 1
            directions[node.name] = stage_direction if node.carries_state else max(input_directions, default=0)
        return directions

    @cached_property
    def materialized_edges(self) -> tuple[str, ...]:
        """The edges that must be stored, because they are produced in one direction and consumed in the other."""
        edges = (
            edge
            for node in self.nodes.values()
            for edge in self._iterate_non_view_inputs(node)
            if self.directions[get_producer_name(edge)] * self.directions[node.name] < 0
        )
        return tuple(dict.fromkeys(edges))

    def _iterate_non_view_inputs(self, node: Node) -> Iterator[str]:
        """Yield the input edges, with each view replaced by its own inputs: a view is recomputed, never read back."""
        for edge in node.inputs.values():
            producer = self.nodes.get(get_producer_name(edge))
            yield from self._iterate_non_view_inputs(producer) if producer and producer.stage.view else [edge]

    def get_task_inputs(self, node: Node) -> dict[str, Context]:
        """Return the edges that a task of `node` receives, with the context that it needs of each.

        An inlined producer is replaced by its own inputs, and its context is added to that of `node`.
        """
        contexts: dict[str, Context] = {}
        for port, edge in node.inputs.items():
            producer = self.nodes.get(get_producer_name(edge))
            sources = self.get_task_inputs(producer) if producer and producer.is_inlined else {edge: (0, 0)}
            before, after = node.context[port]
            for source_edge, (source_before, source_after) in sources.items():
                max_before, max_after = contexts.get(source_edge, (0, 0))
                contexts[source_edge] = max(max_before, before + source_before), max(max_after, after + source_after)
        return contexts

    def to_document(self) -> dict[str, Any]:
        """Return the graph as JSON data in the format of a graph file. The store records it as provenance."""
        stages = {
            node.name: {
                "type": node.type,
                "inputs": {port: edge for port, edge in node.inputs.items() if edge != RECORDING_EDGE},
                "params": node.stage.model_dump(mode="json"),
            }
            for node in self.nodes.values()
        }
        return {"stages": stages, "save": list(self.save)}
