"""The `spikeline simulate` command."""

from __future__ import annotations

from typing import Annotated, Literal

from typer import Argument, Option

import spikeline
from spikeline.cli.progress import show_progress


def execute_command(
    source: Annotated[
        str,
        Argument(metavar="SOURCE", help="A video, a directory of frames, a photograph, or 'scene' for a built-in one."),
    ],
    out: Annotated[
        str, Option(metavar="PATH", help="NAME.dat, with its truth in NAME.truth.zarr, or a store for both.")
    ],
    size: Annotated[str, Option(metavar="WxH", help="Width x height.")] = "400x250",
    length: Annotated[
        str | None, Option(metavar="N|TIME", help="Read-outs, or a time. By default a whole video, or 1000.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Determines the scene, its motion and the noise.")] = 0,
    speed: Annotated[float, Option(metavar="PIXELS", help="Synthetic motion, in pixels a read-out.")] = 0.25,
    frame_readouts: Annotated[int, Option(metavar="N", help="Read-outs from one frame of a video to the next.")] = 20,
    photos: Annotated[bool, Option("--photos", help="SOURCE holds photographs to move, not frames.")] = False,
    light: Annotated[float, Option(metavar="RATE", help="White's spikes per read-out, up to 1.")] = 0.6,
    photons: Annotated[float, Option(metavar="N", help="Photons in a spike; 0 for no shot noise.")] = 2500,
    fixed_pattern: Annotated[float, Option(metavar="X", help="Spread of the pixels' gains, like 0.03.")] = 0,
    dark_current: Annotated[float, Option(metavar="RATE", help="Spikes per read-out in the dark.")] = 0,
    hot_pixels: Annotated[float, Option(metavar="X", help="The fraction of pixels that are hot.")] = 0,
    dead_pixels: Annotated[float, Option(metavar="X", help="The fraction of pixels that never fire.")] = 0,
    seams: Annotated[float, Option(metavar="X", help="Spread of the gains of bands of 50 columns.")] = 0,
    bayer: Annotated[str | None, Option(metavar="PATTERN", help="A color sensor: BGGR, RGGB, GBRG or GRBG.")] = None,
    rate: Annotated[str | None, Option(metavar="HZ", help="Read-outs a second, like 20kHz.")] = None,
    name: Annotated[
        str | None, Option(metavar="NAME", help="The recording's name in a store; by default, the source's.")
    ] = None,
    device: Annotated[Literal["cpu", "cuda"], Option(help="The same seed gives other noise on a GPU.")] = "cpu",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier simulation.")] = False,
) -> None:
    """Simulate a spike camera, and write the true images, flow and saliency beside its spikes."""
    arguments = dict(locals())
    with show_progress("simulating") as progress:
        result = spikeline.simulate(**arguments, progress=progress)
    print(result)
