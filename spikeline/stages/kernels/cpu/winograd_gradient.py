"""The gradient of a 3x3 convolution's weights by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

Each of the 36 points of a tile is a matrix product in `winograd.py`. The gradient of that point's matrix is the sum,
over all tiles, of the outer products of the transformed input and the transformed output gradient.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeline.core.range_set import ceil_div
from spikeline.stages.kernels.cpu.simd import LANES, get_pointer, jit_inline, jit_kernel, load_vector, store_vector
from spikeline.stages.kernels.cpu.winograd import (
    CACHE_LINE_FLOATS,
    POINT_COUNT,
    POINT_TRANSFORM,
    locate_tile,
    transform_input_column,
    transform_input_row,
)
from spikeline.stages.kernels.dispatch import to_nhwc_array
from spikeline.stages.runtime.openmp import parallel_for

BLOCK_TILES = 256  # their points stay in the cache between the transform and the product


def compute_weight_gradient(x: Tensor, output_gradient: Tensor, dilation: int) -> Tensor:
    """Return the gradient of the weights of `winograd.conv2d`, float32 (out_channels, in_channels, 3, 3).

    Args:
        x: The convolution's input, (batch, in_channels, y, x).
        output_gradient: (batch, out_channels, y, x). Both channel counts are multiples of `CHANNEL_MULTIPLE`.
        dilation: Pixels between adjacent taps.
    """
    batch, in_channels, height, width = x.shape
    out_channels = output_gradient.shape[1]
    tile_rows, tile_columns = (ceil_div(side, 4 * dilation) * dilation for side in (height, width))
    tile_count = batch * tile_rows * tile_columns
    block_length = ceil_div(tile_count, ceil_div(tile_count, BLOCK_TILES))
    # The extra cache line maps the points of one tile to different cache sets.
    points = [torch.empty(POINT_COUNT, block_length * size + CACHE_LINE_FLOATS) for size in (in_channels, out_channels)]
    arrays = to_nhwc_array(x), to_nhwc_array(output_gradient), *(tensor.numpy() for tensor in points)

    def transform_tiles(*arguments: Any) -> None:
        scratch = np.zeros((POINT_COUNT + 1) * max(in_channels, out_channels), np.float32)
        _transform_kernel(scratch, *arrays, tile_rows, tile_columns, dilation, *arguments)

    point_gradients = torch.zeros(POINT_COUNT, out_channels, in_channels)
    for block_start in range(0, tile_count, block_length):
        count = min(block_length, tile_count - block_start)
        parallel_for(transform_tiles, count, block_start)
        inputs, gradients = (
            tensor[:, : count * size].unflatten(1, (count, size))
            for tensor, size in zip(points, (in_channels, out_channels), strict=True)
        )
        point_gradients.baddbmm_(gradients.mT, inputs)
    taps = torch.from_numpy(POINT_TRANSFORM).float().T @ point_gradients.flatten(1)
    return taps.view(3, 3, out_channels, in_channels).permute(2, 3, 0, 1)


@jit_inline
def _transform_gradient(a: Any, b: Any, c: Any, d: Any, target: Any, offset: int, stride: int) -> None:
    """Apply the transpose of the output transform to four vectors, and store six results `stride` apart."""
    even, odd, scaled_even, scaled_odd = a + c, b + d, a + c * 4, b * 2 + d * 8
    store_vector(target, offset, a)
    store_vector(target, offset + stride, even + odd)
    store_vector(target, offset + 2 * stride, even - odd)
    store_vector(target, offset + 3 * stride, scaled_even + scaled_odd)
    store_vector(target, offset + 4 * stride, scaled_even - scaled_odd)
    store_vector(target, offset + 5 * stride, d)


@jit_inline
def _transform_gradient_pixels(
    source: Any, stride: int, count: int, channels: int, zeros: Any, target: Any, target_stride: int
) -> None:
    """Transform four pixels that are `stride` apart. Those from `count` on are outside the image."""

    def get_pixel(index: int) -> Any:
        return get_pointer(source, index * stride) if index < count else zeros

    a, b, c, d = get_pixel(0), get_pixel(1), get_pixel(2), get_pixel(3)
    for k in range(0, channels, LANES):
        _transform_gradient(
            load_vector(a, k, LANES), load_vector(b, k, LANES), load_vector(c, k, LANES), load_vector(d, k, LANES),
            target, k, target_stride,
        )  # fmt: skip


@jit_kernel
def _transform_kernel(
    scratch: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
    input_points: np.ndarray,
    gradient_points: np.ndarray,
    tile_rows: int,
    tile_columns: int,
    dilation: int,
    block_start: int,
    start: int,
    stop: int,
) -> None:
    """Transform the tiles `start:stop` of a block. `scratch` must be zeroed; it holds one tile, and a zero pixel."""
    _, height, width, in_channels = x.shape
    out_channels, in_slot, out_slot = gradient.shape[3], input_points.shape[1], gradient_points.shape[1]
    partial, zeros = get_pointer(scratch, 0), get_pointer(scratch, POINT_COUNT * max(in_channels, out_channels))
    for tile in range(start, stop):
        batch_index, top, left = locate_tile(block_start + tile, tile_rows, tile_columns, dilation)
        for i in range(6):
            y = top + (i - 1) * dilation
            row = get_pointer(x, (batch_index * height + y) * width * in_channels)
            valid_width = width if 0 <= y < height else 0
            transform_input_row(
                row, valid_width, left, dilation, in_channels, zeros, get_pointer(partial, i * in_channels)
            )
        for j in range(6):
            target = get_pointer(input_points, j * in_slot + tile * in_channels)
            transform_input_column(get_pointer(partial, 6 * j * in_channels), in_channels, target, in_slot)
        for i in range(4):
            y = top + i * dilation
            row = get_pointer(gradient, ((batch_index * height + y) * width + left) * out_channels)
            count, target = -((left - width) // dilation) if y < height else 0, get_pointer(partial, i * out_channels)
            _transform_gradient_pixels(
                row, dilation * out_channels, count, out_channels, zeros, target, 4 * out_channels
            )
        for j in range(6):
            column = get_pointer(partial, 4 * j * out_channels)
            target = get_pointer(gradient_points, j * out_slot + tile * out_channels)
            _transform_gradient_pixels(column, out_channels, 4, out_channels, zeros, target, 6 * out_slot)
