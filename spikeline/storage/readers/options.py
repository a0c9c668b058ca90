"""The user's options for reading recordings."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields
from typing import Any

from spikeline.core.units import parse_size
from spikeline.errors import ParameterError, make_unknown_name_error
from spikeline.parameters import format_parameter

DAT_LAYOUTS = ("plain", "416", "pcie")
ARRAY_LAYOUTS = ("thw", "hwt", "twh", "time-packed", "row-packed")


def format_insist_hint() -> str:
    """Return the last clause of an error about content that contradicts the options."""
    return f"or {format_parameter('insist', True)} to read it that way anyway"


@dataclass(frozen=True)
class ReaderOptions:
    """How to read a recording. A field that is None is detected from the content, or has the format's default."""

    size: tuple[int, int] | None = None  # width, height
    layout: str | None = None
    bit_order: str | None = None
    flip: bool | None = None  # whether rows are stored bottom-up
    key: str | None = None  # name of the array in an .npz, .h5 or .mat file
    insist: bool = False  # apply the options even if the content contradicts them
    frame_header: int | None = None  # bytes before each frame of a packed file
    offset: int | None = None  # bytes before the first frame of a packed file

    @staticmethod
    def parse(**options: Any) -> ReaderOptions:
        """Validate keyword `options`, whose values may be strings as on the command line. None selects the default."""
        names = [field.name for field in fields(ReaderOptions)]
        for name in options.keys() - names:
            raise make_unknown_name_error("option", name, names)
        values = {name: value for name, value in options.items() if value is not None}
        if "size" in values:
            values["size"] = parse_size(values["size"])
        for name, choices in (("layout", DAT_LAYOUTS + ARRAY_LAYOUTS), ("bit_order", ("lsb", "msb"))):
            if name in values:
                values[name] = str(values[name]).strip().lower()
                if values[name] not in choices:
                    raise make_unknown_name_error(name.replace("_", " "), values[name], choices)
        for name in ("flip", "insist"):
            if values.get(name, False) not in (True, False):
                raise ParameterError(f"{format_parameter(name)} must be True or False, not {values[name]!r}")
        for name in values.keys() & {"frame_header", "offset"}:
            if not re.fullmatch(r"[0-9]{1,18}", str(values[name]).strip()):
                raise ParameterError(f"{format_parameter(name)} must be a number of bytes, not {values[name]!r}")
            values[name] = int(values[name])
        return ReaderOptions(**values)

    def reject_options(self, source: object, *names: str) -> None:
        """Raise `ParameterError` if any of the options `names` is set, because they do not apply to `source`."""
        for name in names:
            if getattr(self, name) is not None:
                raise ParameterError(f"{format_parameter(name)} does not apply to {source}; leave it out")

    def check_layout(self, source: object, choices: tuple[str, ...]) -> None:
        """Raise `ParameterError` if `layout` is set and is not one of the `choices` for `source`."""
        if self.layout not in (None, *choices):
            raise ParameterError(
                f"{format_parameter('layout', self.layout)} does not apply to {source}; "
                f"choose from: {', '.join(choices)}"
            )
