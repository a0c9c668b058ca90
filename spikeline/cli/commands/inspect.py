"""The `spikeline inspect` command."""

from __future__ import annotations

import sys
from typing import Annotated, Any

from typer import Argument, Exit, Option

import spikeline
from spikeline.cli import options, reader_options


def execute_command(
    inputs: Annotated[list[str], Argument(metavar="INPUT|STORE...", help="Recordings or stores; any fsspec URL.")],
    preview: Annotated[
        str | None, Option(metavar="FILE.png", help="The preview image to write. [default: a new temporary file]")
    ] = None,
    size: reader_options.Size = None,
    layout: reader_options.Layout = None,
    bit_order: reader_options.BitOrder = None,
    flip: reader_options.Flip = None,
    key: reader_options.Key = None,
    frame_header: reader_options.FrameHeader = None,
    offset: reader_options.Offset = None,
    insist: reader_options.Insist = False,
    rate: options.Rate = None,
    join: options.Join = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the --preview file.")] = False,
) -> None:
    """Describe a recording (layout, length, light, faulty pixels, a preview) or a store (outputs, provenance)."""
    arguments: dict[str, Any] = locals() | {"preview": preview or True}
    inspection = spikeline.inspect(**arguments, on_summary=print)
    for message in inspection.failed.values():
        print(f"error: {message}", file=sys.stderr)
    raise Exit(1 if inspection.failed else 0)
