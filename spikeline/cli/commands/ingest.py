"""The `spikeline ingest` command."""

from __future__ import annotations

import spikeline
from spikeline.cli import options, reader_options
from spikeline.cli.progress import run_with_progress


def execute_command(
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
    join: options.Join = None,
    follow: options.Follow = False,
    idle_timeout: options.IdleTimeout = None,
    name: options.Name = None,
    memory: options.Memory = None,
    executor: options.Executor = "auto",
    address: options.Address = None,
    overwrite: options.Overwrite = False,
    verify: options.Verify = False,
    dry_run: options.DryRun = False,
) -> None:
    """Store recordings as compressed spikes, which `run` takes as input and `export` turns back into a .dat."""
    run_with_progress(spikeline.ingest, **locals())
