"""Kernels on Bayer mosaics. They do not import torch."""

from __future__ import annotations

import numpy as np

from spikeline.core.range_set import ceil_div
from spikeline.core.series import FULL_SCALE
from spikeline.stages.kernels.cpu.simd import get_pointer, jit_kernel
from spikeline.stages.runtime.threads import parallel_for

FILTER_RADIUS = 2


def split_columns(packed: np.ndarray) -> np.ndarray:
    """Return the even and the odd columns of packed spikes (read-out, y, byte), as uint8 (2, read-out, y, byte)."""
    readout_count, height, byte_count = packed.shape
    padded = np.zeros((readout_count, height, 2 * ceil_div(byte_count, 2)), np.uint8)
    padded[..., :byte_count] = packed
    words = padded.view("<u2")
    out = np.empty((2, *words.shape), np.uint8)
    _split_bits(words.reshape(-1), out[0].reshape(-1), out[1].reshape(-1))
    return out


@jit_kernel
def _split_bits(words: np.ndarray, even: np.ndarray, odd: np.ndarray) -> None:
    for index in range(len(words)):
        word = np.uint32(words[index])
        bits = np.uint32(word & 0x5555 | (word & 0xAAAA) << 15)  # even bits in the low half, odd bits in the high half
        bits = np.uint32((bits | bits >> 1) & 0x33333333)
        bits = np.uint32((bits | bits >> 2) & 0x0F0F0F0F)
        bits = np.uint32(bits | bits >> 4)
        even[index], odd[index] = np.uint8(bits), np.uint8(bits >> 16)


def interpolate_mosaic(codes: np.ndarray, red_row: int, red_column: int) -> np.ndarray:
    """Demosaic with the 5x5 linear filters of Malvar, He and Cutler (2004). The edges are reflected.

    Args:
        codes: Stored images of the mosaic, uint16 (image, y, x), with at least two rows and two columns.
        red_row: The row of the first red pixel, 0 or 1.
        red_column: Its column.

    Returns:
        uint16 (image, y, x, RGB), clamped to `FULL_SCALE`.
    """
    out = np.empty((*codes.shape, 3), np.uint16)
    padded = np.pad(codes, [(0, 0), *[(FILTER_RADIUS, FILTER_RADIUS)] * 2], "reflect")
    parallel_for(_interpolate_kernel, len(codes), padded, red_row, red_column, out)
    return out


@jit_kernel
def _interpolate_kernel(
    padded: np.ndarray, red_row: int, red_column: int, out: np.ndarray, start: int, stop: int
) -> None:
    _, height, width, _ = out.shape
    stride, low, high = padded.shape[2], np.int32(0), np.int32(FULL_SCALE)
    for image in range(start, stop):
        for y in range(height):
            row = get_pointer(padded, (image * padded.shape[1] + y + FILTER_RADIUS) * stride + FILTER_RADIUS)
            above, below = get_pointer(row, -stride), get_pointer(row, stride)
            far_above, far_below = get_pointer(row, -2 * stride), get_pointer(row, 2 * stride)
            target, is_red_row = get_pointer(out, 3 * (image * height + y) * width), y % 2 == red_row
            green_parity = (red_column + is_red_row) % 2
            for x in range(width):
                center, diagonal = np.int32(row[x]), np.int32(above[x - 1] + above[x + 1] + below[x - 1] + below[x + 1])
                near_x, near_y = np.int32(row[x - 1] + row[x + 1]), np.int32(above[x] + below[x])
                far_x, far_y = np.int32(row[x - 2] + row[x + 2]), np.int32(far_above[x] + far_below[x])
                # In sixteenths: green, the other color of this row, and the color of the adjacent rows.
                if x & 1 == green_parity:
                    green = 16 * center
                    same_row = 10 * center + 8 * near_x - 2 * (far_x + diagonal) + far_y
                    other_row = 10 * center + 8 * near_y - 2 * (far_y + diagonal) + far_x
                else:
                    green = 8 * center + 4 * (near_x + near_y) - 2 * (far_x + far_y)
                    same_row, other_row = 16 * center, 12 * center + 4 * diagonal - 3 * (far_x + far_y)
                red, blue = (same_row, other_row) if is_red_row else (other_row, same_row)
                target[3 * x] = min(max(np.int32(red + 8) >> 4, low), high)
                target[3 * x + 1] = min(max(np.int32(green + 8) >> 4, low), high)
                target[3 * x + 2] = min(max(np.int32(blue + 8) >> 4, low), high)
