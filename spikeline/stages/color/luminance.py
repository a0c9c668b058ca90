"""The luminance, (R + 2 G + B) / 4, of mosaics and of RGB images."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spikeline.core.series import IMAGE
from spikeline.stages.data.calibration import RateTransform
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Spikes


@dataclass(frozen=True)
class LuminanceFilter:
    """A `RateTransform` that filters a mosaic with [1, 2, 1] / 4 along both axes.

    For every pattern, and at every pixel, that filter weights R, G and B as 1 : 2 : 1.

    Attributes:
        shape: The height and width of the mosaic. Pixels beyond them are padding, which repeats the last luminance.
        calibration: The sensor's calibration, which is applied first.
    """

    shape: tuple[int, int]
    calibration: RateTransform | None

    def apply(self, values: Any) -> Any:
        """Return the luminance as float32, for an array or a tensor of shape (..., y, x)."""
        values = self.calibration.apply(values) if self.calibration else values
        result = values.astype(np.float32) if isinstance(values, np.ndarray) else values.float().clone()
        for rows, length in zip((result.swapaxes(-1, -2), result), self.shape, strict=True):
            if length > 1:
                sums = rows[..., : length - 1] + rows[..., 1:length]
                sums *= 0.25
                rows[..., : length - 1] = sums
                rows[..., 1 : length - 1] += sums[..., :-1]
                rows[..., :1] *= 2  # the edges are reflected, which continues the pattern
                rows[..., length - 1 :] = 2 * sums[..., -1:]
        return result

    def crop(self, top: int, left: int, height: int, width: int) -> LuminanceFilter:
        return LuminanceFilter((height, width), self.calibration and self.calibration.crop(top, left, height, width))

    def pad(self, row_count: int, column_count: int) -> LuminanceFilter:
        return LuminanceFilter(self.shape, self.calibration and self.calibration.pad(row_count, column_count))


def add_luminance_filter(spikes: Spikes) -> Spikes:
    """Return the `spikes` of a mosaic, with calibrated values that are the luminance."""
    return replace(spikes, calibration=LuminanceFilter(spikes.shape, spikes.calibration))


def compute_luminance(image: Frames) -> Frames:
    """Return the gray images of the RGB `image`."""
    red, green, blue = np.moveaxis(image.stored(), -1, 0)
    codes = (2 * green.astype(np.uint32) + red + blue + 2) // 4
    return Frames(image.readouts, codes.astype(IMAGE.dtype), IMAGE)
