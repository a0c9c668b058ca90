"""The `spikeline run` command."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

import spikeline
from spikeline.cli import options, reader_options
from spikeline.cli.progress import run_with_progress


def execute_command(
    graph: Annotated[str, Argument(metavar="GRAPH", help="A built-in graph, like reconstruct, or a YAML file.")],
    inputs: options.LiveInputs,
    out: options.Out,
    size: reader_options.Size = None,
    layout: reader_options.Layout = None,
    bit_order: reader_options.BitOrder = None,
    flip: reader_options.Flip = None,
    key: reader_options.Key = None,
    frame_header: reader_options.FrameHeader = None,
    offset: reader_options.Offset = None,
    insist: reader_options.Insist = False,
    rate: options.Rate = None,
    start: options.Start = None,
    stop: options.Stop = None,
    stride: options.Stride = "20",
    crop: options.Crop = None,
    join: options.Join = None,
    follow: options.Follow = False,
    idle_timeout: options.IdleTimeout = None,
    name: options.Name = None,
    set: options.Overrides = None,
    save: Annotated[str | None, Option(metavar="NAME,...", help="Save these outputs, not the graph's own.")] = None,
    precision: Annotated[
        str | None, Option(metavar="auto|float32|bfloat16|float16", help="For every network's convolutions.")
    ] = None,
    sensor: Annotated[str | None, Option(metavar="FILE", help="A profile from `spikeline calibrate`.")] = None,
    bayer: options.Bayer = None,
    chunk: options.Chunk = None,
    memory: options.Memory = None,
    segments: Annotated[int, Option(metavar="N", help="Split each recording for N workers; not exact.")] = 1,
    device: options.Device = "auto",
    executor: options.Executor = "auto",
    address: options.Address = None,
    overwrite: options.Overwrite = False,
    verify: options.Verify = False,
    dry_run: options.DryRun = False,
) -> None:
    """Run a graph over recordings. It resumes, and reuses what the store already holds."""
    run_with_progress(spikeline.run, **locals() | {"set": options.parse_overrides(set)})
