"""The `spikeline check` command."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

import spikeline


def execute_command(
    graph: Annotated[str, Argument(metavar="GRAPH", help="A built-in graph, or a YAML file. Its code is imported.")],
    size: Annotated[str, Option(metavar="WxH", help="The frame size to check it for.")] = "400x250",
    mermaid: Annotated[bool, Option("--mermaid", help="Draw it as Mermaid, not as text.")] = False,
) -> None:
    """Validate a graph, and draw it."""
    checked_graph = spikeline.check(graph, size=size)
    print(checked_graph.mermaid if mermaid else checked_graph)
