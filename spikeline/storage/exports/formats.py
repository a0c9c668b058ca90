"""The file formats of an export: which one a destination names, and what each can hold."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from spikeline.core.series import FLOW, SPIKES
from spikeline.errors import ParameterError, make_unknown_name_error
from spikeline.parameters import format_parameter
from spikeline.storage.exports.destination import ExportDestination
from spikeline.storage.exports.difference import OutputDifference
from spikeline.storage.exports.selection import FrameSelection
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.output_reader import OutputReader

FORMATS = ("mp4", "gif", "png", "tif", "npy", "flo", "csv", "dat")
VALUE_FORMATS = ("npy", "flo", "csv", "dat")
PER_FRAME_FORMATS = ("png", "flo")  # a file for each frame
MAX_FPS = {"mp4": 240, "gif": 50}  # browsers slow a faster GIF down
MIN_FPS = 0.1


def resolve_destination(
    to: str | os.PathLike[str], format: str | None, stem: str, frames: FrameSelection, *, overwrite: bool
) -> ExportDestination:
    """Return the destination `to` for `frames`. In a directory, the files' names start with `stem`."""
    location = Location.from_path(to)
    if not (path := location.local_path):
        raise ParameterError(f"{format_parameter('to', str(location))} is a URL; an export needs a local path")
    suffix = re.sub("^tiff$", "tif", path.suffix[1:].lower())
    if os.fspath(to).endswith("/") or (suffix not in FORMATS and (not suffix.isalnum() or os.path.isdir(path))):
        suffix = ""
    format = re.sub("^tiff$", "tif", format.lower()) if format else suffix or "png"
    if format not in FORMATS:
        raise ParameterError(f"{make_unknown_name_error('format', format, FORMATS)} (end a directory's name with /)")
    if suffix != format and (suffix or format not in PER_FRAME_FORMATS):
        raise ParameterError(
            f"{format_parameter('format', format)} does not match {format_parameter('to', str(path))}; "
            f"name a .{format} file"
        )
    if suffix in PER_FRAME_FORMATS and len(frames) > 1:
        raise ParameterError(
            f"a .{format} file holds one frame, and there are {len(frames):,}; give a directory as "
            f"{format_parameter('to')} with {format_parameter('format', format)}, or choose one frame, as with "
            f"{format_parameter('start', frames[0])} {format_parameter('stop', frames[0] + 1)}"
        )
    return ExportDestination(path, f".{format}", None if suffix else stem, overwrite)


def check_format(format: str, outputs: Sequence[OutputReader | OutputDifference], bits: int, fps: float) -> None:
    """Raise `ParameterError` unless `format` can hold `outputs` with `bits` bits per sample, at `fps`."""
    name, kind = outputs[0].name, outputs[0].series.kind
    if format in VALUE_FORMATS and len(outputs) > 1:
        raise ParameterError(f"a .{format} file holds one output; export each to its own file")
    if (format == "flo" and kind != FLOW) or (format == "csv" and not kind.max_rows):
        content = "flow" if format == "flo" else "a table"
        raise ParameterError(f"a .{format} file holds {content}, and {name} is of the kind {kind.name}; try .npy")
    if format == "dat" and (kind != SPIKES or isinstance(outputs[0], OutputDifference)):
        description = "a difference" if kind == SPIKES else f"of the kind {kind.name}"
        raise ParameterError(f"a .dat file holds spikes, and {name} is {description}; try .npy")
    if bits not in (8, 16):
        raise ParameterError(f"{format_parameter('bits')} must be 8 or 16, not {bits}")
    has_color_map = kind == FLOW or kind.max_rows or isinstance(outputs[0], OutputDifference)
    if bits == 16 and (format not in ("png", "tif") or len(outputs) > 1 or has_color_map):
        raise ParameterError(
            f"{format_parameter('bits', 16)} is for one gray output or color image as PNG or TIFF; "
            ".npy and .flo keep every value"
        )
    if format in MAX_FPS and not MIN_FPS <= fps <= MAX_FPS[format]:
        raise ParameterError(
            f"{format_parameter('fps')} must be from {MIN_FPS} to {MAX_FPS[format]} for .{format}, not {fps}"
        )
