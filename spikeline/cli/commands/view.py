"""The `spikeline view` command."""

from __future__ import annotations

import contextlib
from typing import Annotated

from typer import Argument, Option

import spikeline


def execute_command(
    stores: Annotated[
        list[str],
        Argument(
            metavar="STORE...",
            help="What `spikeline run` wrote, or is writing; any fsspec URL. Others are shown beside the first.",
        ),
    ],
    add: Annotated[
        str, Option(metavar="OUTPUTS", help="Single outputs to show too, as STORE:RECORDING/OUTPUT, with commas.")
    ] = "",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="On 127.0.0.1; 0 selects a free port.")] = 0,
) -> None:
    """Serve a private page that plays and compares outputs."""
    with contextlib.suppress(KeyboardInterrupt), spikeline.view(*stores, add=add, port=port) as viewer:
        print(f"open {viewer.url} in a browser; Ctrl-C stops", flush=True)
        viewer.wait()
