"""Computes a chunk at any stride with calls of a stage that expects one item every `CLIP_STRIDE` read-outs.

A flow always points to the previous item of its own series, so every function here that changes the step of a series
also rescales its flow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from spikeline.core.region import Region
from spikeline.core.series import CLIP_STRIDE, FLOW, Series, find_index_slice
from spikeline.stages.base import Context, Stage, State
from spikeline.stages.data.frames import Frames
from spikeline.stages.invocation import concatenate_slices, invoke_stage, move_to_host

MAX_FLOW = float(np.finfo(FLOW.dtype).max)  # pixels

type Outputs = dict[str, Any]  # by port, a `SeriesSlice` or `Windows`
type Invoke = Callable[[range, State | None, int | None], tuple[Outputs, State | None]]


class StrideMethod(Enum):
    """How a stage's items are divided into calls."""

    DIRECT = auto()  # the stage receives the items at the run's stride, and has one state
    STREAMS = auto()  # interleaved streams of `CLIP_STRIDE`, each with its own state
    WINDOWS = auto()  # one call for each item, on the clips around it, from an empty state
    VIEW = auto()  # one call for each of the `Windows` that were read of the recording


@dataclass(frozen=True)
class Windows:
    """For each item of a chunk, a separate slice of a series around the item's read-out.

    Attributes:
        readouts: The read-out of each item.
        slices: For each item, its `RawFrames`, `Spikes`, `Intervals` or `Frames`.
    """

    readouts: range
    slices: tuple[Any, ...]

    def between(self, first: int, last: int) -> Windows:
        """Return the windows of the items from read-out `first` to `last` inclusive."""
        indices = find_index_slice(self.readouts, first, last)
        return Windows(self.readouts[indices], self.slices[indices])

    def get_slice(self, readout: int) -> Any:
        """Return the window of the item at `readout`."""
        return self.slices[self.readouts.index(readout)]

    def crop(self, region: Region) -> Windows:
        """Return the pixels of `region` in every window."""
        return Windows(self.readouts, tuple(window.crop(region) for window in self.slices))

    def select_centers(self) -> Frames:
        """Return the items at `readouts`, without the rest of their windows, which must be `Frames`."""
        centers = [frames.between(readout, readout) for readout, frames in zip(self.readouts, self.slices, strict=True)]
        return _interleave_frames(self.readouts, centers)

    @staticmethod
    def join(parts: Sequence[Windows]) -> Windows:
        """Concatenate `parts`, which are adjacent and in ascending order."""
        first, last = parts[0].readouts, parts[-1].readouts
        slices = tuple(window for part in parts for window in part.slices)
        return Windows(range(first.start, last[-1] + 1, first.step), slices)


@dataclass(frozen=True)
class CallSplit:
    """How one chunk of a stage is divided into calls.

    Attributes:
        method: The division.
        contexts: By port, the context that each call receives.
        strided_ports: The ports whose inputs follow the run's stride.
        window: For `WINDOWS` and `VIEW`, the read-outs that are computed before and after each item.
        keeps_windows: Whether the outputs are `Windows`, because a consumer needs more than the items themselves.
    """

    method: StrideMethod
    contexts: dict[str, Context]
    strided_ports: frozenset[str] = frozenset()
    window: Context = (0, 0)
    keeps_windows: bool = False


@dataclass(frozen=True)
class StridedCall:
    """One chunk of a stage in a run whose stride is not `CLIP_STRIDE`.

    Attributes:
        split: How the chunk is divided into calls.
        readouts: The read-outs of the chunk's items.
        available_readouts: The read-outs, with step 1, at which the stage can produce an item.
    """

    split: CallSplit
    readouts: range
    available_readouts: range

    def invoke_stage(
        self,
        stage: Stage,
        inputs: dict[str, Any],
        outputs: dict[str, Series],
        state: State | None,
        rate: float | None = None,
    ) -> tuple[Outputs, State | None]:
        """Compute the chunk. The arguments and the result are those of `invocation.invoke_stage`, or `Windows`."""
        split = self.split
        if split.method is StrideMethod.DIRECT:
            inputs = inputs | {port: select_stride(inputs[port], self.readouts) for port in split.strided_ports}

        def invoke(readouts: range, state: State | None, center: int | None) -> tuple[Outputs, State | None]:
            selected = {}
            for port, values in inputs.items():
                if center is not None and isinstance(values, Windows):
                    values = values.get_slice(center)
                before, after = split.contexts[port]
                values = values.between(readouts[0] - before, readouts[-1] + after)
                selected[port] = select_stride(values, readouts) if port in split.strided_ports else values
            declared = {port: replace(series, readouts=readouts) for port, series in outputs.items()}
            return invoke_stage(stage, selected, declared, state, rate)

        window_inputs = [values for values in inputs.values() if isinstance(values, Windows)]
        if split.method is StrideMethod.VIEW:
            if not window_inputs:  # the windows would have overlapped, so the recording was read in one piece
                return invoke_stage(stage, inputs, outputs, state, rate)
            windows = [self._get_window(n, 1, window_inputs[0].get_slice(n).readouts) for n in self.readouts]
            return self._invoke_windows(invoke, windows, stateful=False), None
        if split.method is StrideMethod.WINDOWS:
            windows = [self._get_window(center, CLIP_STRIDE, self.available_readouts) for center in self.readouts]
            return self._invoke_windows(invoke, windows, stateful=stage.stateful), None
        if split.method is StrideMethod.STREAMS:
            return self._invoke_streams(invoke, state)
        if window_inputs:
            return self._invoke_items(invoke, state, backward=stage.runs_backward())
        return invoke(self.readouts, state, None)

    def _get_window(self, center: int, step: int, available: range) -> range:
        window = range(center - self.split.window[0], center + self.split.window[1] + 1, step)
        return window[find_index_slice(window, available[0], available[-1])]

    def _invoke_windows(self, invoke: Invoke, windows: Sequence[range], *, stateful: bool) -> Outputs:
        results = [
            invoke(readouts, {} if stateful else None, center)[0]
            for center, readouts in zip(self.readouts, windows, strict=True)
        ]
        outputs = {
            port: Windows(self.readouts, tuple(move_to_host(result[port]) for result in results)) for port in results[0]
        }
        return outputs if self.split.keeps_windows else {port: out.select_centers() for port, out in outputs.items()}

    def _invoke_streams(self, invoke: Invoke, state: State | None) -> tuple[Outputs, State | None]:
        """The state of all streams is one dict, whose keys are PHASE/KEY. Checkpoints store these keys."""
        results, stream_count = [], CLIP_STRIDE // self.readouts.step
        for index, first in enumerate(self.readouts[:stream_count]):
            prefix = f"{first % CLIP_STRIDE}/"
            own_keys = [key for key in state or () if key.startswith(prefix)]
            own_state = None if state is None else {key.removeprefix(prefix): state[key] for key in own_keys}
            result, own_state = invoke(self.readouts[index::stream_count], own_state, None)
            if state is not None and own_state is not None:
                state = {key: value for key, value in state.items() if key not in own_keys}
                state |= {prefix + key: value for key, value in own_state.items()}
            results.append(result)
        return {port: _interleave_frames(self.readouts, [out[port] for out in results]) for port in results[0]}, state

    def _invoke_items(self, invoke: Invoke, state: State | None, *, backward: bool) -> tuple[Outputs, State | None]:
        """Call the stage for each item in turn, because the spikes between the items were not read."""
        results, direction = [], -1 if backward else 1
        for index in range(len(self.readouts))[::direction]:
            result, state = invoke(self.readouts[index : index + 1], state, self.readouts[index])
            results.append(result)
        return {port: concatenate_slices([out[port] for out in results[::direction]]) for port in results[0]}, state


def select_stride(values: Frames | Windows, grid: range) -> Frames:
    """Return the items of `values` that are on `grid`, extended in both directions, as a series with its step.

    The step of `values` must divide that of `grid`, unless `values` is a single item.
    """
    frames = values.select_centers() if isinstance(values, Windows) else values
    source = frames.readouts
    if source.step == grid.step:
        return frames
    indices = slice((grid.start - source.start) % grid.step // source.step, None, max(1, grid.step // source.step))
    selected = source[indices]
    readouts = range(selected.start, selected.start + len(selected) * grid.step, grid.step)
    codes = np.ascontiguousarray(frames.stored()[indices])
    return Frames(readouts, _scale_flow(codes, grid.step / source.step) if frames.kind == FLOW else codes, frames.kind)


def _interleave_frames(readouts: range, parts: Sequence[Frames]) -> Frames:
    """Return the series at `readouts` that consists of `parts`, which have one step and hold each item once."""
    kind, part_step = parts[0].kind, parts[0].readouts.step
    codes = np.empty((len(readouts), *parts[0].codes.shape[1:]), kind.dtype)
    for part in parts:
        codes[find_index_slice(readouts, part.readouts[0], part.readouts[-1])][
            :: max(1, part_step // readouts.step)
        ] = part.stored()
    return Frames(readouts, _scale_flow(codes, readouts.step / part_step) if kind == FLOW else codes, kind)


def _scale_flow(flow: np.ndarray, factor: float) -> np.ndarray:
    return np.multiply(flow, factor, dtype=np.float32).clip(-MAX_FLOW, MAX_FLOW).astype(FLOW.dtype)
