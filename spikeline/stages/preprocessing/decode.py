"""Decodes raw frames. This is the first stage of every graph."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from spikeline.core.bayer import BayerOption, get_pattern
from spikeline.core.frame_layout import RawFrames
from spikeline.core.series import RECORDING, SPIKES, Kind, Series
from spikeline.errors import InputError
from spikeline.stages.base import Stage
from spikeline.stages.data.calibration import SensorCorrection
from spikeline.stages.data.spikes import Spikes
from spikeline.storage.filesystem.location import Location
from spikeline.storage.sensor_profile import SensorProfile


class Decode(Stage):
    """The recording's raw frames as upright spikes, corrected with a sensor profile if one is given."""

    inputs: ClassVar[dict[str, Kind]] = {"recording": RECORDING}
    output = SPIKES
    view = True
    seconds_per_pixel = 1e-10

    sensor: Path | None = Field(None, description="a sensor profile from `spikeline calibrate`")
    bayer: BayerOption | None = Field(None, description="a color sensor's pattern; none skips the test for a mosaic")

    _correction: SensorCorrection | None = None

    def identity(self) -> dict[str, Any]:
        # Stored fingerprints have no `sensor` key when there is no profile, and no `bayer` key for a gray sensor.
        if not self._load_profile():
            return {}  # the pattern affects only the replacement of bad pixels
        return {key: value for key, value in super().identity().items() if key != "bayer" or get_pattern(self.bayer)}

    def series(self, inputs: dict[str, Series]) -> Series:
        frame = super().series(inputs)
        if (profile := self._load_profile()) and profile.size != (frame.width, frame.height):
            sizes = "{}x{} sensor, and the frames are {}x{}".format(*profile.size, frame.width, frame.height)
            raise InputError(f"{self.sensor} is the profile of a {sizes}")
        return frame

    def setup(self, device: str) -> dict[str, Any]:
        if profile := self._load_profile():
            self._correction = SensorCorrection(profile, is_mosaic=bool(get_pattern(self.bayer)))
        return {}

    def run(self, readouts: range, recording: RawFrames) -> Spikes:
        spikes = Spikes.of(recording)
        if not self._correction:
            return spikes
        packed = self._correction.replace_bad_pixels(spikes.packed)
        return replace(spikes, packed=packed, calibration=self._correction.calibration)

    def _load_profile(self) -> SensorProfile | None:
        return SensorProfile.load(Location.from_path(self.sensor)) if self.sensor else None
