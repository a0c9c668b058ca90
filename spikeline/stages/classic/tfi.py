"""Texture from interval (Zhu et al. 2019)."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from spikeline.core.series import FULL_SCALE, IMAGE, INTERVALS, Kind
from spikeline.stages.base import ClipStage
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import RATE_TABLE, Intervals

IMAGE_CODE_TABLE = (RATE_TABLE * FULL_SCALE).round().astype(IMAGE.dtype)  # the stored image value by interval


class TFI(ClipStage):
    """The reciprocal of the spike interval at the center of each clip."""

    inputs: ClassVar[dict[str, Kind]] = {"intervals": INTERVALS}
    output = IMAGE
    supports_any_stride = True

    def run(self, readouts: range, intervals: Intervals) -> Frames | np.ndarray:
        if intervals.spikes.calibration:
            return intervals.spikes.calibrated(intervals.at(readouts).look_up(RATE_TABLE))
        return Frames(readouts, intervals.at(readouts).look_up(IMAGE_CODE_TABLE), IMAGE)
