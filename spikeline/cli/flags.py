"""How messages name a parameter on the command line."""

from __future__ import annotations

NEGATIVE_FLAGS = {"join": "--each"}  # the flags for False that are not spelled --no-NAME


def format_flag(name: str, value: object) -> str:
    """Return the flag for the Python parameter `name`, with its `value` unless that is None."""
    flag = name.replace("_", "-")
    if value is False:
        return NEGATIVE_FLAGS.get(name, f"--no-{flag}")
    return f"--{flag}" if value is None or value is True else f"--{flag} {value}"
