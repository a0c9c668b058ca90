"""Warps and correlation look-ups on the CPU.

They replace `grid_sample`, which needs a coordinate grid in memory and uses only one thread for each image.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeline.stages.kernels.cpu.simd import (
    LANES,
    get_pointer,
    jit_inline,
    jit_kernel,
    load_vector,
    make_zero_vector,
    reduce_sum,
    store_vector,
)
from spikeline.stages.kernels.dispatch import check_shape, to_nchw_array, to_nhwc_array
from spikeline.stages.runtime.openmp import parallel_for

ONE = np.float32(1)
CUBIC_COEFFICIENT = np.float32(-0.75)  # as in torch's bicubic interpolation


def warp_channels(images: Tensor, flow: Tensor, flow_scales: Tensor) -> Tensor:
    """Warp each channel bilinearly by its own multiple of `flow`, replicating the edges.

    Args:
        images: (batch, channel, y, x).
        flow: (batch, 2, y, x), in pixels, x first.
        flow_scales: The multiplier of `flow` for each channel, (channel,).

    Returns:
        float32, with the shape of `images`.
    """
    batch, channels, height, width = images.shape
    check_shape(flow, batch, 2, height, width)
    check_shape(flow_scales, channels)
    out = torch.empty(images.shape)
    parallel_for(
        _warp_channels_kernel,
        batch * height,
        to_nchw_array(images),
        to_nchw_array(flow),
        to_nchw_array(flow_scales),
        out.numpy(),
    )
    return out


def warp_image(image: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample `image` at each pixel's position plus `flow`, replicating the edges.

    Args:
        image: (batch, channel, y, x).
        flow: (batch, 2, y, x), in pixels, x first.
        mode: "bilinear" or "bicubic".

    Returns:
        float32, with the shape of `image`.
    """
    batch, channels, height, width = image.shape
    if mode == "bilinear":
        return warp_channels(image, flow, torch.ones(channels))
    check_shape(flow, batch, 2, height, width)
    out = torch.empty(image.shape)
    parallel_for(_warp_bicubic_kernel, batch * height, to_nchw_array(image), to_nchw_array(flow), out.numpy())
    return out


def warp_packed_features(features: Tensor, flow: Tensor, mask: Tensor) -> Tensor:
    """Warp features in space-to-depth layout bilinearly at full resolution, and multiply them by `mask`.

    Args:
        features: (batch, 4 * channel, y / 2, x / 2).
        flow: (batch, 2, y, x), in pixels, x first.
        mask: (batch, 1, y, x).

    Returns:
        A channels-last tensor with the shape and dtype of `features`.
    """
    batch, channels, height, width = features.shape
    check_shape(flow, batch, 2, 2 * height, 2 * width)
    check_shape(mask, batch, 1, 2 * height, 2 * width)
    out = torch.empty(batch, height, width, channels)
    parallel_for(
        _warp_packed_kernel,
        batch * 2 * height,
        to_nhwc_array(features),
        to_nchw_array(flow),
        to_nchw_array(mask),
        out.numpy(),
    )
    return out.permute(0, 3, 1, 2).to(features.dtype)


def correlate_features(queries: Tensor, keys: Tensor, x: Tensor, y: Tensor, radius: int) -> Tensor:
    """Return the dot products of each query with `keys` in a window, interpolated bilinearly and 0 outside `keys`.

    Args:
        queries: (batch, channel, y, x).
        keys: (batch, channel, key y, key x).
        x: Column of each window's center in `keys`, (batch, y, x).
        y: Row of each window's center in `keys`, (batch, y, x).
        radius: Pixels from a window's center to its edge.

    Returns:
        float32 (batch, (2 * radius + 1) ** 2, y, x), channels-last. Each window is in row-major order.
    """
    batch, channels, height, width = queries.shape
    check_shape(keys, batch, channels, *keys.shape[2:])
    check_shape(x, batch, height, width)
    check_shape(y, batch, height, width)
    out = torch.empty(batch, height, width, (2 * radius + 1) ** 2)
    parallel_for(
        _correlate_kernel,
        batch * height,
        to_nhwc_array(queries),
        to_nhwc_array(keys),
        to_nchw_array(x),
        to_nchw_array(y),
        radius,
        out.numpy(),
    )
    return out.permute(0, 3, 1, 2)


@jit_inline
def _split_coordinate(position: Any, minimum: int, maximum: int) -> tuple[Any, Any]:
    """Clamp `position`, and return its integer and fractional parts. NaN also gives an index within the limits."""
    position = position if position > np.float32(minimum) else np.float32(minimum)
    position = position if position < np.float32(maximum) else np.float32(maximum)
    integer_part = np.floor(position)
    return np.int32(integer_part), position - integer_part


@jit_inline
def _interpolate_bilinear(
    top_left: Any, top_right: Any, bottom_left: Any, bottom_right: Any, x_fraction: Any, y_fraction: Any
) -> Any:
    top = top_left + (top_right - top_left) * x_fraction
    bottom = bottom_left + (bottom_right - bottom_left) * x_fraction
    return top + (bottom - top) * y_fraction


@jit_kernel
def _warp_channels_kernel(
    images: np.ndarray, flow: np.ndarray, flow_scales: np.ndarray, out: np.ndarray, row_start: int, row_stop: int
) -> None:
    _, channels, height, width = images.shape
    corners = np.empty(width, np.int32)
    x_fractions = np.empty(width, np.float32)
    y_fractions = np.empty(width, np.float32)
    x_step, y_step = min(1, width - 1), min(1, height - 1) * width
    for row in range(row_start, row_stop):
        batch_index, y = divmod(row, height)
        flow_x = get_pointer(flow, (2 * batch_index * height + y) * width)
        flow_y = get_pointer(flow, ((2 * batch_index + 1) * height + y) * width)
        for channel in range(channels):
            scale, plane_offset = flow_scales[channel], (batch_index * channels + channel) * height * width
            # The coordinate arithmetic is in a separate loop, which LLVM vectorizes. It cannot vectorize the gathers.
            for x in range(width):
                left, x_fraction = _split_coordinate(np.float32(np.int32(x)) + flow_x[x] * scale, 0, width - 1)
                top, y_fraction = _split_coordinate(np.float32(y) + flow_y[x] * scale, 0, height - 1)
                is_last_column, is_last_row = left == width - 1 and width > 1, top == height - 1 and height > 1
                corners[x] = (top - is_last_row) * width + left - is_last_column
                x_fractions[x] = ONE if is_last_column else x_fraction
                y_fractions[x] = ONE if is_last_row else y_fraction
            target = get_pointer(out, plane_offset + y * width)
            for x in range(width):
                corner = get_pointer(images, plane_offset + corners[x])
                target[x] = _interpolate_bilinear(
                    corner[0], corner[x_step], corner[y_step], corner[y_step + x_step], x_fractions[x], y_fractions[x]
                )


@jit_inline
def _compute_cubic_weights(t: Any) -> tuple[Any, Any, Any, Any]:
    """Return Keys' cubic weights of the pixels at -1, 0, 1 and 2, for a position `t` from 0 to 1."""
    s = ONE - t
    before, after = CUBIC_COEFFICIENT * t * s * s, CUBIC_COEFFICIENT * s * t * t
    smoothstep = t * t * (ONE + s + s)
    return before, ONE - smoothstep - after, smoothstep - before, after


@jit_kernel
def _warp_bicubic_kernel(source: np.ndarray, flow: np.ndarray, out: np.ndarray, row_start: int, row_stop: int) -> None:
    _, channels, height, width = source.shape
    for row in range(row_start, row_stop):
        batch_index, y = divmod(row, height)
        for x in range(width):
            left, x_fraction = _split_coordinate(np.float32(x) + flow[batch_index, 0, y, x], -2, width)
            top, y_fraction = _split_coordinate(np.float32(y) + flow[batch_index, 1, y, x], -2, height)
            (w0, w1, w2, w3), y_weights = _compute_cubic_weights(x_fraction), _compute_cubic_weights(y_fraction)
            x0, x1 = min(max(left - 1, 0), width - 1), min(max(left, 0), width - 1)
            x2, x3 = min(max(left + 1, 0), width - 1), min(left + 2, width - 1)
            for channel in range(channels):
                first_row, value = (batch_index * channels + channel) * height, np.float32(0)
                for i in range(4):
                    source_row = get_pointer(source, (first_row + min(max(top + i - 1, 0), height - 1)) * width)
                    value += y_weights[i] * (
                        w0 * source_row[x0] + w1 * source_row[x1] + w2 * source_row[x2] + w3 * source_row[x3]
                    )
                get_pointer(out, (first_row + y) * width)[x] = value


@jit_kernel
def _warp_packed_kernel(
    source: np.ndarray, flow: np.ndarray, mask: np.ndarray, out: np.ndarray, row_start: int, row_stop: int
) -> None:
    height, width, channels = flow.shape[2], flow.shape[3], source.shape[3] // 4
    vectorized_count = channels - channels % LANES
    for row in range(row_start, row_stop):
        batch_index, y = divmod(row, height)
        for x in range(width):
            left, x_fraction = _split_coordinate(np.float32(x) + flow[batch_index, 0, y, x], 0, width - 1)
            top, y_fraction = _split_coordinate(np.float32(y) + flow[batch_index, 1, y, x], 0, height - 1)
            top_row, bottom_row = batch_index * height + top, batch_index * height + min(top + 1, height - 1)
            right, mask_value = min(left + 1, width - 1), mask[batch_index, 0, y, x]
            top_left = _get_packed_pixel(source, top_row, left, width, channels)
            top_right = _get_packed_pixel(source, top_row, right, width, channels)
            bottom_left = _get_packed_pixel(source, bottom_row, left, width, channels)
            bottom_right = _get_packed_pixel(source, bottom_row, right, width, channels)
            target = _get_packed_pixel(out, row, x, width, channels)
            for k in range(0, vectorized_count, LANES):
                value = _interpolate_bilinear(
                    load_vector(top_left, k, LANES),
                    load_vector(top_right, k, LANES),
                    load_vector(bottom_left, k, LANES),
                    load_vector(bottom_right, k, LANES),
                    x_fraction,
                    y_fraction,
                )
                store_vector(target, k, value * mask_value)
            for k in range(vectorized_count, channels):
                target[k] = (
                    _interpolate_bilinear(
                        top_left[k], top_right[k], bottom_left[k], bottom_right[k], x_fraction, y_fraction
                    )
                    * mask_value
                )


@jit_inline
def _get_packed_pixel(features: np.ndarray, row: int, x: int, width: int, channels: int) -> Any:
    """Return a pointer to the channels of the full-resolution pixel (`row`, `x`) in space-to-depth `features`."""
    return get_pointer(features, ((row & -2) * width + (x & -2) * 2 + (row & 1) * 2 + (x & 1)) * channels)


@jit_kernel
def _correlate_kernel(
    queries: np.ndarray,
    keys: np.ndarray,
    center_x: np.ndarray,
    center_y: np.ndarray,
    radius: int,
    out: np.ndarray,
    row_start: int,
    row_stop: int,
) -> None:
    _, query_height, query_width, channels = queries.shape
    _, height, width, _ = keys.shape
    vectorized_count, window_size = channels - channels % LANES, 2 * radius + 1
    dots = np.empty((window_size + 1, window_size + 1), np.float32)
    for pixel in range(row_start * query_width, row_stop * query_width):
        batch_index, query = pixel // (query_height * query_width), get_pointer(queries, pixel * channels)
        left, x_fraction = _split_coordinate(
            get_pointer(center_x, pixel)[0] - np.float32(radius), -window_size - 1, width
        )
        top, y_fraction = _split_coordinate(
            get_pointer(center_y, pixel)[0] - np.float32(radius), -window_size - 1, height
        )
        for i in range(window_size + 1):
            for j in range(window_size + 1):
                dot = np.float32(0)
                if 0 <= top + i < height and 0 <= left + j < width:
                    key = get_pointer(keys, ((batch_index * height + top + i) * width + left + j) * channels)
                    sums = make_zero_vector(LANES)
                    for k in range(0, vectorized_count, LANES):
                        sums += load_vector(query, k, LANES) * load_vector(key, k, LANES)
                    dot = reduce_sum(sums)
                    for k in range(vectorized_count, channels):
                        dot += query[k] * key[k]
                dots[i, j] = dot
        window = get_pointer(out, pixel * window_size * window_size)
        for i in range(window_size):
            for j in range(window_size):
                window[i * window_size + j] = _interpolate_bilinear(
                    dots[i, j], dots[i, j + 1], dots[i + 1, j], dots[i + 1, j + 1], x_fraction, y_fraction
                )
