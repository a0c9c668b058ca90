"""Argument checks that several public functions share."""

from __future__ import annotations

import os
from collections.abc import Sequence

from spikeline.errors import ParameterError, make_output_exists_error, make_unknown_name_error
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location

DEVICES = ("auto", "cpu", "cuda")


def check_choice(parameter: str, value: str, choices: Sequence[str]) -> None:
    """Raise `UnknownNameError` unless the `value` of `parameter` is one of `choices`."""
    if value not in choices:
        raise make_unknown_name_error(parameter, str(value), choices)


def check_positive_integer(parameter: str, value: object) -> None:
    """Raise `ParameterError` unless the `value` of `parameter` is an integer of at least 1."""
    if not (str(value).isdecimal() and value == int(str(value)) > 0):
        raise ParameterError(f"{format_parameter(parameter)} must be a positive integer, not {value!r}")


def resolve_output_file(parameter: str, path: str | os.PathLike[str], suffix: str, *, overwrite: bool) -> Location:
    """Return the location of `path`, which must end in `suffix`, and must not exist unless `overwrite` is true."""
    file = Location.from_path(path)
    if not file.name.lower().endswith(suffix):
        raise ParameterError(f"{format_parameter(parameter, str(file))} must end in {suffix}")
    if file.stat() and not overwrite:
        raise make_output_exists_error(file)
    return file
