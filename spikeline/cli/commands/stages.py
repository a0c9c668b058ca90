"""The `spikeline stages` command."""

from __future__ import annotations

import json
from typing import Annotated

from typer import Argument, Option

import spikeline


def execute_command(
    names: Annotated[list[str] | None, Argument(metavar="TYPE", help="By default, all that are installed.")] = None,
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema of graph files, for editors.")] = False,
) -> None:
    """List the stages, with their inputs, outputs and parameters."""
    if schema:
        print(json.dumps(spikeline.get_graph_schema(), indent=1))
        return
    print(spikeline.list_stages(*names or ()))
    if not names:
        print(f"\nshipped graphs: {', '.join(spikeline.list_graphs())}")
