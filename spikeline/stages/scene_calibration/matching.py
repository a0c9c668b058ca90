"""Finds pairs of pixels that saw the same point of a scene, in three consecutive exposures.

A pixel's gain cancels in the ratio of two exposures. The motion is therefore measured and verified on those ratios,
in which neither the fixed pattern nor the texture of a still scene appears.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spikeline.stages.data.calibration import SATURATION_RATE
from spikeline.stages.kernels.cpu.maf import blur_planes
from spikeline.stages.optical_flow.refinement import refine_planes

MIN_RATE = 1e-3  # spikes per read-out
MAX_CHANGE = 2.0  # of a log rate between exposures, for the flow estimate
FLOW_PASSES = 3  # each refines the previous one, because there is no first estimate
MIN_DISPLACEMENT = 0.7  # pixels between exposures; a shorter one mostly compares a pixel with itself
WINDOW_SIGMA = 1.5  # pixels over which the error of a match is measured
DETAIL_SIGMA = 8.0  # pixels; a smoother change, such as a lamp's flicker, is no evidence of motion
ILLUMINATION_SIGMA = 8.0  # pixels over which a change of the illumination is measured
MAX_ERROR_RATIO = 0.4  # of the energy of two changes' difference to their summed energy, which is 1 if unrelated
MIN_CHANGE_OVER_ERROR, MIN_CHANGE_OVER_ENERGY = 0.25, 0.02  # a pixel's squared change, relative to those around it
FLOW_ERROR = 0.7  # pixels; along an edge, the changes cannot reveal it
MIN_ERROR = 0.01  # relative; the error of the interpolation


@dataclass(frozen=True)
class Matches:
    """Each pixel of the middle exposure, matched with a point of another exposure. The arrays are float32.

    Attributes:
        flow: The x and y displacement to that point in pixels, (2, y, x).
        log_ratio: The logarithm of the pixel's rate over that point's rate, (y, x).
        weight: The reciprocal of the variance of `log_ratio`, or 0 where there is no verified match, (y, x).
    """

    flow: np.ndarray
    log_ratio: np.ndarray
    weight: np.ndarray


def match_exposures(rates: np.ndarray, dark_rates: np.ndarray) -> tuple[np.ndarray, list[Matches]]:
    """Match the middle one of three equally spaced exposures with the first and with the last.

    Args:
        rates: Spikes per read-out, float32 (3, y, x).
        dark_rates: The part of `rates` that is not due to light, float32 (y, x).

    Returns:
        The mask of the pixels over which the scene verifiably moves, bool (y, x), and the two matches.
    """
    log_rates = np.log((rates - dark_rates).clip(MIN_RATE))
    changes = np.diff(log_rates, axis=0)
    changes -= np.median(changes, (1, 2), keepdims=True)
    ratios = np.exp(changes.clip(-MAX_CHANGE, MAX_CHANGE))
    flow = np.zeros((2, *rates.shape[1:]), np.float32)
    for _ in range(FLOW_PASSES):
        flow = refine_planes(flow, ratios[::-1])

    error, energy = _compare_changes(changes, flow)
    detail_error, detail_energy = _compare_changes(changes - blur_planes(changes, DETAIL_SIGMA), flow)
    # The flow extends beyond an object's outline, where a pixel does not change in one direction of time.
    has_changed = changes**2 > MIN_CHANGE_OVER_ERROR * detail_error + MIN_CHANGE_OVER_ENERGY * energy
    is_moving = (
        (np.hypot(*flow) > MIN_DISPLACEMENT)
        & (error < MAX_ERROR_RATIO * energy)
        & (detail_error < MAX_ERROR_RATIO * detail_energy)
        & has_changed.all(0)
    )
    is_exposed = (rates > dark_rates + MIN_RATE) & (rates < SATURATION_RATE)
    slope = np.hypot(*np.gradient(blur_planes(log_rates[1:2], 1)[0]))
    variance = detail_error + (FLOW_ERROR * slope) ** 2 + np.float32(MIN_ERROR**2)
    matches = []
    for index, scale in ((0, np.float32(1)), (2, np.float32(-1))):
        log_ratio = log_rates[1] - _warp_plane(log_rates[index], flow, scale)[0]
        changed_fraction, is_inside = _warp_plane(has_changed[index // 2].astype(np.float32), flow, scale)
        is_clipped = _warp_plane((~is_exposed[index]).astype(np.float32), flow, scale)[0] > 0
        weight = (is_moving & is_exposed[1] & (changed_fraction > 0.5) & ~is_clipped) * is_inside / variance
        total, total_weight = blur_planes(np.stack([weight * log_ratio.clip(-1, 1), weight]), ILLUMINATION_SIGMA)
        matches.append(Matches(scale * flow, log_ratio - total / (total_weight + 1e-6), weight))
    return is_moving, matches


def _compare_changes(changes: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Align two consecutive `changes`, (2, y, x), with the exposure between them.

    Returns:
        The local mean of their squared difference, and that of the sum of their squares, float32 (2, y, x).
    """
    earlier, later = (
        _warp_plane(change, flow, np.float32(scale))[0] for change, scale in zip(changes, (0.5, -0.5), strict=True)
    )
    return blur_planes(np.stack([(later - earlier) ** 2, later**2 + earlier**2]), WINDOW_SIGMA)


def _warp_plane(plane: np.ndarray, flow: np.ndarray, scale: np.float32) -> tuple[np.ndarray, np.ndarray]:
    """Sample `plane`, (y, x), bilinearly at each pixel plus `scale` times `flow`, (2, y, x).

    Returns:
        The samples, float32 (y, x), and the mask of those that are inside the frame.
    """
    height, width = plane.shape
    x = np.arange(width, dtype=np.float32) + scale * flow[0]
    y = np.arange(height, dtype=np.float32)[:, None] + scale * flow[1]
    column, row = x.clip(0, width - 1), y.clip(0, height - 1)
    left, top = np.floor(column).clip(max=width - 2), np.floor(row).clip(max=height - 2)
    corners = top.astype(np.intp) * width + left.astype(np.intp)
    upper, lower = (
        plane.take(indices) * (1 - (column - left)) + plane.take(indices + 1) * (column - left)
        for indices in (corners, corners + width)
    )
    return upper + (row - top) * (lower - upper), abs(x - column) + abs(y - row) < 0.5
