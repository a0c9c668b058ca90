"""Accumulates the evidence on gains, dark rates and bad pixels from segments of recordings."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spikeline.core.arrays import sort_neighbors
from spikeline.stages.data.calibration import MAX_GAIN, MIN_GAIN, SATURATION_RATE, find_hot_pixels
from spikeline.stages.data.spikes import RATE_TABLE, Intervals, Spikes
from spikeline.stages.scene_calibration.gain_equations import GainEquations
from spikeline.stages.scene_calibration.matching import match_exposures
from spikeline.storage.sensor_profile import SensorProfile

SPACINGS = (8, 16, 32, 64, 128)  # read-outs between exposures: short for fast motion, long for slow motion or dim light
MIN_SEGMENT_LENGTH = 4 * SPACINGS[0] - 1  # read-outs
BLOCK_LENGTH = 32  # read-outs whose rates are in memory at once
MIN_MOVING_NEIGHBOR_COUNT = 5  # of 8, so that a still pixel beside a moving outline is not examined
MAX_UNSATURATED_RATE = 0.8  # spikes per read-out, of the neighbors of a pixel that is stuck at one
MIN_EXPOSURE_COUNT, MIN_OUTLIER_FRACTION = 4, 0.8  # of the exposures in which a bad pixel is examined


@dataclass(frozen=True)
class SceneProfile(SensorProfile):
    """A profile from ordinary recordings.

    Attributes:
        estimated: The mask of the pixels that the recordings determined: bool, (height, width). It is not stored.
    """

    estimated: np.ndarray


class SceneEstimator:
    """Estimates a sensor's profile. Its memory is independent of the number of segments."""

    def __init__(self, dark_rates: np.ndarray) -> None:
        """Start without evidence. `dark_rates` is float32 (y, x) in spikes per read-out, and zero if unknown."""
        self._dark_rates, self._equations = dark_rates, GainEquations(dark_rates.shape)
        self._exposure_counts, self._outlier_counts = np.zeros((2, *dark_rates.shape), np.int32)

    def add_exposures(self, spikes: Spikes, center: int, spacing: int) -> None:
        """Add the evidence of the exposures at the read-out `center`, and `spacing` read-outs before and after it."""
        rates = _compute_exposures(Intervals(spikes.readouts, spikes), center, spacing)
        is_moving, all_matches = match_exposures(rates, self._dark_rates)
        light = rates[1] - self._dark_rates
        for matches in all_matches:
            self._equations.add_matches(matches, light)
        # A dead or stuck pixel never changes, so it has no matches. It differs from a still detail of the scene only
        # where the scene moves around it.
        is_examined = sort_neighbors(is_moving.view(np.uint8)).sum(0) >= MIN_MOVING_NEIGHBOR_COUNT
        # The second darkest and the second brightest neighbor allow pairs of bad pixels, and exclude thin lines.
        low_light, high_light = sort_neighbors(light)[[1, -2]]
        is_stuck = (rates[1] > SATURATION_RATE) & (high_light < MAX_UNSATURATED_RATE)
        is_outlier = is_stuck | (light < MIN_GAIN * low_light) | (light > MAX_GAIN * high_light)
        self._exposure_counts += is_examined
        self._outlier_counts += is_examined & is_outlier

    def estimate_profile(self) -> SceneProfile:
        """Return the profile that the evidence so far supports."""
        gain, dark, is_estimated, is_hot = self._equations.estimate_gains()
        is_outlier = (self._exposure_counts >= MIN_EXPOSURE_COUNT) & (
            self._outlier_counts >= MIN_OUTLIER_FRACTION * self._exposure_counts
        )
        is_bad = is_outlier | is_hot | (gain < MIN_GAIN) | (gain > MAX_GAIN)
        is_estimated = is_estimated | is_bad
        is_bad |= find_hot_pixels(self._dark_rates)
        gain, dark = np.where(is_bad, 1, gain), self._dark_rates + np.where(is_bad, 0, dark)
        return SceneProfile(gain.astype(np.float32), dark.astype(np.float32), is_bad, is_estimated)


def list_exposure_centers(readouts: range, spacing: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced read-outs whose exposures at `spacing` lie inside `readouts`."""
    centers = readouts[2 * spacing - 1 : 1 - 2 * spacing : spacing // 2]
    count = min(max_count, len(centers))
    return [centers[(2 * index + 1) * len(centers) // (2 * count)] for index in range(count)]


def _compute_exposures(intervals: Intervals, center: int, spacing: int) -> np.ndarray:
    """Return the mean rates in three triangular windows that peak `spacing` read-outs apart, float32 (3, y, x)."""
    readouts, peaks = range(center - 2 * spacing + 1, center + 2 * spacing), center + spacing * np.arange(-1, 2)
    exposures = np.zeros((3, *intervals.shape), np.float32)
    for index in range(0, len(readouts), BLOCK_LENGTH):
        block = readouts[index : index + BLOCK_LENGTH]
        weights = (spacing - abs(np.array(block) - peaks[:, None])).clip(0) / spacing**2
        exposures += np.tensordot(weights.astype(np.float32), intervals.at(block).look_up(RATE_TABLE), 1)
    return exposures
