"""Validates the declaration of a stage class before it runs."""

from __future__ import annotations

import inspect

from spikeline.core.series import Kind
from spikeline.errors import ConfigError
from spikeline.stages.base import Stage


def check_declaration(stage_class: type[Stage]) -> None:
    """Raise `ConfigError` if `stage_class` is incomplete, or its attributes are inconsistent."""
    name = stage_class.__name__
    if inspect.isabstract(stage_class):
        raise ConfigError(f"{name} has no `run` method")
    inputs = getattr(stage_class, "inputs", None)
    if not inputs or not getattr(stage_class, "output", None):
        raise ConfigError(f"{name} must declare `inputs` and `output`")
    output_kinds = stage_class.get_output_kinds().values()
    if not isinstance(inputs, dict) or not all(isinstance(kind, Kind) for kind in (*inputs.values(), *output_kinds)):
        raise ConfigError(f"{name} must declare its inputs and output as kinds, such as IMAGE")
    for field in stage_class.model_fields:
        if field in vars(Stage) or field in Stage.__class_vars__:
            raise ConfigError(f"{name} cannot have a parameter named {field!r}, which is an attribute of Stage")
    if "state" in inspect.signature(stage_class.run).parameters and not stage_class.stateful:
        raise ConfigError(f"{name}.run takes `state`, so the class must set `stateful = True`")
