"""Computes a chunk of a color recording with calls of a stage that expects gray data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from spikeline.core.bayer import COMPONENTS, PLANE_SLICES, ColorMode
from spikeline.core.series import COLOR_IMAGE, IMAGE, Series
from spikeline.stages.base import Stage, State
from spikeline.stages.color.luminance import add_luminance_filter, compute_luminance
from spikeline.stages.color.planes import interleave_planes, split_components, split_planes, stack_components
from spikeline.stages.data.spikes import Intervals, Spikes

type Result = tuple[dict[str, Any], State | None]
type Invoke = Callable[[Stage, dict[str, Any], dict[str, Series], State | None], Result]


def invoke_on_color(
    invoke: Invoke, stage: Stage, inputs: dict[str, Any], outputs: dict[str, Series], state: State | None
) -> Result:
    """Call `invoke` as the `color_mode` of `outputs` requires. The other arguments are those of `invoke_stage`.

    The state of several calls is one dict, whose keys are INDEX/KEY. Checkpoints store these keys.
    """
    port, series = next(iter(outputs.items()))
    if series.color_mode is ColorMode.MOSAIC:
        return invoke(stage, inputs, outputs, state)
    if series.color_mode is ColorMode.LUMINANCE:
        gray_inputs = {
            name: values if stage.inputs[name] == COLOR_IMAGE else _convert_to_luminance(values)
            for name, values in inputs.items()
        }
        return invoke(stage, gray_inputs, outputs, state)

    split: Callable[[Any], list[Any]]
    merge: Callable[[list[Any]], Any]
    if series.color_mode is ColorMode.PLANES:
        split, merge = split_planes, interleave_planes
        shapes = [(len(range(series.height)[rows]), len(range(series.width)[cols])) for rows, cols in PLANE_SLICES]
    else:
        split, merge, shapes = split_components, stack_components, [(series.height, series.width)] * len(COMPONENTS)
    parts_by_port = {name: split(values) for name, values in inputs.items()}
    images = []
    new_state: State = {}
    for index, (height, width) in enumerate(shapes):
        prefix = f"{index}/"
        own_state = state and {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        own_inputs = {name: parts[index] for name, parts in parts_by_port.items()}
        own_outputs = {port: replace(series, kind=IMAGE, height=height, width=width)}
        result, own_state = invoke(stage, own_inputs, own_outputs, own_state)
        images.append(result[port])
        new_state |= {prefix + key: value for key, value in (own_state or {}).items()}
    return {port: merge(images)}, None if state is None else new_state


def _convert_to_luminance(values: Any) -> Any:
    if isinstance(values, Intervals):
        return Intervals(values.readouts, add_luminance_filter(values.spikes))
    if isinstance(values, Spikes):
        return add_luminance_filter(values)
    return compute_luminance(values) if getattr(values, "kind", None) == COLOR_IMAGE else values
