"""Texture from playback (Zhu et al. 2019)."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from pydantic import Field, field_validator

from spikeline.core.series import CLIP_LENGTH, FULL_SCALE, IMAGE, SPIKES, Kind
from spikeline.stages.base import ClipStage, Context
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import INTERVAL_TABLE, Spikes
from spikeline.stages.kernels.cpu import packed_bits


class TFP(ClipStage):
    """The mean of the spikes in a time window, which is truncated at the ends of the recording."""

    inputs: ClassVar[dict[str, Kind]] = {"spikes": SPIKES}
    output = IMAGE
    supports_any_stride = True

    window: int = Field(CLIP_LENGTH, ge=1, le=255, description="an odd number of read-outs, centered on the image")

    @field_validator("window")
    @classmethod
    def check_window_is_odd(cls, window: int) -> int:
        if window % 2 == 0:
            raise ValueError("the window must be odd, so that it has a center")
        return window

    def context(self) -> dict[str, Context]:
        return {"spikes": (self.window // 2, self.window // 2)}

    def run(self, readouts: range, spikes: Spikes) -> Frames | np.ndarray:
        centers = np.arange(readouts.start, readouts.stop, readouts.step) - spikes.readouts.start
        starts = (centers - self.window // 2).clip(0)
        stops = (centers + self.window // 2 + 1).clip(max=len(spikes.readouts))
        # For each image, a table from the spike count, 0 to 255, to the rate.
        rate_tables = (INTERVAL_TABLE / (stops - starts)[:, None]).clip(max=1)
        if spikes.calibration:
            rates = packed_bits.count_spikes(spikes.packed, starts, stops, rate_tables.astype(np.float32))
            return spikes.calibrated(rates[..., : spikes.width])
        code_tables = (rate_tables * FULL_SCALE).round().astype(IMAGE.dtype)
        codes = packed_bits.count_spikes(spikes.packed, starts, stops, code_tables)
        return Frames(readouts, codes[..., : spikes.width], IMAGE)
