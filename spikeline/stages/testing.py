"""`check_stage`, which tests the properties of a stage that chunking and resuming rely on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from spikeline.core.frame_layout import FrameLayout, RawFrames
from spikeline.core.series import INTERVALS, RECORDING, SPIKES, Kind, Series
from spikeline.stages.base import Stage, State
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.stages.declaration import check_declaration
from spikeline.stages.invocation import StageOutputError, invoke_stage, serialize_state

FIRST_READOUT = 7  # not 0, so that a stage that uses a read-out as an array index fails
MIN_ITEM_COUNT = 4  # more than the largest chunk size that is tested

type Outputs = dict[str, np.ndarray]  # float64 items by port


class StageCheckError(AssertionError):
    """A stage failed `check_stage`."""


def check_stage(
    stage: Stage | type[Stage], *, size: tuple[int, int] = (43, 27), length: int = 333, tolerance: float = 1e-3
) -> None:
    """Run a stage on the CPU over a small synthetic scene, and check that the pipeline can chunk and resume it.

    The stage passes if it:

    - returns the shapes that it declares;
    - reads no more context than it declares;
    - gives the same result for every chunk size;
    - keeps everything that passes between chunks in `state`, so that a new instance can resume from a checkpoint.

    Args:
        stage: A stage, or a stage class whose parameters all have defaults.
        size: The (width, height) of the scene in pixels.
        length: The length of the scene in read-outs.
        tolerance: The largest mean absolute difference that is allowed between two results for the same item.

    Raises:
        StageCheckError: The stage fails a check. This is an `AssertionError`.
        ConfigError: The stage's class is declared incorrectly.
        ValueError: `length` is too small for the stage to produce four items.
    """
    check_declaration(stage if isinstance(stage, type) else type(stage))
    harness = _StageHarness(stage() if isinstance(stage, type) else stage, size, length)
    expected_outputs = harness.compute_outputs(len(harness.readouts))

    def check_outputs(actual_outputs: Outputs, diagnosis: str) -> None:
        for port, expected in expected_outputs.items():
            actual = actual_outputs[port]
            difference = np.nan_to_num(np.abs(expected - actual)).reshape(len(expected), -1).mean(1)
            difference[(np.isnan(expected) != np.isnan(actual)).reshape(len(expected), -1).any(1)] = np.inf
            if difference.max() > tolerance:
                item = f"read-out {harness.readouts[difference.argmax()]}{f' of {port!r}' if port else ''}"
                raise StageCheckError(f"{harness.name} {diagnosis}: {item} differs by a mean of {difference.max():.3g}")

    try:
        for items_per_chunk in (1, 3):
            check_outputs(harness.compute_outputs(items_per_chunk), "depends on the chunk size")
    except (StageCheckError, IndexError) as error:
        if harness.passes_with_full_context(tolerance):
            raise StageCheckError(f"{harness.name} declares too little context: {error}") from error
        raise
    check_outputs(harness.compute_outputs(3, restart=True), "keeps data outside `state`, so it cannot resume")


class _StageHarness:
    """Runs a stage in chunks over synthetic inputs, as a worker does."""

    def __init__(self, stage: Stage, size: tuple[int, int], length: int) -> None:
        self._stage, self.name = stage, type(stage).__name__
        scene = Series(SPIKES, range(FIRST_READOUT, FIRST_READOUT + length), height=size[1], width=size[0])
        self._inputs = {port: _make_input(kind, scene, seed) for seed, (port, kind) in enumerate(stage.inputs.items())}
        input_series = {
            port: replace(scene, kind=kind, readouts=self._inputs[port].readouts) for port, kind in stage.inputs.items()
        }
        output = stage.series(input_series)
        self._output_series = {port: replace(output, kind=kind) for port, kind in stage.get_output_kinds().items()}
        self.readouts = output.readouts
        if len(output) < MIN_ITEM_COUNT:
            raise ValueError(f"{self.name} produces only {len(output)} items with {length=}; increase `length`")

    def compute_outputs(self, items_per_chunk: int, *, restart: bool = False, extra_context: int = 0) -> Outputs:
        """Return the outputs for the whole scene.

        Args:
            items_per_chunk: The number of items in each call of the stage.
            restart: Whether each chunk uses a new instance of the stage, and a state that was saved and reloaded.
            extra_context: Read-outs to add to both sides of the declared context.
        """
        starts = range(0, len(self.readouts), items_per_chunk)
        chunks = [self.readouts[start : start + items_per_chunk] for start in starts]
        direction = -1 if self._stage.stateful and self._stage.runs_backward() else 1
        results = list(self._run_chunks(chunks[::direction], restart, extra_context))[::direction]
        return {port: np.concatenate([result[port] for result in results]) for port in self._output_series}

    def passes_with_full_context(self, tolerance: float) -> bool:
        """Return whether the chunk size has no effect when every chunk receives the whole of each input."""
        try:
            expected = self.compute_outputs(len(self.readouts), extra_context=10**9)
            actual = self.compute_outputs(3, extra_context=10**9)
        except Exception:  # for example, the stage derives the length of its output from that of its inputs
            return False
        return all(np.nan_to_num(np.abs(actual[port] - expected[port])).mean() <= tolerance for port in expected)

    def _run_chunks(self, chunks: list[range], restart: bool, extra_context: int) -> Iterator[Outputs]:
        stage, context = self._create_instance(), self._stage.context()
        state: State | None = {} if stage.stateful else None
        for readouts in chunks:
            inputs = {}
            for port, values in self._inputs.items():
                before, after = context.get(port, (0, 0))
                inputs[port] = values.between(
                    readouts[0] - before - extra_context, readouts[-1] + after + extra_context
                )
            output_series = {port: replace(series, readouts=readouts) for port, series in self._output_series.items()}
            try:
                outputs, state = invoke_stage(stage, inputs, output_series, state)
            except StageOutputError as error:
                raise StageCheckError(f"{self.name} violates its declaration: {error}") from None
            yield {port: output.numpy().astype(np.float64) for port, output in outputs.items()}
            if restart:
                stage = self._create_instance()
                state = None if state is None else serialize_state(load(save(state)))

    def _create_instance(self) -> Stage:
        stage = self._stage.model_copy(deep=True)
        stage.setup("cpu")
        return stage


def _make_input(kind: Kind, scene: Series, seed: int) -> Any:
    """Return drifting stripes with noise, which are smooth enough for a network and differ at every read-out."""
    is_spike_data = kind in (RECORDING, SPIKES, INTERVALS)
    readouts = scene.readouts if is_spike_data else scene.clips().readouts
    t, y, x = np.meshgrid(readouts, range(scene.height), range(scene.width), indexing="ij", sparse=True)
    rates = 0.3 + 0.28 * np.sin(x / 4 + t / 50) * np.cos(y / 5 - t / 90)
    if not is_spike_data:
        series = replace(scene, kind=kind, readouts=readouts)
        noise = np.random.default_rng(seed).random((len(series), *series.item_shape))
        return Frames.quantise(readouts, noise if kind.components else rates + 0.4 * noise, kind)
    bits = np.diff(np.floor(rates.cumsum(0)), axis=0, prepend=0) > 0
    spikes = Spikes(readouts, np.packbits(bits, axis=2, bitorder="little"), scene.width)
    if kind == RECORDING:
        layout = FrameLayout(scene.width, scene.height, 8 * spikes.packed.shape[2], bottom_up=True)
        return RawFrames(readouts, spikes.packed.reshape(len(readouts), -1), layout)
    return spikes if kind == SPIKES else Intervals(readouts, spikes)
