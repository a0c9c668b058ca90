"""The MAF kernel that averages firing rates along straight trajectories, eight pixels at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from spikeline.stages.kernels.cpu.bilinear import SAMPLE_LANES, sample_bilinear
from spikeline.stages.kernels.cpu.simd import (
    clamp_min,
    get_pointer,
    jit_inline,
    jit_kernel,
    load_vector,
    make_zero_vector,
    prefetch,
    store_vector,
)

LANE_OFFSETS = np.arange(SAMPLE_LANES, dtype=np.float32)
BAND_HEIGHT = 16  # rows that are processed one window at a time, so that their rates stay in the cache
FRACTION_BITS = 24
ONE, MIN_COVERAGE = np.float32(1), np.float32(1e-6)


@jit_kernel
def average_rows(
    rates: np.ndarray,
    center_index: int,
    velocity: np.ndarray,
    spacing: int,
    means: np.ndarray,
    coverage: np.ndarray,
    y_start: int,
    y_stop: int,
) -> None:
    """Fill the rows `y_start:y_stop` of the results of `maf.average_along_trajectories`.

    `rates` must be contiguous and have at least two rows and two columns, even if `means` has one.
    """
    window_count, _, width = means.shape
    padded_width, radius = (width + SAMPLE_LANES - 1) // SAMPLE_LANES * SAMPLE_LANES, (window_count // 2 + 1) * spacing
    band_velocity = np.zeros((BAND_HEIGHT, 2, padded_width), np.float32)
    bounds = np.empty((BAND_HEIGHT, padded_width // SAMPLE_LANES, 2, 2), np.int64)
    sums = np.zeros((BAND_HEIGHT, 4, padded_width), np.float32)
    scale = np.float32(1 / spacing**2)
    for top in range(y_start, y_stop, BAND_HEIGHT):
        row_count = min(BAND_HEIGHT, y_stop - top)
        for row in range(row_count):
            _load_velocity(velocity, top + row, band_velocity[row], bounds[row])
        for window in range(-1, window_count):  # the read-outs from this window's peak to the next one's
            next_peak = (window + 2) * spacing - radius
            start, stop = max(next_peak - spacing, 1 - radius, -center_index), min(next_peak, len(rates) - center_index)
            for row in range(row_count):
                y, row_sums = top + row, sums[row]
                _sum_row(
                    rates,
                    center_index,
                    y,
                    band_velocity[row],
                    bounds[row],
                    start,
                    stop,
                    next_peak,
                    spacing,
                    row_sums,
                )
                if window >= 0:
                    row_means, row_coverage = means[window, y], coverage[window, y]
                    for x in range(width):
                        fraction = max(row_sums[1, x] * scale, np.float32(0))
                        row_means[x], row_coverage[x] = row_sums[0, x] * scale / max(fraction, MIN_COVERAGE), fraction


@jit_inline
def _load_velocity(velocity: np.ndarray, y: int, out: np.ndarray, bounds: np.ndarray) -> None:
    """Copy the row `y` of `velocity` to `out`, (2, x), and write each vector's range to `bounds`.

    `bounds` is int64 (vector, component, 2): the minimum and the maximum, with `FRACTION_BITS` fractional bits.
    """
    for component in range(2):
        source, target = velocity[component, y], out[component]
        for x in range(len(source)):
            target[x] = source[x]
        for block in range(len(bounds)):
            minimum = maximum = target[block * SAMPLE_LANES]
            for x in range(block * SAMPLE_LANES + 1, (block + 1) * SAMPLE_LANES):
                minimum, maximum = min(minimum, target[np.uintp(x)]), max(maximum, target[np.uintp(x)])
            bounds[block, component, 0] = np.int64(minimum * 2**FRACTION_BITS)
            bounds[block, component, 1] = np.int64(maximum * 2**FRACTION_BITS)


@jit_kernel
def _sum_row(
    rates: np.ndarray,
    center_index: int,
    y: int,
    velocity: np.ndarray,
    bounds: np.ndarray,
    start: int,
    stop: int,
    next_peak: int,
    spacing: int,
    sums: np.ndarray,
) -> None:
    """Sample the row `y` at the times from `start` to `stop`, which lie between the peaks of two windows.

    `sums` is (4, x): the weighted sums of the rates and of the visibility for the earlier window, then for the later
    one. The earlier window continues from the later one of the previous call.
    """
    (_, height, width), padded_width = rates.shape, sums.shape[1]
    for block in range(len(bounds)):
        x = block * SAMPLE_LANES
        min_x, max_x, min_y, max_y = bounds[block, 0, 0], bounds[block, 0, 1], bounds[block, 1, 0], bounds[block, 1, 1]
        step_x = load_vector(get_pointer(velocity, 0), x, SAMPLE_LANES)
        step_y = load_vector(get_pointer(velocity, padded_width), x, SAMPLE_LANES)
        origin = load_vector(get_pointer(LANE_OFFSETS, 0), 0, SAMPLE_LANES) + np.float32(x)
        rate_total = rate_moment = visibility_total = visibility_moment = make_zero_vector(SAMPLE_LANES)
        for time in range(start, stop):
            plane, distance = get_pointer(rates, (center_index + time) * height * width), np.float32(time)
            left, x_extent = _bound_displacement(min_x, max_x, time)
            top, y_extent = _bound_displacement(min_y, max_y, time)
            corner = (y + top) * width + x + left
            prefetch(plane, corner + 3 * width)
            is_inside = 0 <= x + left <= width - SAMPLE_LANES - 2 and 0 <= y + top <= height - 3
            if is_inside and max(x_extent, y_extent) < 2:
                offset_x, offset_y = step_x * distance - np.float32(left + 1), step_y * distance - np.float32(top + 1)
                rate = _sample_neighborhood(get_pointer(plane, corner), width, offset_x, offset_y)
                rate_total, visibility_total = rate_total + rate, visibility_total + ONE
            else:
                target_x, target_y = origin + step_x * distance, np.float32(y) + step_y * distance
                rate, visibility = sample_bilinear(plane, height, width, target_x, target_y)
                rate_total, visibility_total = rate_total + rate * visibility, visibility_total + visibility
            # Summing the running totals weights each read-out by its distance to `stop`.
            rate_moment, visibility_moment = rate_moment + rate_total, visibility_moment + visibility_total
        for index, total, moment in ((0, rate_total, rate_moment), (1, visibility_total, visibility_moment)):
            earlier, later = get_pointer(sums, index * padded_width), get_pointer(sums, (index + 2) * padded_width)
            falling = moment + total * np.float32(next_peak - stop)
            store_vector(earlier, x, load_vector(later, x, SAMPLE_LANES) + falling)
            store_vector(later, x, total * np.float32(spacing) - falling)


@jit_inline
def _bound_displacement(minimum: int, maximum: int, time: int) -> tuple[int, int]:
    """Return the floor of the least displacement at `time`, and its distance to the floor of the greatest.

    `minimum` and `maximum` are velocities with `FRACTION_BITS` fractional bits.
    """
    first, second = minimum * time >> FRACTION_BITS, maximum * time >> FRACTION_BITS
    return min(first, second), abs(first - second)


@jit_inline
def _sample_neighborhood(corner: Any, row_stride: int, offset_x: Any, offset_y: Any) -> Any:
    """Interpolate bilinearly at offsets from -1 to 1 from consecutive pixels, with contiguous loads only.

    `corner` points to the top left neighbor of the first pixel.
    """
    right, down = clamp_min(offset_x, 0), clamp_min(offset_y, 0)
    left, up = right - offset_x, down - offset_y
    center = ONE - left - right

    def interpolate_row(index: int) -> Any:
        return (
            load_vector(corner, index, SAMPLE_LANES) * left
            + load_vector(corner, index + 1, SAMPLE_LANES) * center
            + load_vector(corner, index + 2, SAMPLE_LANES) * right
        )

    return (
        interpolate_row(0) * up
        + interpolate_row(row_stride) * (ONE - up - down)
        + interpolate_row(2 * row_stride) * down
    )
