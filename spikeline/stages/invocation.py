"""Calls a stage on one chunk, and converts its outputs and state to their stored form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from spikeline.core.arrays import to_numpy
from spikeline.core.series import INTERVALS, SPIKES, Series
from spikeline.errors import StageError
from spikeline.stages.base import Stage, State
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals, Spikes

type SeriesSlice = Spikes | Intervals | Frames  # consecutive items of a series, in memory


class StageOutputError(StageError):
    """A stage returned outputs, or left a state, that its declaration does not allow."""


def invoke_stage(
    stage: Stage, inputs: dict[str, Any], outputs: dict[str, Series], state: State | None, rate: float | None = None
) -> tuple[dict[str, SeriesSlice], State | None]:
    """Call a stage on one chunk.

    Args:
        stage: The stage, already set up.
        inputs: By port, its input with the declared context.
        outputs: By port ("" for an only output), the read-outs, kind and frame size to produce.
        state: The state after the previous chunk, or None for a stateless stage. The dict is not modified.
        rate: Read-outs per second, if known. Only a stage that sets `uses_rate` receives it.

    Returns:
        The outputs by port, rounded as a store holds them, and the new state as a checkpoint holds it.

    Raises:
        StageOutputError: The outputs or the state do not match the declaration.
    """
    if next(iter(outputs.values())).color_mode:
        from spikeline.stages.color.invocation import invoke_on_color  # gray runs start faster without it

        return invoke_on_color(partial(_invoke_once, rate=rate), stage, inputs, outputs, state)
    return _invoke_once(stage, inputs, outputs, state, rate)


def _invoke_once(
    stage: Stage, inputs: dict[str, Any], outputs: dict[str, Series], state: State | None, rate: float | None
) -> tuple[dict[str, SeriesSlice], State | None]:
    state = None if state is None else dict(state)
    readouts = next(iter(outputs.values())).readouts
    arguments = inputs | ({} if state is None else {"state": state}) | ({"rate": rate} if stage.uses_rate else {})
    result = stage.run(readouts, **arguments)
    try:
        return _validate_outputs(result, outputs), None if state is None else serialize_state(state)
    except (TypeError, ValueError) as error:
        raise StageOutputError(str(error)) from None


def _validate_outputs(result: Any, outputs: dict[str, Series]) -> dict[str, SeriesSlice]:
    """Check the `result` of `run` against the declared `outputs`, and quantize it to the stored dtype."""
    if "" in outputs:
        return {"": _validate_output(result, outputs[""])}
    if not isinstance(result, dict) or result.keys() != outputs.keys():
        raise TypeError(f"it must return a dict of its outputs: {', '.join(outputs)}")
    return {port: _validate_output(result[port], series) for port, series in outputs.items()}


def wrap_stored_array(stored: np.ndarray, series: Series) -> SeriesSlice:
    """Wrap `stored`, the items of `series` as read from a store, as the input of a stage."""
    if series.kind == SPIKES:
        return Spikes(series.readouts, stored, series.width)
    return Frames(series.readouts, stored, series.kind)


def concatenate_slices(parts: Sequence[Any]) -> SeriesSlice:
    """Concatenate `parts`, which are slices of one series in ascending order."""
    return parts[0] if len(parts) == 1 else parts[0].join(parts)


def move_to_host(values: SeriesSlice) -> SeriesSlice:
    """Return `values` with NumPy arrays instead of tensors, which may be on a GPU."""
    return replace(values, codes=values.stored()) if isinstance(values, Frames) else values


def serialize_state(state: State) -> dict[str, np.ndarray]:
    """Return a copy of `state` as contiguous NumPy arrays, which is the form that a checkpoint holds.

    The state is converted after every chunk, so a resumed run sees the same values as an uninterrupted run.

    Raises:
        TypeError: A key is not a string, or a value is not numeric.
    """
    arrays = {name: np.array(to_numpy(value), order="C") for name, value in state.items()}
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise TypeError(f"the keys of `state` must be strings, not {name!r}")
        if array.dtype.kind not in "biuf" or isinstance(state[name], list | tuple):
            raise TypeError(f"state[{name!r}] must be a number, an array or a tensor, not {type(state[name]).__name__}")
    return arrays


def _validate_output(values: Any, series: Series) -> SeriesSlice:
    kind, expected_shape = series.kind, (len(series), *series.value_shape)
    if isinstance(values, Spikes | Intervals | Frames):
        actual_kind = values.kind if isinstance(values, Frames) else SPIKES if isinstance(values, Spikes) else INTERVALS
        declared = (kind.name, series.readouts, expected_shape[1:3])
        if (returned := (actual_kind.name, values.readouts, values.shape)) != declared:
            raise ValueError(f"it returned {returned}, but declares {declared}")
        return values
    if kind == INTERVALS or values is None:
        raise TypeError(f"it returned {type(values).__name__}, but declares {kind.name}")
    if kind.max_rows:
        return Frames(series.readouts, _pad_table_rows(values, expected_shape), kind)
    values = values if hasattr(values, "shape") else np.asarray(values)
    if tuple(values.shape) != expected_shape:
        raise ValueError(f"it returned the shape {tuple(values.shape)}, but declares {expected_shape}")
    if kind == SPIKES:
        spikes = to_numpy(values)
        if spikes.dtype != bool and not np.isin(spikes, (0, 1)).all():
            raise ValueError("it declares spikes, but returned values other than 0 and 1")
        return Spikes(series.readouts, np.packbits(spikes.astype(bool), axis=2, bitorder="little"), series.width)
    if kind.full_scale and "int" in str(values.dtype) and (maximum := int(to_numpy(values).max())) > 1:
        raise ValueError(f"it returned integers up to {maximum}, but {kind.name} values are floats from 0 to 1")
    return Frames.quantise(series.readouts, values, kind)


def _pad_table_rows(items: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Return the rows of each item as one float64 array of `shape` (read-out, row, column), padded with NaN."""
    item_count, max_rows, column_count = shape
    if len(items) != item_count:
        raise ValueError(f"it returned rows for {len(items)} read-outs, but the chunk has {item_count}")
    padded = np.full(shape, np.nan)
    for target, item in zip(padded, items, strict=True):
        rows = np.atleast_2d(to_numpy(item))
        if rows.size and (rows.shape[1:] != (column_count,) or len(rows) > max_rows):
            raise ValueError(f"it returned rows of shape {rows.shape}, but declares at most {(max_rows, column_count)}")
        if rows.size:
            target[: len(rows)] = rows
    return padded
