"""The GPU self-test: runs a network stage on a small input, and compares each kernel and CUDA graph with torch."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE, FLOW, IMAGE, INTERVALS, SPIKES
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.stages.kernels.verification import describe_fallbacks, kernel_failures, override_policy
from spikeline.stages.learned.base import NetworkStage

HEIGHT, WIDTH = 36, 52  # not multiples of 8, nor of any kernel's block
IMAGE_COUNT = 3  # the third image is the first whose flow starts from nonzero motion


def run_self_test(stage: NetworkStage) -> float:
    """Run `stage`, which must be set up, and disable each kernel or CUDA graph that fails its comparison.

    Returns:
        The duration of the test, in seconds.

    Raises:
        RuntimeError: Plain torch fails on the device too.
        FloatingPointError: The result contains NaN or infinity.
    """
    start_time = time.perf_counter()
    spikes = simulate_spikes(CLIP_LENGTH + (IMAGE_COUNT - 1) * CLIP_STRIDE, HEIGHT, WIDTH)
    readouts = range(CLIP_LENGTH // 2, len(spikes.readouts) - CLIP_LENGTH // 2, CLIP_STRIDE)
    generator, shape = np.random.default_rng(0), (IMAGE_COUNT, HEIGHT, WIDTH)
    inputs_by_kind = {
        SPIKES.name: spikes,
        INTERVALS.name: Intervals(spikes.readouts, spikes),
        IMAGE.name: Frames.quantise(readouts, generator.uniform(0.1, 0.5, shape), IMAGE),
        FLOW.name: Frames.quantise(readouts, generator.normal(0, 2, (*shape, 2)), FLOW),
    }
    inputs: dict[str, Any] = {port: inputs_by_kind[kind.name] for port, kind in stage.inputs.items()}
    with override_policy(self_test=True):
        stage.run(readouts, **inputs, **({"state": {}} if stage.stateful else {}))
    return time.perf_counter() - start_time


def describe_failures(stages: Mapping[str, NetworkStage]) -> str | None:
    """Return a one-line summary of the self-test failures of `stages`, keyed by name, or None if there are none."""
    graph_failures = {f"the CUDA graph of {name}": stage.get_graph_failure() for name, stage in stages.items()}
    failures = kernel_failures | {name: cause for name, cause in graph_failures.items() if cause}
    return describe_fallbacks(failures) if failures else None


def simulate_spikes(readout_count: int, height: int, width: int) -> Spikes:
    """Return the spikes of a drifting texture, from an integrate-and-fire sensor with a fixed seed."""
    t, y, x = (np.arange(size, dtype=np.float32) for size in (readout_count, height, width))
    rates = 0.3 + 0.25 * np.sin(x / 3 - t[:, None, None] / 30) * np.cos(y[:, None] / 4 + t[:, None, None] / 50)
    charge = np.random.default_rng(0).random((height, width), np.float32) + rates.cumsum(0)
    spikes = np.diff(np.floor(charge), axis=0, prepend=np.float32(0)) > 0
    return Spikes(range(readout_count), np.packbits(spikes, axis=2, bitorder="little"), width)
