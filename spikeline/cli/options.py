"""Options that several commands share."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Option

Inputs = Annotated[list[str], Argument(metavar="INPUT", help="Paths or URLs: files, directories, patterns, stores.")]
LiveInputs = Annotated[
    list[str],
    Argument(metavar="INPUT", help="Paths or URLs: files, directories, patterns, stores. - is standard input."),
]
Out = Annotated[str, Option(metavar="STORE", help="The Zarr store to write; any fsspec URL.")]
Rate = Annotated[str | None, Option(metavar="HZ", help="Read-outs a second, like 20kHz. It is never guessed.")]
Start = Annotated[str | None, Option(metavar="N", help="The first read-out, or a time like 1.5s.")]
Stop = Annotated[str | None, Option(metavar="N", help="The read-out or time to stop before.")]
Stride = Annotated[str, Option(metavar="N", help="Read-outs from one image to the next, or a time like 50us.")]
Crop = Annotated[str | None, Option(metavar="LEFT,TOP,WIDTH,HEIGHT", help="Compute only these pixels.")]
Bayer = Annotated[
    str | None, Option(metavar="PATTERN", help="A color sensor: BGGR, RGGB, GBRG or GRBG. none reads a mosaic as gray.")
]
Join = Annotated[bool | None, Option("--join/--each", help="Numbered files are one recording, or several.")]
Follow = Annotated[bool, Option("--follow", help="Process one file or directory as it grows, until Ctrl-C.")]
IdleTimeout = Annotated[str | None, Option(metavar="TIME", help="Finish after this long without new data, like 10s.")]
Name = Annotated[
    str | None, Option("--name", metavar="NAME", help="For the input -, the recording's name. [default: live]")
]
Overrides = Annotated[list[str] | None, Option("--set", metavar="STAGE.PARAM=VALUE", help="Change a parameter.")]
Chunk = Annotated[str | None, Option(metavar="READOUTS", help="The length of a task; results are the same.")]
Memory = Annotated[str | None, Option(metavar="BYTES", help="The budget for each machine, like 4GB. [default: 75%]")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where the networks run.")]
Executor = Annotated[str, Option(metavar="auto|ray|local", help="auto starts Ray, except for a very short job.")]
Address = Annotated[str | None, Option(metavar="HOST:PORT", help="Join this Ray cluster; auto finds a running one.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace outputs that are out of date, and no others.")]
Verify = Annotated[bool, Option("--verify", help="Check every stored chunk, and compute the corrupt ones again.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan, and write nothing.")]


def parse_overrides(overrides: list[str] | None) -> dict[str, Any]:
    """Return the values of the `--set KEY=VALUE` options in `overrides`, by key."""
    from spikeline.config.overrides import parse_override

    return dict(map(parse_override, overrides or ()))
