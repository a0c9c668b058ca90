"""Applies a Bayer pattern to a graph: selects each stage's `ColorMode`, and inserts the stages that demosaic."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from spikeline.core.bayer import BayerPattern, ColorMode, get_pattern, shift_pattern
from spikeline.core.series import COLOR_IMAGE, IMAGE, INTERVALS, RECORDING, SPIKES
from spikeline.errors import ConfigError
from spikeline.parameters import format_parameter
from spikeline.pipeline.graph.dag import Graph, Node, get_producer_name
from spikeline.stages.preprocessing.crop import Crop
from spikeline.stages.preprocessing.decode import Decode
from spikeline.stages.registry import find_stage, get_stored_name

MOSAIC_SUFFIX = "-mosaic"  # of a stage's name, whose own name passes to the stage that demosaics its images
RAW_KINDS = frozenset({RECORDING, SPIKES, INTERVALS})
MOSAIC_MODES = (ColorMode.MOSAIC, ColorMode.PLANES)
# Built-in stages, by their names in fingerprints.
POINTWISE_STAGES = frozenset({"TFP", "TFI", "TFSTP"})
MERGING_STAGES = frozenset({"Merge", "LearnedMerge", "Splice"})  # they take only images, and complete a reconstruction
NETWORK_DEMOSAICED_STAGES = frozenset({"Fast", "Transfer"}) | MERGING_STAGES  # all others use `linear_demosaic`
DEMOSAIC_STAGES = frozenset({"Demosaic", "LinearDemosaic"})


def apply_bayer(graph: Graph, precision: str | None = None) -> Graph:
    """Return `graph` with RGB images, if its `decode` stage has a Bayer pattern.

    Args:
        graph: A graph without unused nodes, a crop or a stride.
        precision: That of the inserted networks, unless it is None.

    Raises:
        ConfigError: A stage demosaics an input that is no mosaic, or the name of an inserted stage is taken.
    """
    patterns = _find_patterns(graph)
    modes = _select_modes(graph, patterns)
    rgb_names = set(graph.save) | {
        edge
        for name, node in graph.nodes.items()
        if modes.get(name) not in MOSAIC_MODES and not is_demosaic(node)
        for edge in node.inputs.values()
    }
    renamed = {name: name + MOSAIC_SUFFIX for name in modes if modes[name] in MOSAIC_MODES and name in rgb_names}
    nodes, save = {}, list(graph.save)
    for name, node in graph.nodes.items():
        if is_demosaic(node):
            if modes.get(node.inputs["image"]) not in MOSAIC_MODES:
                raise ConfigError(
                    f"stage {name!r}: its input 'image' is not a mosaic; connect a stage that reconstructs images, "
                    f"and give {format_parameter('bayer')} with the sensor's pattern"
                )
            node = replace(node, stage=node.stage.model_copy(update={"pattern": patterns[name]}))
        if modes.get(name) in MOSAIC_MODES or is_demosaic(node):
            node = replace(node, inputs={port: renamed.get(edge, edge) for port, edge in node.inputs.items()})
        mosaic_name = renamed.get(name, name)
        nodes[mosaic_name] = replace(node, name=mosaic_name, color_mode=modes.get(name))
        if name in renamed:
            if mosaic_name in graph.nodes:
                raise ConfigError(f"stage {mosaic_name!r}: {format_parameter('bayer')} needs this name; rename it")
            nodes[name] = _build_demosaic_node(graph, name, patterns[name], precision)
            directions = {
                graph.directions[other.name] for other in graph.nodes.values() if name in other.inputs.values()
            }
            if name in save and directions >= {-1, 1}:  # it is saved so that the second pass does not compute it
                save.append(mosaic_name)
    return Graph(nodes, tuple(save))


def is_demosaic(node: Node) -> bool:
    """Return whether `node` converts a mosaic to RGB."""
    return get_stored_name(type(node.stage)) in DEMOSAIC_STAGES


def is_pattern_required(graph: Graph) -> bool:
    """Return whether `graph` interprets the spikes as light, and does not state whether they are a mosaic."""
    nodes = graph.nodes.values()
    is_unset = any(isinstance(node.stage, Decode) and node.stage.bayer is None for node in nodes)
    return is_unset and not all(RAW_KINDS.issuperset(node.outputs.values()) for node in nodes)


def _find_patterns(graph: Graph) -> dict[str, BayerPattern]:
    """Return the pattern at the first pixel of each node that is downstream of a color sensor."""
    patterns: dict[str, BayerPattern] = {}
    for name, node in graph.nodes.items():
        inherited = (patterns[key] for key in map(get_producer_name, node.inputs.values()) if key in patterns)
        stage = node.stage
        if pattern := get_pattern(stage.bayer) if isinstance(stage, Decode) else next(inherited, None):
            patterns[name] = shift_pattern(pattern, stage.left, stage.top) if isinstance(stage, Crop) else pattern
    return patterns


def _select_modes(graph: Graph, patterns: dict[str, BayerPattern]) -> dict[str, ColorMode]:
    """Return the mode of each node that receives color data, and is written for gray data."""
    nodes = [
        node
        for node in graph.nodes.values()
        if node.name in patterns and not is_demosaic(node) and not RAW_KINDS.issuperset(node.outputs.values())
    ]
    image_names = {
        node.name
        for node in nodes
        if node.outputs == {node.name: IMAGE} and COLOR_IMAGE not in node.stage.inputs.values()
    }
    mosaic_names = {node.inputs["image"] for node in graph.nodes.values() if is_demosaic(node)} & image_names
    for node in reversed(nodes):
        is_reconstruction = not RAW_KINDS.isdisjoint(node.stage.inputs.values())
        is_merge = get_stored_name(type(node.stage)) in MERGING_STAGES
        if node.name in image_names and (is_reconstruction or is_merge or node.name in mosaic_names):
            mosaic_names |= {node.name, *node.inputs.values()} & image_names

    modes: dict[str, ColorMode] = {}
    for node in nodes:
        if node.name in mosaic_names:
            is_pointwise = get_stored_name(type(node.stage)) in POINTWISE_STAGES
            modes[node.name] = ColorMode.MOSAIC if is_pointwise else ColorMode.PLANES
        elif node.name in image_names and any(
            modes.get(edge) in (*MOSAIC_MODES, ColorMode.COMPONENTS) for edge in node.inputs.values()
        ):
            modes[node.name] = ColorMode.COMPONENTS
        else:
            modes[node.name] = ColorMode.LUMINANCE
    return modes


def _build_demosaic_node(graph: Graph, name: str, pattern: BayerPattern, precision: str | None) -> Node:
    """Return the node that demosaics the images of the node `name` in `graph`, and takes its name."""
    stage_type, inputs, params = "linear_demosaic", {"image": name + MOSAIC_SUFFIX}, {"pattern": str(pattern)}
    if get_stored_name(type(graph.nodes[name].stage)) in NETWORK_DEMOSAICED_STAGES:
        readers = [node for node in graph.get_upstream_nodes([name]) if INTERVALS in node.outputs.values()]
        if len(readers) == 1 and readers[0].stage.view:
            stage_type, inputs["intervals"] = "demosaic", readers[0].first_edge
            params |= {"precision": precision} if precision else {}
    return Node(name, stage_type, find_stage(stage_type, Path()).model_validate(params), inputs, None)
