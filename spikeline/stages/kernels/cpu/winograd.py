"""3x3 convolution in float32 by Winograd's F(4x4, 3x3) (Lavin and Gray 2016), with a quarter of the multiplications.

1. The input transform maps each tile of 6x6 input pixels to 36 points.
2. The channels of each point are multiplied by that point's weight matrix.
3. The output transform maps the 36 products to 4x4 output pixels.

A thread takes one block of tiles through all three steps, so that the intermediate values stay in its cache.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeline.core.range_set import ceil_div
from spikeline.stages.kernels.cpu.simd import (
    LANES,
    WIDE_LANES,
    clamp_min,
    get_pointer,
    jit_inline,
    jit_kernel,
    load_vector,
    make_zero_vector,
    prefetch,
    store_vector,
)
from spikeline.stages.runtime.openmp import parallel_for

CHANNEL_MULTIPLE = 16  # channel counts must be multiples of this
REGISTER_TILES = 6  # tiles whose accumulators stay in registers
BLOCK_TILES = 2 * REGISTER_TILES
POINT_COUNT = 36
CACHE_LINE_FLOATS = 16

KERNEL_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
POINT_TRANSFORM = np.kron(KERNEL_TRANSFORM, KERNEL_TRANSFORM)  # from the 9 taps to the 36 points


def pack_weights(weight: Tensor) -> Tensor:
    """Transform convolution weights, and order them as the kernel reads them: in panels of output channels.

    Args:
        weight: (out_channels, in_channels, 3, 3). Both channel counts are multiples of `CHANNEL_MULTIPLE`.

    Returns:
        float32 (36, in_channels * out_channels).
    """
    taps = weight.permute(2, 3, 1, 0).reshape(9, -1).double()
    points = (torch.from_numpy(POINT_TRANSFORM) @ taps).float().view(POINT_COUNT, -1, len(weight))
    wide_panel_count, remaining_channels = divmod(len(weight), WIDE_LANES)
    panels = points.split(
        [WIDE_LANES] * wide_panel_count + [CHANNEL_MULTIPLE] * (remaining_channels // CHANNEL_MULTIPLE), 2
    )
    return torch.cat([panel.flatten(1) for panel in panels], 1)


def conv2d(
    x: Tensor, packed_weight: Tensor, bias: Tensor, shortcut: Tensor | None, dilation: int, relu: bool
) -> Tensor:
    """Convolve with stride 1 and zero padding, then add `bias` and `shortcut`, then apply ReLU if `relu` is set.

    Args:
        x: float32 (batch, in_channels, y, x), channels-last.
        packed_weight: The result of `pack_weights`.
        bias: float32 (out_channels,).
        shortcut: float32 (batch, out_channels, y, x), channels-last, or None.
        dilation: Pixels between adjacent taps.
        relu: Whether to clamp the result at 0.

    Returns:
        float32 (batch, out_channels, y, x), channels-last.

    Raises:
        ValueError: The shape of `x` or `shortcut` does not match the weights.
    """
    batch, in_channels, height, width = x.shape
    out = x.new_empty(batch, height, width, len(bias))
    shortcut_nhwc = out[:0] if shortcut is None else shortcut.permute(0, 2, 3, 1)
    if in_channels * len(bias) != packed_weight.shape[1] or (shortcut is not None and shortcut_nhwc.shape != out.shape):
        raise ValueError(f"input {tuple(x.shape)} or its shortcut does not fit the weights")
    tile_rows, tile_columns = (ceil_div(side, 4 * dilation) * dilation for side in (height, width))
    arrays = (
        tensor.contiguous().numpy() for tensor in (x.permute(0, 2, 3, 1), packed_weight, bias, shortcut_nhwc, out)
    )
    max_channels = max(in_channels, len(bias))
    # Each point has a slot, and its products overwrite the previous slot. The extra cache line maps adjacent slots to
    # different cache sets.
    slot_size = BLOCK_TILES * max_channels + CACHE_LINE_FLOATS

    def convolve_tiles(*arguments: Any) -> None:
        # The caller owns the scratch array: Numba frees an array that a kernel allocates after its last use by name,
        # even while raw pointers into it are live.
        scratch = np.zeros((POINT_COUNT + 1) * (slot_size + max_channels) + CACHE_LINE_FLOATS, np.float32)
        _convolve_kernel(scratch, slot_size, *arguments)

    minimum = 0.0 if relu else -np.inf
    parallel_for(convolve_tiles, batch * tile_rows * tile_columns, *arrays, tile_rows, tile_columns, dilation, minimum)
    return out.permute(0, 3, 1, 2)


@jit_kernel
def _convolve_kernel(
    scratch: np.ndarray,
    slot_size: int,
    x: np.ndarray,
    packed_weight: np.ndarray,
    bias: np.ndarray,
    shortcut: np.ndarray,
    out: np.ndarray,
    tile_rows: int,
    tile_columns: int,
    dilation: int,
    minimum: float,
    tile_start: int,
    tile_stop: int,
) -> None:
    """Compute the tiles `tile_start:tile_stop` of `out`. Feature maps are (batch, y, x, channel).

    `scratch` must be zeroed. From its first cache line boundary, it holds `POINT_COUNT + 1` slots for the points and
    their products, one tile that is transformed along one axis, and one pixel of zeros for the padding.
    """
    _, height, width, in_channels = x.shape
    out_channels = len(bias)
    max_channels = max(in_channels, out_channels)
    products = get_pointer(scratch, -np.intp(scratch.ctypes.data) // 4 % CACHE_LINE_FLOATS)
    points, partial_transform = get_pointer(products, slot_size), get_pointer(products, (POINT_COUNT + 1) * slot_size)
    zeros = get_pointer(partial_transform, POINT_COUNT * max_channels)

    def get_tile_row(features: np.ndarray, tile: int, row_offset: int) -> Any:
        batch_index, top, left = locate_tile(tile, tile_rows, tile_columns, dilation)
        return get_pointer(
            features, ((batch_index * height + top + row_offset * dilation) * width + left) * features.shape[3]
        )

    for block_start in range(tile_start, tile_stop, BLOCK_TILES):
        tile_count = min(BLOCK_TILES, tile_stop - block_start)
        for tile in range(tile_count):
            batch_index, top, left = locate_tile(block_start + tile, tile_rows, tile_columns, dilation)
            for i in range(6):
                y = top + (i - 1) * dilation
                row = get_pointer(x, (batch_index * height + y) * width * in_channels)
                valid_width = width if 0 <= y < height else 0
                transform_input_row(
                    row,
                    valid_width,
                    left,
                    dilation,
                    in_channels,
                    zeros,
                    get_pointer(partial_transform, i * in_channels),
                )
            for j in range(6):
                column = get_pointer(partial_transform, 6 * j * in_channels)
                transform_input_column(
                    column, in_channels, get_pointer(points, j * slot_size + tile * in_channels), slot_size
                )

        for point in range(POINT_COUNT):
            # The memory bus is idle during the multiplications, so each prefetches half a row for the transforms:
            # the next block's 6 input rows, then this block's 4 output rows, then its 4 shortcut rows.
            prefetch_row, prefetch_tile = point // 2, block_start + point % 2 * REGISTER_TILES
            if prefetch_row < 6:
                prefetch_source = get_tile_row(x, prefetch_tile + BLOCK_TILES, prefetch_row - 1)
            elif prefetch_row < 10:
                prefetch_source = get_tile_row(out, prefetch_tile, prefetch_row - 6)
            elif prefetch_row < 14 and len(shortcut):
                prefetch_source = get_tile_row(shortcut, prefetch_tile, prefetch_row - 10)
            else:
                prefetch_source = points
            source = get_pointer(points, point * slot_size)
            weights = get_pointer(packed_weight, point * in_channels * out_channels)
            _multiply_matrices(
                source,
                weights,
                get_pointer(products, point * slot_size),
                tile_count,
                in_channels,
                out_channels,
                prefetch_source,
            )

        for tile in range(tile_count):
            batch_index, top, left = locate_tile(block_start + tile, tile_rows, tile_columns, dilation)
            for j in range(6):
                column = get_pointer(products, j * slot_size + tile * out_channels)
                _transform_output_column(
                    column, slot_size, out_channels, get_pointer(partial_transform, j * out_channels)
                )
            stride, column_count = dilation * out_channels, -((left - width) // dilation)
            for i in range(min(4, -((top - height) // dilation))):
                offset = ((batch_index * height + top + i * dilation) * width + left) * out_channels
                shortcut_row, shortcut_stride = (get_pointer(shortcut, offset), stride) if len(shortcut) else (zeros, 0)
                row = get_pointer(partial_transform, 6 * i * out_channels)
                _transform_output_row(
                    row,
                    out_channels,
                    get_pointer(bias, 0),
                    shortcut_row,
                    shortcut_stride,
                    minimum,
                    get_pointer(out, offset),
                    stride,
                    column_count,
                )


@jit_inline
def locate_tile(tile: int, tile_rows: int, tile_columns: int, dilation: int) -> tuple[int, int, int]:
    """Return a tile's batch index, and the y and x of its first output pixel. Dilated tiles interleave."""
    row, column = tile // tile_columns % tile_rows, tile % tile_columns
    return tile // (tile_rows * tile_columns), 4 * row - 3 * (row % dilation), 4 * column - 3 * (column % dilation)


@jit_inline
def _transform_input(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, target: Any, offset: int, stride: int) -> None:
    """Apply the input transform to six vectors along one axis, and store the results `stride` apart."""
    even, odd, even_difference, odd_difference = e - c * 4, d - b * 4, e - c, d - b
    store_vector(target, offset, (a - c) * 4 + even_difference)
    store_vector(target, offset + stride, even + odd)
    store_vector(target, offset + 2 * stride, even - odd)
    store_vector(target, offset + 3 * stride, even_difference + odd_difference * 2)
    store_vector(target, offset + 4 * stride, even_difference - odd_difference * 2)
    store_vector(target, offset + 5 * stride, f - d - odd_difference * 4)


@jit_inline
def transform_input_row(row: Any, width: int, left: int, dilation: int, channels: int, zeros: Any, target: Any) -> None:
    def get_pixel(j: int) -> Any:
        x = left + j * dilation
        return get_pointer(row, x * channels) if 0 <= x < width else zeros

    a, b, c, d, e, f = get_pixel(-1), get_pixel(0), get_pixel(1), get_pixel(2), get_pixel(3), get_pixel(4)
    for k in range(0, channels, LANES):
        _transform_input(
            load_vector(a, k, LANES), load_vector(b, k, LANES), load_vector(c, k, LANES),
            load_vector(d, k, LANES), load_vector(e, k, LANES), load_vector(f, k, LANES),
            target, k, 6 * channels,
        )  # fmt: skip


@jit_inline
def _load_six_vectors(source: Any, offset: int, stride: int) -> Any:
    return (
        load_vector(source, offset, LANES),
        load_vector(source, offset + stride, LANES),
        load_vector(source, offset + 2 * stride, LANES),
        load_vector(source, offset + 3 * stride, LANES),
        load_vector(source, offset + 4 * stride, LANES),
        load_vector(source, offset + 5 * stride, LANES),
    )


@jit_inline
def transform_input_column(column: Any, channels: int, target: Any, slot_size: int) -> None:
    for k in range(0, channels, LANES):
        a, b, c, d, e, f = _load_six_vectors(column, k, channels)
        _transform_input(a, b, c, d, e, f, target, k, 6 * slot_size)


@jit_inline
def _transform_output(source: Any, offset: int, stride: int) -> Any:
    """Apply the output transform to six vectors along one axis, and return four."""
    a, b, c, d, e, f = _load_six_vectors(source, offset, stride)
    bc_sum, bc_diff, de_sum, de_diff = b + c, b - c, d + e, d - e
    return a + bc_sum + de_sum, bc_diff + de_diff * 2, bc_sum + de_sum * 4, bc_diff + de_diff * 8 + f


@jit_inline
def _transform_output_column(column: Any, slot_size: int, channels: int, target: Any) -> None:
    for k in range(0, channels, LANES):
        pixels = _transform_output(column, k, 6 * slot_size)
        for i in range(4):
            store_vector(target, k + 6 * i * channels, pixels[i])


@jit_inline
def _transform_output_row(
    row: Any,
    channels: int,
    bias: Any,
    shortcut: Any,
    shortcut_stride: int,
    minimum: float,
    out: Any,
    stride: int,
    column_count: int,
) -> None:
    for k in range(0, channels, LANES):
        pixels = _transform_output(row, k, channels)
        for j in range(4):
            if j < column_count:
                value = pixels[j] + load_vector(bias, k, LANES) + load_vector(shortcut, k + j * shortcut_stride, LANES)
                store_vector(out, k + j * stride, clamp_min(value, minimum))


def _make_panel_multiplier(lanes: int) -> Any:
    """Return a function that multiplies `REGISTER_TILES` tiles by one panel of `lanes` output channels."""

    @jit_inline
    def multiply_panel(
        points: Any, panel: Any, products: Any, in_channels: int, out_channels: int, prefetch_source: Any
    ) -> None:
        a = b = c = d = e = f = make_zero_vector(lanes)
        for k in range(in_channels):
            weights = load_vector(panel, k * lanes, lanes)
            prefetch(prefetch_source, k * 2 * REGISTER_TILES)
            a += weights * points[k]
            b += weights * points[k + in_channels]
            c += weights * points[k + 2 * in_channels]
            d += weights * points[k + 3 * in_channels]
            e += weights * points[k + 4 * in_channels]
            f += weights * points[k + 5 * in_channels]
        store_vector(products, 0, a)
        store_vector(products, out_channels, b)
        store_vector(products, 2 * out_channels, c)
        store_vector(products, 3 * out_channels, d)
        store_vector(products, 4 * out_channels, e)
        store_vector(products, 5 * out_channels, f)

    return multiply_panel


_multiply_narrow = _make_panel_multiplier(CHANNEL_MULTIPLE)
_multiply_wide = _multiply_narrow if WIDE_LANES == CHANNEL_MULTIPLE else _make_panel_multiplier(WIDE_LANES)


@jit_inline
def _multiply_matrices(
    points: Any, weights: Any, products: Any, tile_count: int, in_channels: int, out_channels: int, prefetch_source: Any
) -> None:
    """Multiply `points` (tile, in_channels) by `weights` (in_channels, out_channels), into `products`."""
    channel_start = 0
    while channel_start < out_channels:
        is_wide, panel = out_channels - channel_start >= WIDE_LANES, get_pointer(weights, channel_start * in_channels)
        for tile in range(0, tile_count, REGISTER_TILES):
            source = get_pointer(points, tile * in_channels)
            target = get_pointer(products, tile * out_channels + channel_start)
            prefetch_target = get_pointer(prefetch_source, 2 * tile * in_channels)
            if is_wide:
                _multiply_wide(source, panel, target, in_channels, out_channels, prefetch_target)
            else:
                _multiply_narrow(source, panel, target, in_channels, out_channels, prefetch_target)
        channel_start += WIDE_LANES if is_wide else CHANNEL_MULTIPLE
