"""Applies a sensor profile: corrects each pixel's gain and dark rate, and replaces bad pixels."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol

import numpy as np

from spikeline.stages.data.frames import to_tensor
from spikeline.storage.sensor_profile import SensorProfile

MAX_REPLACEMENT_DISTANCE = 8  # pixels along each axis
SATURATION_RATE = 0.98  # spikes per read-out
HOT_PIXEL_EXCESS_RATE = 0.05  # spikes per read-out in the dark, above the median pixel's
MIN_GAIN, MAX_GAIN = 0.4, 2.0  # of a pixel that can be corrected


class RateTransform(Protocol):
    """An affine map of frames of spikes or rates. It commutes with any mean over time."""

    def apply(self, values: Any) -> Any:
        """Return the float32 result for an array or a tensor of shape (..., y, x)."""

    def crop(self, top: int, left: int, height: int, width: int) -> RateTransform:
        """Return the map for the `height` by `width` pixels that start at (`top`, `left`)."""

    def pad(self, row_count: int, column_count: int) -> RateTransform:
        """Return the map for frames whose last row is repeated `row_count` times, and last column `column_count`."""


@dataclass(frozen=True)
class Calibration:
    """A `RateTransform` from each pixel's measured spikes or rates to those of a uniform sensor.

    Attributes:
        scale: float32 array of shape (y, x).
        offset: float32 array of shape (y, x), in spikes per read-out.
    """

    scale: np.ndarray
    offset: np.ndarray

    def apply(self, values: Any) -> Any:
        """Return `values * scale + offset` as float32, for an array or a tensor of shape (..., y, x)."""
        scale: Any = self.scale
        offset: Any = self.offset
        if not isinstance(values, np.ndarray):
            scale, offset = to_tensor(scale, values.device), to_tensor(offset, values.device)
        result = values * scale
        result += offset
        return result

    def crop(self, top: int, left: int, height: int, width: int) -> Calibration:
        """Return the calibration of the `height` by `width` pixels that start at (`top`, `left`)."""
        region = np.s_[top : top + height, left : left + width]
        return Calibration(self.scale[region], self.offset[region])

    def pad(self, row_count: int, column_count: int) -> Calibration:
        """Return the calibration with the last row repeated `row_count` times, and the last column `column_count`."""
        padding = ((0, row_count), (0, column_count))
        return Calibration(np.pad(self.scale, padding, "edge"), np.pad(self.offset, padding, "edge"))


class SensorCorrection:
    """The corrections that a `SensorProfile` implies.

    Each bad pixel is replaced with the nearest valid pixel, so it takes both the spikes and the calibration of that
    pixel.

    Attributes:
        calibration: The calibration of the spikes that `replace_bad_pixels` returns.
    """

    def __init__(self, profile: SensorProfile, *, is_mosaic: bool = False) -> None:
        """Prepare the corrections. If `is_mosaic`, a replacement is from the same plane of the Bayer pattern."""
        self._bad_pixels, self._source_pixels = _find_nearest_valid_pixels(profile.bad, step=2 if is_mosaic else 1)
        scale, offset = 1 / profile.gain, -profile.dark / profile.gain
        for values in (scale, offset):
            values[*self._bad_pixels] = values[*self._source_pixels]
        self.calibration = Calibration(scale, offset)

    def replace_bad_pixels(self, packed: np.ndarray) -> np.ndarray:
        """Return `packed`, uint8 of shape (read-out, y, byte), with the bad pixels replaced. It is not modified."""
        if not self._bad_pixels.size:
            return packed
        corrected = packed.copy()
        for bit in range(8):  # one bit position at a time, because two bad pixels can be in the same byte
            mask = self._bad_pixels[1] % 8 == bit
            (y, x), (source_y, source_x) = self._bad_pixels[:, mask], self._source_pixels[:, mask]
            source_bits = packed[:, source_y, source_x // 8] >> (source_x % 8).astype(np.uint8) & 1
            corrected[:, y, x // 8] = corrected[:, y, x // 8] & (255 ^ 1 << bit) | source_bits << bit
        return corrected


def find_hot_pixels(dark_rates: np.ndarray) -> np.ndarray:
    """Return the mask of the hot pixels, bool (y, x), from their spikes per read-out in the dark."""
    return dark_rates > np.median(dark_rates) + HOT_PIXEL_EXCESS_RATE


def _find_nearest_valid_pixels(bad_mask: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (y, x) coordinates of the bad pixels and of their replacements, each of shape (2, count).

    The distance along each axis is a multiple of `step`. A pixel with no such valid pixel within
    `MAX_REPLACEMENT_DISTANCE` is its own replacement.
    """
    bad_pixels = np.array(np.nonzero(bad_mask))
    source_pixels, pending = bad_pixels.copy(), np.arange(bad_pixels.shape[1])
    padded_valid_mask = np.pad(~bad_mask, MAX_REPLACEMENT_DISTANCE)
    offsets = product(range(-MAX_REPLACEMENT_DISTANCE, MAX_REPLACEMENT_DISTANCE + 1, step), repeat=2)
    for offset in sorted(offsets, key=lambda offset: offset[0] ** 2 + offset[1] ** 2):
        candidates = bad_pixels[:, pending] + np.array(offset)[:, None]
        is_valid = padded_valid_mask[*candidates + MAX_REPLACEMENT_DISTANCE]
        source_pixels[:, pending[is_valid]] = candidates[:, is_valid]
        pending = pending[~is_valid]
    return bad_pixels, source_pixels
