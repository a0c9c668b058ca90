"""The `stage` decorator, which converts a function to a stateless stage."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import create_model

from spikeline.core.series import Kind, Series
from spikeline.stages.base import CLIP_CONTEXT, Context, Stage

SUPPLIED_ARGUMENTS = ("readouts", "device")  # passed by the pipeline if the function has an argument of that name


class FunctionStage(Stage):
    """The base of the classes that `stage` creates.

    The attribute names are part of the fingerprint of a stage that is defined in a notebook.

    Attributes:
        function: The decorated function.
        supplied: The `SUPPLIED_ARGUMENTS` that `function` takes.
        margins: The context of each input.
        per_clip: Whether there is one item for each clip of the first input.
    """

    function: ClassVar[Callable[..., Any]]
    supplied: ClassVar[tuple[str, ...]]
    margins: ClassVar[dict[str, Context]]
    per_clip: ClassVar[bool]

    _device: str

    def series(self, inputs: dict[str, Series]) -> Series:
        series = super().series(inputs)
        return series.clips() if self.per_clip else series

    def context(self) -> dict[str, Context]:
        return self.margins

    def setup(self, device: str) -> dict[str, Any]:
        self._device = device
        return {}

    def run(self, readouts: range, **inputs: Any) -> Any:
        available = {"readouts": readouts, "device": self._device}
        return type(self).function(**inputs, **dict(self), **{name: available[name] for name in self.supplied})


def stage(
    *,
    inputs: dict[str, Kind],
    output: Kind | dict[str, Kind],
    context: dict[str, Context] | None = None,
    clips: bool = False,
    uses_gpu: bool = False,
) -> Callable[[Callable[..., Any]], type[Stage]]:
    """Return a decorator that converts a function to a stateless `Stage` class.

    The function is called once for each chunk, and returns the chunk's items as `Stage.run` does. It takes each input
    by name. It may also take `readouts`, the range of read-outs to compute, and `device`, "cpu" or "cuda". Its other
    arguments become the stage's parameters, which are validated against their annotations.

    Example:
        @stage(inputs={"image": IMAGE}, output=IMAGE)
        def brighten(image, gain: float = 2.0):
            return image.numpy() * gain

    Args:
        inputs: The kind of each input, by argument name.
        output: The kind of the output, or a dict of kinds by name if the function returns a dict.
        context: By input name, how many read-outs an item needs (before, after) its own.
        clips: Whether to produce one item for each clip of the first input, as `ClipStage` does. The default context
            of every input is then the whole clip.
        uses_gpu: Whether the stage runs on a GPU when one is available.

    Raises:
        TypeError: The decorated function has no argument for one of `inputs`.
    """

    def decorate(function: Callable[..., Any]) -> type[Stage]:
        arguments = inspect.signature(function).parameters
        if missing_names := inputs.keys() - arguments.keys():
            raise TypeError(f"{function.__name__} declares the input {min(missing_names)!r}, but has no such argument")
        fields: dict[str, Any] = {
            name: _make_field_definition(argument)
            for name, argument in arguments.items()
            if name not in (*inputs, *SUPPLIED_ARGUMENTS)
        }
        stage_class = create_model(
            function.__name__,
            __base__=FunctionStage,
            __module__=function.__module__,
            __doc__=function.__doc__,
            **fields,
        )
        stage_class.__qualname__ = function.__qualname__
        stage_class.function = function
        stage_class.supplied = tuple(name for name in SUPPLIED_ARGUMENTS if name in arguments)
        stage_class.inputs, stage_class.output, stage_class.uses_gpu = inputs, output, uses_gpu
        stage_class.margins = (dict.fromkeys(inputs, CLIP_CONTEXT) if clips else {}) | (context or {})
        stage_class.per_clip = clips
        return stage_class

    return decorate


def _make_field_definition(argument: inspect.Parameter) -> tuple[Any, Any]:
    """Return (annotation, default) for `create_model`, where a default of `...` marks a required field."""
    default = ... if argument.default is argument.empty else argument.default
    return Any if argument.annotation is argument.empty else argument.annotation, default
