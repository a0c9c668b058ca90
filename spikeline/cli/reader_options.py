"""Options that describe how recordings are laid out, for every command that reads one."""

from __future__ import annotations

from typing import Annotated

from typer import Option

Size = Annotated[str | None, Option(metavar="WxH", help="The frame's width and height. [default: from the content]")]
Layout = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Of a .dat file: plain, 416 or pcie. Of an array: thw, hwt, twh, time-packed or row-packed.",
    ),
]
BitOrder = Annotated[str | None, Option(metavar="lsb|msb", help="Which bit of a byte comes first. [default: lsb]")]
Flip = Annotated[
    bool | None,
    Option("--flip/--no-flip", help="Rows are stored bottom-up, as in most .dat files, or upright, as in the rest."),
]
Key = Annotated[str | None, Option(metavar="NAME", help="The array to read, if an .npz, .h5 or .mat file has several.")]
FrameHeader = Annotated[int | None, Option(metavar="BYTES", help="Skip this header before each frame of a .dat file.")]
Offset = Annotated[int | None, Option(metavar="BYTES", help="The first frame of a .dat file begins at this byte.")]
Insist = Annotated[bool, Option("--insist", help="Read with the given size or layout, whatever the content says.")]
