"""Means along straight trajectories in one Triton kernel. It has run only in Triton's interpreter, never on a GPU."""

# mypy: disable-error-code="no-untyped-def"
from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from spikeline.stages.kernels.cpu.trajectories import MIN_COVERAGE
from spikeline.stages.kernels.dispatch import LAUNCH_OPTIONS, check_shape

BLOCK_PIXELS = 128


def average_along_trajectories(
    velocity: Tensor, blocks: tuple[Tensor, ...], times: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the means and the coverage, each float32 (window, y, x). The reference documents the arguments."""
    planes, (_, height, width), window_count = torch.cat(blocks), velocity.shape, len(weights)
    check_shape(velocity, 2, height, width)
    check_shape(planes, len(times), max(height, 2), max(width, 2))
    check_shape(weights, window_count, len(times))
    out = planes.new_empty(2, window_count, height, width)
    tensors = (tensor.contiguous() for tensor in (planes, velocity, times, weights))
    constants = len(times), window_count, triton.next_power_of_2(window_count), MIN_COVERAGE, BLOCK_PIXELS
    _average_kernel[triton.cdiv(height * width, BLOCK_PIXELS),](
        *tensors, out, height, width, *constants, **LAUNCH_OPTIONS
    )
    return out[0], out[1]


@triton.jit
def _locate(coordinate, side):
    """Return the index of the first of two pixels, the weight of the second, and the distance outside the frame."""
    clamped = tl.minimum(tl.where(coordinate > 0, coordinate, 0.0), side - 1.0)  # NaN becomes 0
    index = tl.minimum(clamped.to(tl.int32), side - 2)
    return index, clamped - index, tl.abs(coordinate - clamped)


@triton.jit
def _average_kernel(
    planes,
    velocity,
    times,
    weights,
    out,
    height,
    width,
    plane_count: tl.constexpr,
    window_count: tl.constexpr,
    padded_window_count: tl.constexpr,
    min_coverage: tl.constexpr,
    block_size: tl.constexpr,
):
    pixel, window = tl.program_id(0) * block_size + tl.arange(0, block_size), tl.arange(0, padded_window_count)
    pixel_count = height * width
    in_frame, is_window = pixel < pixel_count, window < window_count
    velocity_x, velocity_y = (
        tl.load(velocity + pixel, in_frame, 0),
        tl.load(velocity + pixel_count + pixel, in_frame, 0),
    )
    sums = tl.zeros((padded_window_count, block_size), tl.float32)
    coverage = tl.zeros((padded_window_count, block_size), tl.float32)
    for index in range(plane_count):
        time, plane_weights = tl.load(times + index), tl.load(weights + window * plane_count + index, is_window, 0)
        left, x_weight, x_distance = _locate(pixel % width + time * velocity_x, width)
        top, y_weight, y_distance = _locate(pixel // width + time * velocity_y, height)
        corner = planes + top * width + left
        upper = tl.load(corner) * (1 - x_weight) + tl.load(corner + 1) * x_weight
        lower = tl.load(corner + width) * (1 - x_weight) + tl.load(corner + width + 1) * x_weight
        masked_weights = plane_weights[:, None] * tl.maximum(1 - x_distance - y_distance, 0.0)[None, :]
        sums += masked_weights * (upper + y_weight * (lower - upper))[None, :]
        coverage += masked_weights
        planes += pixel_count
    row, is_output = window.to(tl.int64)[:, None], is_window[:, None] & in_frame[None, :]
    tl.store(out + row * pixel_count + pixel[None, :], sums / tl.maximum(coverage, min_coverage), is_output)
    tl.store(out + (window_count + row) * pixel_count + pixel[None, :], coverage, is_output)
