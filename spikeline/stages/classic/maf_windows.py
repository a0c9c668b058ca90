"""Merges the time windows of each pixel's trajectory, and rejects those that are occluded or misaligned."""

from __future__ import annotations

import numpy as np

from spikeline.stages.kernels.cpu.maf import blur_planes
from spikeline.stages.kernels.cpu.simd import jit_kernel
from spikeline.stages.runtime.threads import parallel_for

# Each pixel's trajectory is divided into overlapping time windows, centered on the read-out of the image.
WINDOW_SPACING = 8  # read-outs
WINDOWS_PER_SIDE = 4
WINDOW_COUNT = 2 * WINDOWS_PER_SIDE + 1
WINDOW_TIMES = WINDOW_SPACING * np.arange(-WINDOWS_PER_SIDE, WINDOWS_PER_SIDE + 1, dtype=np.float32)
NARROW_GAUSSIAN, WIDE_GAUSSIAN = (np.exp(-0.5 * (WINDOW_TIMES / sigma) ** 2) for sigma in (6, 16))
# For the difference between a window and the current rate: a fraction of the rate, and spikes per read-out.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = np.float32(0.05), np.float32(0.002)
DIFFERENCE_SIGMA = 1.25  # pixels over which that difference is averaged
FALLBACK_WEIGHT = np.float32(1e-6)  # of `NARROW_GAUSSIAN`, which decides if every window is rejected


def merge_windows(means: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Average the windows, with a low weight for each one that differs from the current rate.

    Args:
        means: The mean rate in each window, float32 of shape (window, y, x).
        coverage: The fraction of each window that is inside the frame and the recording, of the same shape.

    Returns:
        float32 of shape (2, y, x): the rate, and its noise variance relative to that of one window.
    """
    _, height, width = means.shape
    current_rates, differences = np.empty((height, width), np.float32), np.empty_like(means)
    parallel_for(_compute_differences, height, means, coverage, current_rates, differences)
    out = np.empty((2, height, width), np.float32)
    differences = blur_planes(differences, DIFFERENCE_SIGMA)
    parallel_for(_average_windows, height, means, coverage, current_rates, differences, out)
    return out


@jit_kernel
def _compute_differences(
    means: np.ndarray, coverage: np.ndarray, current_rates: np.ndarray, out: np.ndarray, y_start: int, y_stop: int
) -> None:
    """Write the mean of the central windows to `current_rates`, and each window's squared difference to `out`."""
    width = means.shape[2]
    total_weights = np.empty(width, np.float32)
    for y in range(y_start, y_stop):
        row_rates = current_rates[y]
        for x in range(width):
            row_rates[x] = total_weights[x] = 0
        for window in range(WINDOW_COUNT):
            row_means, row_coverage, prior = means[window, y], coverage[window, y], NARROW_GAUSSIAN[window]
            for x in range(width):
                weight = prior * row_coverage[x]
                row_rates[x] += weight * row_means[x]
                total_weights[x] += weight
        for x in range(width):
            row_rates[x] /= total_weights[x]
        for window in range(WINDOW_COUNT):
            row_means, row_coverage, row_out = means[window, y], coverage[window, y], out[window, y]
            for x in range(width):
                difference = row_means[x] - row_rates[x]
                row_out[x] = row_coverage[x] * difference * difference


@jit_kernel
def _average_windows(
    means: np.ndarray,
    coverage: np.ndarray,
    current_rates: np.ndarray,
    differences: np.ndarray,
    out: np.ndarray,
    y_start: int,
    y_stop: int,
) -> None:
    width, one = means.shape[2], np.float32(1)
    scales, weights, total_weights = (
        np.empty(width, np.float32),
        np.empty(width, np.float32),
        np.empty(width, np.float32),
    )
    for y in range(y_start, y_stop):
        row_rates, totals, squared_weights = current_rates[y], out[0, y], out[1, y]
        for x in range(width):
            tolerance = RELATIVE_TOLERANCE * row_rates[x] + ABSOLUTE_TOLERANCE
            scales[x] = one / (tolerance * tolerance)
            totals[x] = squared_weights[x] = total_weights[x] = 0
        for window in range(WINDOW_COUNT):
            row_means, row_coverage, row_differences = means[window, y], coverage[window, y], differences[window, y]
            prior, fallback = WIDE_GAUSSIAN[window], FALLBACK_WEIGHT * NARROW_GAUSSIAN[window]
            for x in range(width):
                score = row_differences[x] * scales[x]
                weights[x] = row_coverage[x] * (prior / (one + score * score) + fallback)
            for x in range(width):
                weight = weights[x]
                totals[x] += weight * row_means[x]
                squared_weights[x] += weight * weight
                total_weights[x] += weight
        for x in range(width):
            scale = one / total_weights[x]
            totals[x] *= scale
            squared_weights[x] *= scale * scale
