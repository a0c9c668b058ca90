"""The `spikeline calibrate` command."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

import spikeline
from spikeline.cli import options, reader_options
from spikeline.cli.progress import ProgressBar
from spikeline.core.units import format_count
from spikeline.errors import ParameterError


def execute_command(
    out: Annotated[str, Option(metavar="FILE", help="The profile to write, like sensor.safetensors.")],
    recordings: Annotated[list[str] | None, Argument(metavar="[RECORDING]...", help="The inputs of --scene.")] = None,
    scene: Annotated[bool, Option("--scene", help="Calibrate from ordinary recordings of moving scenes.")] = False,
    flat: Annotated[str | None, Option(metavar="INPUT", help="A recording of a blank, evenly lit surface.")] = None,
    dark: Annotated[str | None, Option(metavar="INPUT", help="A recording with the lens covered.")] = None,
    size: reader_options.Size = None,
    layout: reader_options.Layout = None,
    bit_order: reader_options.BitOrder = None,
    flip: reader_options.Flip = None,
    key: reader_options.Key = None,
    frame_header: reader_options.FrameHeader = None,
    offset: reader_options.Offset = None,
    insist: reader_options.Insist = False,
    bayer: options.Bayer = None,
    join: options.Join = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier profile.")] = False,
) -> None:
    """Measure a sensor's fixed pattern, dark current and bad pixels, for `run --sensor`."""
    arguments = {name: value for name, value in locals().items() if name not in ("recordings", "scene")}
    if scene != bool(recordings):
        raise ParameterError("give either --scene with one or more recordings, or --flat INPUT")
    from spikeline.stages.scene_calibration.estimator import SceneProfile  # too slow to import for `--help`

    progress_bar = ProgressBar()
    with progress_bar.display:
        profile = spikeline.calibrate(**arguments, scene=recordings or None, listener=progress_bar)
    estimated = profile.estimated if isinstance(profile, SceneProfile) else ~profile.bad
    is_valid, (width, height) = ~profile.bad, profile.size
    coverage = f"{estimated.mean():.1%} of the pixels estimated, " if scene else ""
    if dark:
        dark_current = f"{profile.dark[is_valid].mean():.2g} spikes per read-out"
    elif scene:
        dark_current = f"varies by {profile.dark[is_valid & estimated].std():.2g} spikes per read-out"
    else:
        dark_current = "not measured"
    print(
        f"wrote {out}: {width}x{height}, {coverage}fixed pattern {profile.gain[is_valid & estimated].std():.1%}, "
        f"dark current {dark_current}, {format_count(int(profile.bad.sum()), 'bad pixel')}"
    )
