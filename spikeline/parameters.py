"""How messages name a parameter: as a Python keyword, unless the command line has installed its own formatter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

type ParameterFormatter = Callable[[str, object], str]


def format_keyword(name: str, value: object) -> str:
    """Return `name` or `name=value` as Python code, in backticks."""
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


_formatter: ParameterFormatter = format_keyword


def format_parameter(name: str, value: object = None) -> str:
    """Return the parameter `name`, with its `value` if one is given, as the caller would write it.

    `format_parameter("overwrite", True)` is "`overwrite=True`" in Python, and "--overwrite" on the command line.
    """
    return _formatter(name, value)


def get_parameter_formatter() -> ParameterFormatter:
    """Return the formatter of this process, so that workers in other processes can use it too."""
    return _formatter


def set_parameter_formatter(formatter: ParameterFormatter) -> None:
    """Use `formatter` for all later messages of this process."""
    global _formatter
    _formatter = formatter


@contextmanager
def use_parameter_formatter(formatter: ParameterFormatter) -> Iterator[None]:
    """Use `formatter` within the context, in all threads."""
    previous = _formatter
    set_parameter_formatter(formatter)
    try:
        yield
    finally:
        set_parameter_formatter(previous)
