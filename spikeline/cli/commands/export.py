"""The `spikeline export` command."""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import spikeline
from spikeline.cli import options
from spikeline.cli.progress import show_progress
from spikeline.core.units import format_count

if TYPE_CHECKING:
    from spikeline.storage.exports.job import ExportResult


def execute_command(
    store: Annotated[str, Argument(metavar="STORE", help="What `spikeline run` wrote; any fsspec URL.")],
    outputs: Annotated[
        str, Argument(metavar="OUTPUT[,...]", help="Such as image or other.zarr:image; several are side by side.")
    ],
    to: Annotated[
        str,
        Option(
            metavar="PATH",
            help="A .mp4, .gif, .tif, .npy, .csv, .dat, .png or .flo, or a directory. "
            "With {recording} in it, every recording is exported.",
        ),
    ],
    recording: Annotated[str | None, Option(metavar="NAME", help="The recording, if the store has several.")] = None,
    format: Annotated[str | None, Option(metavar="png|flo", help="Of a directory's files. [default: png]")] = None,
    start: options.Start = None,
    stop: options.Stop = None,
    step: Annotated[int, Option(metavar="N", help="Take every Nth frame.")] = 1,
    rate: options.Rate = None,
    gain: Annotated[
        float | None, Option(metavar="X", help="Multiplies firing rates; 1 is white. [default: auto]")
    ] = None,
    gamma: Annotated[float, Option(metavar="X", help="Above 1 lifts the shadows; try 2.2 on real recordings.")] = 1.0,
    max_flow: Annotated[float | None, Option(metavar="PIXELS", help="Flow at full color. [default: auto]")] = None,
    white_balance: Annotated[str, Option(metavar="auto|none|R,G,B", help="The gains of a color image.")] = "auto",
    difference: Annotated[bool, Option("--difference", help="Write each later output minus the first.")] = False,
    max_difference: Annotated[
        float | None, Option(metavar="X", help="The difference at full color. [default: auto]")
    ] = None,
    overlay: Annotated[bool, Option(help="Show saliency over the image, or as a gray map.")] = True,
    bits: Annotated[int, Option(metavar="8|16", help="For one image as PNG or TIFF.")] = 8,
    fps: Annotated[float, Option(metavar="N", help="Frames a second, for MP4 and GIF.")] = 25,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file, or a directory's old frames.")] = False,
) -> None:
    """Write a store's outputs as video, images or arrays."""
    arguments = dict(locals())
    with show_progress("exporting") as progress, warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        if recording is None and "{recording}" in to:
            del arguments["recording"]
            results = list(spikeline.export_recordings(**arguments, progress=progress).values())
        else:
            results = [spikeline.export(**arguments, progress=progress)]
    for result in results:
        print(_format_result(result))


def _format_result(result: ExportResult) -> str:
    frames = result.readouts
    settings = {
        "gain": [result.gain],
        "max-flow": [result.max_flow],
        "white-balance": result.white_balance or [None],
        "max-difference": [result.max_difference],
    }
    parts = [f"read-outs {frames.format_ranges(frames.available_indices)}"]
    parts += [f"{name} {','.join(f'{value:g}' for value in values)}" for name, values in settings.items() if values[0]]
    return f"wrote {format_count(len(frames), 'frame')} to {result.path} ({', '.join(parts)})"
