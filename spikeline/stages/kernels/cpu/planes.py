"""Filters and downsamples float32 stacks of planes, (plane, y, x). No result depends on the thread count."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from spikeline.core.range_set import ceil_div
from spikeline.stages.kernels.cpu.simd import get_pointer, jit_kernel, load_vector, make_zero_vector, store_vector
from spikeline.stages.runtime.threads import ParallelFor

FILTER_LANES = 32  # several registers, so that their additions overlap


def run_serially(kernel: Callable[..., None], item_count: int, *arguments: object) -> None:
    """A `ParallelFor` that uses only the calling thread."""
    kernel(*arguments, 0, item_count)


def filter_planes(planes: np.ndarray, taps: np.ndarray, parallel_loop: ParallelFor = run_serially) -> np.ndarray:
    """Correlate each plane with float32 `taps`, an odd number, along both axes. The edges are replicated."""
    out = np.empty(planes.shape, np.float32)
    parallel_loop(_filter_rows, planes.shape[1], np.ascontiguousarray(planes, np.float32), taps, out)
    return out


def downsample_planes(planes: np.ndarray, parallel_loop: ParallelFor = run_serially) -> np.ndarray:
    """Return the mean of each 2x2 block of pixels. If a side is odd, its last pixel is repeated."""
    plane_count, height, width = planes.shape
    out = np.empty((plane_count, ceil_div(height, 2), ceil_div(width, 2)), np.float32)
    parallel_loop(_downsample_kernel, plane_count, np.ascontiguousarray(planes, np.float32), out)
    return out


def _filter_rows(planes: np.ndarray, taps: np.ndarray, out: np.ndarray, y_start: int, y_stop: int) -> None:
    # The caller owns the scratch array, because a pointer does not keep an array alive.
    scratch = np.zeros((2, planes.shape[2] + len(taps) + FILTER_LANES), np.float32)
    _filter_kernel(planes, taps, scratch, out, y_start, y_stop)


@jit_kernel
def _filter_kernel(
    planes: np.ndarray, taps: np.ndarray, scratch: np.ndarray, out: np.ndarray, y_start: int, y_stop: int
) -> None:
    plane_count, height, width = planes.shape
    radius = len(taps) // 2
    padded_row, filtered_row = get_pointer(scratch, 0), get_pointer(scratch, scratch.shape[1])
    for plane in range(plane_count):
        source = get_pointer(planes, plane * height * width)
        for y in range(y_start, y_stop):
            if width < FILTER_LANES:
                for x in range(width):
                    total = np.float32(0)
                    for tap in range(len(taps)):
                        total += source[min(max(y + tap - radius, 0), height - 1) * width + x] * taps[tap]
                    padded_row[radius + x] = total
            else:
                for x_start in range(0, width, FILTER_LANES):
                    x, sums = min(x_start, width - FILTER_LANES), make_zero_vector(FILTER_LANES)
                    for tap in range(len(taps)):
                        offset = min(max(y + tap - radius, 0), height - 1) * width + x
                        sums += load_vector(source, offset, FILTER_LANES) * taps[tap]
                    store_vector(padded_row, radius + x, sums)
            for x in range(radius):
                padded_row[x], padded_row[radius + width + x] = padded_row[radius], padded_row[radius + width - 1]
            for x in range(0, width, FILTER_LANES):
                sums = make_zero_vector(FILTER_LANES)
                for tap in range(len(taps)):
                    sums += load_vector(padded_row, x + tap, FILTER_LANES) * taps[tap]
                store_vector(filtered_row, x, sums)
            target = get_pointer(out, (plane * height + y) * width)
            for x in range(width):
                target[x] = filtered_row[x]


@jit_kernel
def _downsample_kernel(planes: np.ndarray, out: np.ndarray, plane_start: int, plane_stop: int) -> None:
    _, height, width = planes.shape
    for plane in range(plane_start, plane_stop):
        for y in range(out.shape[1]):
            upper = get_pointer(planes, (plane * height + 2 * y) * width)
            lower = get_pointer(planes, (plane * height + min(2 * y + 1, height - 1)) * width)
            target = get_pointer(out, (plane * out.shape[1] + y) * out.shape[2])
            for x in range(width // 2):
                target[x] = (upper[2 * x] + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1]) * np.float32(0.25)
            if width % 2:
                target[width // 2] = (upper[width - 1] + lower[width - 1]) * np.float32(0.5)
