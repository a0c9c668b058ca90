"""Crops packed spikes without unpacking them."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from spikeline.core.region import Region
from spikeline.core.series import SPIKES, Kind, Series
from spikeline.errors import ConfigError
from spikeline.stages.base import Stage
from spikeline.stages.data.spikes import Spikes


class Crop(Stage):
    """A rectangular region of the spikes, so that later stages process fewer pixels."""

    inputs: ClassVar[dict[str, Kind]] = {"spikes": SPIKES}
    output = SPIKES
    view = True
    seconds_per_pixel = 1e-10

    left: int = Field(0, ge=0, description="the first column")
    top: int = Field(0, ge=0, description="the first row, counted from the top of the upright image")
    width: int = Field(ge=1, description="in pixels")
    height: int = Field(ge=1, description="in pixels")

    def series(self, inputs: dict[str, Series]) -> Series:
        frame, right, bottom = inputs["spikes"], self.left + self.width, self.top + self.height
        if right > frame.width or bottom > frame.height:
            raise ConfigError(f"the crop ends at {right}x{bottom}, but the frame is {frame.width}x{frame.height}")
        return replace(frame, width=self.width, height=self.height)

    def run(self, readouts: range, spikes: Spikes) -> Spikes:
        return spikes.crop(Region(self.left, self.top, self.width, self.height))
