"""`spikeline.check`, and the listings of stages and graphs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spikeline.core.units import parse_size
from spikeline.pipeline.graph.formatting import format_mermaid, format_text
from spikeline.pipeline.graph.loader import GraphSource, list_built_in_graphs
from spikeline.pipeline.graph.stage_listing import build_graph_schema, describe_stage
from spikeline.pipeline.graph.validation import check_graph
from spikeline.stages.base import Stage
from spikeline.stages.registry import find_stage, get_registered_stages


@dataclass(frozen=True, repr=False)
class CheckedGraph:
    """The result of `check`. It prints as `text`.

    Attributes:
        stages: By name, the configured stages that the saved outputs need, in execution order.
        save: The names of the saved outputs.
        text: The graph with one line for each stage.
        mermaid: The graph as a Mermaid flowchart.
    """

    stages: dict[str, Stage]
    save: list[str]
    text: str
    mermaid: str

    def __repr__(self) -> str:
        return self.text


class StageListing(dict[str, type[Stage]]):
    """The result of `list_stages`: stage classes by type. It prints their inputs, outputs and parameters."""

    def __repr__(self) -> str:
        return "\n\n".join(map(describe_stage, self))


def check(graph: GraphSource, *, size: str | tuple[int, int] = "400x250") -> CheckedGraph:
    """Validate a graph without a recording. The code of its stages is imported.

    Args:
        graph: The name of a built-in graph, a YAML file, or a dict of the same form.
        size: The frame size to validate it for, as "WIDTHxHEIGHT" or (width, height).

    Raises:
        ConfigError: The graph is invalid. The message lists every problem.
    """
    dag = check_graph(graph, parse_size(size))
    stages = {name: node.stage for name, node in dag.nodes.items()}
    return CheckedGraph(stages, list(dag.save), format_text(dag), format_mermaid(dag))


def list_stages(*types: str) -> StageListing:
    """Return the stage classes of the given `types`, or by default of every installed type."""
    return StageListing({name: find_stage(name, Path.cwd()) for name in types or get_registered_stages()})


def list_graphs() -> list[str]:
    """Return the names of the built-in graphs."""
    return list_built_in_graphs()


def get_graph_schema() -> dict[str, Any]:
    """Return the JSON Schema of graph files, with the parameters of every installed stage."""
    return build_graph_schema()
