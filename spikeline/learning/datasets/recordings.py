"""Reads windows of recordings for training."""

from __future__ import annotations

from spikeline.stages.data.spikes import Spikes
from spikeline.stages.kernels.cpu.interval_estimation import INTERVAL_CONTEXT
from spikeline.storage.readers.base import Recording


def read_spikes_with_context(recording: Recording, readouts: range) -> Spikes:
    """Read `readouts` from `recording`, with the surrounding read-outs that their intervals depend on."""
    start, stop = readouts[0] - INTERVAL_CONTEXT, readouts[-1] + 1 + INTERVAL_CONTEXT
    return Spikes.of(recording.read(range(max(0, start), min(recording.readouts.stop, stop))))
