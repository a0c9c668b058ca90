"""Spike intervals (Zhu et al. 2019; eq. 2-4 of Dong et al.'s SSMT)."""

from __future__ import annotations

from typing import ClassVar

from spikeline.core.series import INTERVALS, SPIKES, Kind
from spikeline.stages.base import Context, Stage
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.stages.kernels.cpu.interval_estimation import INTERVAL_CONTEXT


class Interval(Stage):
    """The number of read-outs from a pixel's last spike before each read-out to its first spike at or after it."""

    inputs: ClassVar[dict[str, Kind]] = {"spikes": SPIKES}
    output = INTERVALS
    version = 2
    view = True
    seconds_per_pixel = 1e-10

    def context(self) -> dict[str, Context]:
        return {"spikes": (INTERVAL_CONTEXT, INTERVAL_CONTEXT)}

    def run(self, readouts: range, spikes: Spikes) -> Intervals:
        return Intervals(readouts, spikes)
