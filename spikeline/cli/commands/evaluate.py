"""The `spikeline evaluate` command."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Option

import spikeline
from spikeline.cli import options
from spikeline.cli.progress import ProgressBar


def execute_command(
    subjects: Annotated[
        list[str],
        Argument(
            metavar="STORE|GRAPH|IMAGES...",
            help="Stores to score, graphs to run first, and other methods' directories of images or .npy files.",
        ),
    ],
    truth: Annotated[
        str | None,
        Option(metavar="PATH", help="What simulate wrote, or a REDS or SVS directory. [default: the store's own]"),
    ] = None,
    json: Annotated[str | None, Option(metavar="FILE", help="Also write the scores, by recording too.")] = None,
    gain: Annotated[float | None, Option(help="White's spikes per read-out, unless simulated. [default: 0.6]")] = None,
    white: Annotated[
        float | None, Option(help="White's value in IMAGES, once integers are scaled to 0-1. [default: 1]")
    ] = None,
    perceptual: Annotated[
        str | None, Option(metavar="NAME,...", help="Add lpips, niqe or brisque; they need spikeline[perceptual].")
    ] = None,
    stride: Annotated[int, Option(metavar="N", help="Read-outs from one image of a graph to the next.")] = 20,
    crop: options.Crop = None,
    set: options.Overrides = None,
    save: Annotated[str | None, Option(metavar="NAME,...", help="Score these outputs, not the graph's own.")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Keep each graph's store in this directory.")] = None,
    device: options.Device = "auto",
    executor: options.Executor = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the JSON file, and stale outputs.")] = False,
) -> None:
    """Score images, flow and saliency against the ground truth, and print the protocol."""
    arguments: dict[str, Any] = locals() | {"set": options.parse_overrides(set)}
    progress_bar = ProgressBar()
    with progress_bar.display:
        evaluation = spikeline.evaluate(**arguments, listener=progress_bar)
    print(evaluation)
