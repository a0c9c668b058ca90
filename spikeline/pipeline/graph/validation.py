"""Builds a validated `Graph` from a graph document. Errors are reported together, each with its file and line."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import BaseModel, ValidationError

from spikeline.config.documents import Document
from spikeline.config.validation import FieldError, list_field_errors
from spikeline.core.hashing import map_paths
from spikeline.core.series import RECORDING, Series
from spikeline.errors import ConfigError, SpikelineError, make_unknown_name_error
from spikeline.pipeline.graph.bayer import apply_bayer
from spikeline.pipeline.graph.dag import RECORDING_EDGE, UNBOUNDED_READOUTS, Graph, Node, get_producer_name
from spikeline.pipeline.graph.loader import GraphSource, read_graph
from spikeline.pipeline.graph.schema import GraphConfig, StageConfig
from spikeline.stages.base import Stage
from spikeline.stages.declaration import check_declaration
from spikeline.stages.registry import find_stage


def load_graph(
    source: GraphSource,
    overrides: Mapping[str, Any] | None = None,
    save: Iterable[str] | None = None,
    shared_params: Mapping[str, Any] | None = None,
) -> Graph:
    """Read and validate a graph, remove the stages that no saved output depends on, and apply its Bayer pattern.

    Args:
        source: The name of a built-in graph, the path of a YAML file, or a mapping of the same form.
        overrides: Values by `STAGE.PARAM` or `STAGE.resources.NAME`. They take precedence over all other values.
        save: If not None, the edges that replace the graph's `save`.
        shared_params: Parameters for every stage that has them. They take precedence over the graph's values.

    Raises:
        ConfigError: The graph is invalid. The message has one line for each error.
        ParameterError: A key of `overrides` is malformed, or names an unknown stage.
    """
    overrides = overrides or {}
    document, declared_stage_names = read_graph(source, overrides, save)
    builder = _GraphBuilder(document, shared_params or {}, overrides.keys())
    graph = builder.build_graph()
    if save is None:
        builder.check_stages_used(graph, declared_stage_names)
    builder.raise_errors()
    return apply_bayer(graph.prune_unused_nodes(), (shared_params or {}).get("precision"))


def check_graph(source: GraphSource, size: tuple[int, int]) -> Graph:
    """Load a graph as `load_graph` does, and also check its stages' files, read-outs and frame sizes.

    Args:
        source: The name of a built-in graph, the path of a YAML file, or a mapping of the same form.
        size: The (width, height) in pixels of the recording to assume.

    Raises:
        ConfigError: The graph is invalid. The message has one line for each error.
    """
    document, declared_stage_names = read_graph(source, {})
    builder = _GraphBuilder(document, {}, ())
    graph = builder.build_graph()
    series_by_edge = {RECORDING_EDGE: Series(RECORDING, UNBOUNDED_READOUTS, height=size[1], width=size[0])}
    for node in graph.nodes.values():
        if all(edge in series_by_edge for edge in node.inputs.values()):
            try:
                node.stage.identity()  # reads the files that the parameters name
                series_by_edge |= node.infer_series(series_by_edge)
            except SpikelineError as error:
                builder.add_error(error, "stages", node.name)
    builder.check_stages_used(graph, declared_stage_names)
    builder.raise_errors()
    return apply_bayer(graph.prune_unused_nodes())


class _GraphBuilder:
    """Converts a document to a `Graph`, and collects the errors in it."""

    def __init__(self, document: Document, shared_params: Mapping[str, Any], overridden_keys: Collection[str]) -> None:
        self._document = document
        self._shared_params = shared_params
        self._overridden_keys = overridden_keys
        self._errors: list[str] = []

    def add_error(self, message: object, *path: str | int) -> None:
        """Record `message` for the value at the key path `path`."""
        stage_prefix = f"stage {path[1]!r}: " if len(path) > 1 and path[0] == "stages" else ""
        self._errors.append(f"{self._document.get_source_location(*path).label}: {stage_prefix}{message}")

    def raise_errors(self) -> None:
        """Raise a `ConfigError` if any error has been recorded."""
        if self._errors:
            raise ConfigError("\n".join(dict.fromkeys(self._errors)))

    def build_graph(self) -> Graph:
        """Return the graph with its nodes in topological order, unused nodes included."""
        config = self._validate_model(GraphConfig, self._document.content, "key")
        self.raise_errors()
        assert config
        nodes = {name: node for name, entry in config.stages.items() if (node := self._build_node(name, entry))}
        self._check_edges(nodes, config)
        producers = {name: list(map(get_producer_name, node.inputs.values())) for name, node in nodes.items()}
        try:
            sorted_names = [name for name in TopologicalSorter(producers).static_order() if name in nodes]
        except CycleError as error:
            cycle = error.args[1]
            self.add_error(f"it is part of a cycle: {' -> '.join(cycle)}", "stages", cycle[0])
        self.raise_errors()
        return Graph({name: nodes[name] for name in sorted_names}, tuple(dict.fromkeys(config.save)))

    def check_stages_used(self, graph: Graph, stage_names: set[str]) -> None:
        """Record an error for each of `stage_names` that no saved output depends on."""
        unused_names = graph.nodes.keys() - graph.prune_unused_nodes().nodes.keys()
        for name in sorted(stage_names & unused_names):
            self.add_error("no saved output depends on it; add it to `save`, or remove it", "stages", name)

    def _validate_model[Model: BaseModel](
        self, model: type[Model], fields: Any, key_noun: str, *path: str
    ) -> Model | None:
        try:
            return model.model_validate(fields)
        except ValidationError as error:
            for field_error in list_field_errors(model, error, key_noun):
                self.add_error(_format_field_error(model, field_error), *path, *field_error.path)
        return None

    def _build_node(self, name: str, entry: StageConfig) -> Node | None:
        """Return the node for `entry`, or None if its type or its parameters are invalid."""
        path = ("stages", name)
        try:
            base_directory = self._document.get_source_location(*path, "type").base_directory
            stage_class = find_stage(entry.type, base_directory) if isinstance(entry.type, str) else entry.type
            check_declaration(stage_class)
        except SpikelineError as error:
            self.add_error(error, *path, "type")
            return None
        params = (entry.params or {}) | {
            key: value
            for key, value in self._shared_params.items()
            if key in stage_class.model_fields and f"{name}.{key}" not in self._overridden_keys
        }
        stage = self._validate_model(stage_class, params, "parameter", *path, "params")
        inputs = self._connect_inputs(name, stage_class, entry.inputs or {})
        if stage is None:
            return None
        self._check_context(name, stage)
        resolved_params = {key: self._resolve_paths(value, *path, "params", key) for key, value in stage}
        type_name = entry.type if isinstance(entry.type, str) else stage_class.__name__
        return Node(name, type_name, stage.model_copy(update=resolved_params), inputs, entry.resources)

    def _connect_inputs(self, name: str, stage_class: type[Stage], edges: dict[str, str]) -> dict[str, str]:
        """Return `edges`, by port, plus the implicit edge of each port that takes the recording."""
        for port in edges.keys() - stage_class.inputs.keys():
            self.add_error(make_unknown_name_error("input", port, stage_class.inputs), "stages", name, "inputs", port)
        inputs = {port: RECORDING_EDGE for port, kind in stage_class.inputs.items() if kind == RECORDING} | edges
        for port in stage_class.inputs.keys() - inputs.keys():
            self.add_error(f"its input {port!r} is not connected; add `inputs: {{{port}: STAGE}}`", "stages", name)
        return inputs

    def _check_context(self, name: str, stage: Stage) -> None:
        for port, context in stage.context().items():
            is_pair = isinstance(context, tuple | list) and len(context) == 2
            if port not in stage.inputs:
                self.add_error(f"context: {make_unknown_name_error('input', port, stage.inputs)}", "stages", name)
            elif not is_pair or not all(isinstance(count, int) and count >= 0 for count in context):
                message = f"the context of {port!r} must be (before, after) in read-outs, not {context!r}"
                self.add_error(message, "stages", name)

    def _resolve_paths(self, value: Any, *path: str) -> Any:
        """Resolve each `Path` in `value` against the directory of the file that set the key path `path`."""
        base_directory = self._document.get_source_location(*path).base_directory
        return map_paths(value, lambda file: base_directory / os.path.expanduser(file))

    def _check_edges(self, nodes: dict[str, Node], config: GraphConfig) -> None:
        kinds = {edge: kind for node in nodes.values() for edge, kind in node.outputs.items()}
        invalid_names = config.stages.keys() - nodes.keys()  # their errors are already recorded

        def check_edge_exists(edge: str, *path: str | int) -> bool:
            if edge not in kinds and get_producer_name(edge) not in invalid_names:
                self.add_error(make_unknown_name_error("stage", edge, [*kinds, *invalid_names]), *path)
            return edge in kinds

        for node in nodes.values():
            for port, edge in node.inputs.items():
                path, expected = ("stages", node.name, "inputs", port), node.stage.inputs.get(port)
                if edge != RECORDING_EDGE and check_edge_exists(edge, *path) and expected not in (None, kinds[edge]):
                    candidates = [
                        candidate
                        for candidate, kind in kinds.items()
                        if kind == expected and get_producer_name(candidate) != node.name
                    ]
                    hint = f"; did you mean {candidates[0]!r}?" if candidates else ""
                    self.add_error(f"input {port!r} takes {expected}, but {edge!r} produces {kinds[edge]}{hint}", *path)
        for index, edge in enumerate(config.save):
            check_edge_exists(edge, "save", index)
        if len({name.casefold() for name in config.stages}) < len(config.stages):
            self.add_error("two stage names differ only in case, which some filesystems ignore", "stages")


def _format_field_error(model: type[BaseModel], error: FieldError) -> str:
    """Return the message for `error`, without the stage name and the source location."""
    match error.path:
        case ("stages", _) if model is GraphConfig and error.error_type == "string_pattern_mismatch":
            return "a name has up to 64 letters, digits, '-' and '_', and starts with a letter or digit"
        case ("stages", _, "type", _) if model is GraphConfig:  # pydantic reports each member of the union
            return "`type` must be a registered name, module:Name or ./file.py:Name"
        case (*_, key) if repr(key) not in error.reason:
            return f"{key}: {error.reason}"
    return error.reason
