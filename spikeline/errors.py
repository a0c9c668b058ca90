"""The errors that a user can fix. The command line prints them without a traceback."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import get_close_matches

from spikeline.parameters import format_parameter


class SpikelineError(Exception):
    """The base class. A message names the cause, and the remedy where there is one."""


class ParameterError(SpikelineError):
    """An argument of a function or a command is invalid, or conflicts with another."""


class UnknownNameError(ParameterError, KeyError):
    """A name is not one of the valid choices."""

    __str__ = SpikelineError.__str__  # KeyError would put the message in quotes


class ConfigError(SpikelineError):
    """A graph, a stage's declaration or a training config is invalid."""


class InputError(SpikelineError):
    """An input (a recording, weights, a sensor profile or training data) is missing, ambiguous or malformed."""


class StageError(SpikelineError):
    """A stage raised an exception, or returned something that it did not declare."""


class ResourceError(SpikelineError):
    """Memory, disk space, a GPU or a cluster is unavailable or too small."""


class StoreError(SpikelineError):
    """A store or another destination cannot be read or written as requested."""


class OutputExistsError(StoreError):
    """The destination holds something else, which is not replaced."""


class StaleOutputError(OutputExistsError):
    """A store holds outputs that are out of date, and `overwrite` was not given."""


class CorruptStoreError(StoreError):
    """A file in a store is missing, fails its checksum, or belongs elsewhere."""

    @property
    def problem(self) -> str:
        """The message without the remedy."""
        return str(self.args[0])

    def __str__(self) -> str:
        return f"{self.problem}; repeat the run with {format_parameter('verify', True)} to repair it"


def make_output_exists_error(file: object) -> OutputExistsError:
    """Return the error for a `file` that would be replaced without `overwrite`."""
    return OutputExistsError(f"{file} exists; give {format_parameter('overwrite', True)} to replace it")


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> UnknownNameError:
    """Return the error for an unknown `name` of a `category` such as "stage", with the closest of `valid_names`.

    A valid name that has `name` as one of its words is preferred, as "reconstruct-fast" is for "fast".
    """
    choices = sorted(valid_names)
    closest = [choice for choice in choices if name in re.split("[-_]", choice)] or get_close_matches(name, choices)
    hint = f"did you mean {closest[0]!r}?" if closest else f"choose from: {', '.join(choices) or '(there are none)'}"
    return UnknownNameError(f"unknown {category} {name!r}; {hint}")
