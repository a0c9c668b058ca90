"""Warps and the correlation look-up, each as one Triton kernel.

They have run only in Triton's interpreter, never on a GPU.
"""

# mypy: disable-error-code="no-untyped-def"
from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from spikeline.stages.kernels.dispatch import LAUNCH_OPTIONS, check_shape

BLOCK_PIXELS = 256
FEATURE_BLOCK_PIXELS = 64  # each pixel with all its channels


def warp_image(image: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """Warp `image` by `flow`. See `cpu.sampling.warp_image` for the shapes and `mode`."""
    return _launch_warp(image, flow, None, mode == "bicubic")


def warp_channels(images: Tensor, flow: Tensor, flow_scales: Tensor) -> Tensor:
    """Warp each channel by its own multiple of `flow`. See `cpu.sampling.warp_channels` for the shapes."""
    check_shape(flow_scales, images.shape[1])
    return _launch_warp(images, flow, flow_scales.contiguous(), cubic=False)


def warp_packed_features(features: Tensor, flow: Tensor, mask: Tensor) -> Tensor:
    """Warp and mask space-to-depth `features`. See `cpu.sampling.warp_packed_features` for the shapes."""
    batch, channels, height, width = features.shape
    check_shape(flow, batch, 2, 2 * height, 2 * width)
    check_shape(mask, batch, 1, 2 * height, 2 * width)
    source = features.permute(0, 2, 3, 1).contiguous()
    out, pixel_channels = torch.empty_like(source), channels // 4
    _warp_packed_kernel[triton.cdiv(4 * height * width, FEATURE_BLOCK_PIXELS), batch](
        *(source, flow.contiguous(), mask.contiguous(), out, 2 * height, 2 * width),
        *(pixel_channels, triton.next_power_of_2(pixel_channels), FEATURE_BLOCK_PIXELS),
        **LAUNCH_OPTIONS,
    )
    return out.permute(0, 3, 1, 2)


def look_up_correlations(queries: Tensor, pyramid: list[Tensor], flow: Tensor, radius: int) -> Tensor:
    """Correlate each query with every level of `pyramid`, in a window around the pixel's position plus `flow`.

    Args:
        queries: (batch, channel, y, x).
        pyramid: Keys. Level `i` is (batch, channel, y // 2**i, x // 2**i).
        flow: (batch, 2, y, x), in pixels of level 0, x first.
        radius: Pixels from a window's center to its edge.

    Returns:
        float32 (batch, len(pyramid) * (2 * radius + 1) ** 2, y, x), channels-last.
    """
    batch, channels, height, width = queries.shape
    check_shape(flow, batch, 2, height, width)
    window_area = (2 * radius + 1) ** 2
    out = queries.new_empty(batch, height, width, len(pyramid) * window_area, dtype=torch.float32)
    queries_nhwc, flow_nhwc = queries.permute(0, 2, 3, 1).contiguous(), flow.permute(0, 2, 3, 1).contiguous()
    for level, keys in enumerate(pyramid):
        check_shape(keys, batch, channels, *keys.shape[2:])
        _correlate_kernel[height * width, batch](
            *(queries_nhwc, keys.permute(0, 2, 3, 1).contiguous(), flow_nhwc, out, width, *keys.shape[2:], level),
            *(len(pyramid), radius, triton.next_power_of_2((2 * radius + 2) ** 2), channels),
            triton.next_power_of_2(channels),
            **LAUNCH_OPTIONS,
        )
    return out.permute(0, 3, 1, 2)


def _launch_warp(image: Tensor, flow: Tensor, flow_scales: Tensor | None, cubic: bool) -> Tensor:
    batch, channels, height, width = image.shape
    check_shape(flow, batch, 2, height, width)
    out = image.new_empty(image.shape, dtype=torch.float32)
    grid = triton.cdiv(height * width, BLOCK_PIXELS), channels, batch
    _warp_kernel[grid](
        image.contiguous(), flow.contiguous(), flow_scales, out, height, width, cubic, BLOCK_PIXELS, **LAUNCH_OPTIONS
    )
    return out


@triton.jit
def _split_coordinate(position, minimum, maximum):
    """Clamp `position`, and return its integer and fractional parts. NaN also gives an index within the limits."""
    position = tl.where(position > minimum, position, minimum)
    position = tl.where(position < maximum, position, maximum)
    integer_part = tl.floor(position)
    return integer_part.to(tl.int32), position - integer_part


@triton.jit
def _clamp_index(index, size):
    return tl.minimum(tl.maximum(index, 0), size - 1)


@triton.jit
def _compute_tap_weight(distance, cubic: tl.constexpr):
    """Return torch's bicubic or bilinear weight of a tap that is `distance` pixels from the sample."""
    d = tl.abs(distance)
    if cubic:
        return tl.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, ((-0.75 * d + 3.75) * d - 6) * d + 3)
    else:  # noqa: RET505, since Triton compiles what follows a `return`
        return 1 - d


@triton.jit
def _warp_kernel(image, flow, flow_scales, out, height, width, cubic: tl.constexpr, block_size: tl.constexpr):
    pixel, area = tl.program_id(0) * block_size + tl.arange(0, block_size), height * width
    in_bounds, batch_index = pixel < area, tl.program_id(2).to(tl.int64)
    plane_offset = (batch_index * tl.num_programs(1) + tl.program_id(1)) * area
    scale = 1.0 if flow_scales is None else tl.load(flow_scales + tl.program_id(1))
    flow_pointer = flow + 2 * batch_index * area + pixel
    left, x_fraction = _split_coordinate(
        pixel % width + scale * tl.load(flow_pointer, in_bounds, 0).to(tl.float32), -2.0, width + 1.0
    )
    top, y_fraction = _split_coordinate(
        pixel // width + scale * tl.load(flow_pointer + area, in_bounds, 0).to(tl.float32), -2.0, height + 1.0
    )
    weighted_sum = tl.zeros([block_size], tl.float32)
    for j in tl.static_range(-1 if cubic else 0, 3 if cubic else 2):
        row = image + plane_offset + _clamp_index(top + j, height) * width
        for i in tl.static_range(-1 if cubic else 0, 3 if cubic else 2):
            tap = tl.load(row + _clamp_index(left + i, width)).to(tl.float32)
            weighted_sum += (
                tap * _compute_tap_weight(y_fraction - j, cubic) * _compute_tap_weight(x_fraction - i, cubic)
            )
    tl.store(out + plane_offset + pixel, weighted_sum, in_bounds)


@triton.jit
def _warp_packed_kernel(
    features,
    flow,
    mask,
    out,
    height,
    width,
    channels: tl.constexpr,
    padded_channels: tl.constexpr,
    block_size: tl.constexpr,
):
    """Warp one block of pixels. `packed_index` enumerates them in space-to-depth order."""
    packed_index, area = tl.program_id(0) * block_size + tl.arange(0, block_size), height * width
    in_bounds, batch_offset = packed_index < area, tl.program_id(1).to(tl.int64) * area
    y, x = (
        packed_index // (2 * width) * 2 + packed_index // 2 % 2,
        packed_index % (2 * width) // 4 * 2 + packed_index % 2,
    )
    flow_pointer = flow + 2 * batch_offset + y * width + x
    left, x_fraction = _split_coordinate(x + tl.load(flow_pointer, in_bounds, 0).to(tl.float32), -1.0, width + 0.0)
    top, y_fraction = _split_coordinate(
        y + tl.load(flow_pointer + area, in_bounds, 0).to(tl.float32), -1.0, height + 0.0
    )
    channel, weighted_sum = tl.arange(0, padded_channels)[None, :], tl.zeros([block_size, padded_channels], tl.float32)
    for j in tl.static_range(2):
        for i in tl.static_range(2):
            row, column = _clamp_index(top + j, height), _clamp_index(left + i, width)
            source_index = batch_offset + row // 2 * 2 * width + column // 2 * 4 + row % 2 * 2 + column % 2
            tap = tl.load(features + source_index[:, None] * channels + channel, channel < channels, 0).to(tl.float32)
            weighted_sum += (
                tap * (_compute_tap_weight(y_fraction - j, False) * _compute_tap_weight(x_fraction - i, False))[:, None]
            )
    weighted_sum *= tl.load(mask + batch_offset + y * width + x, in_bounds, 0).to(tl.float32)[:, None]
    tl.store(
        out + (batch_offset + packed_index)[:, None] * channels + channel,
        weighted_sum,
        in_bounds[:, None] & (channel < channels),
    )


@triton.jit(do_not_specialize=["width", "key_height", "key_width", "level"])
def _correlate_kernel(
    queries, keys, flow, out, width, key_height, key_width, level,
    level_count: tl.constexpr, radius: tl.constexpr, padded_taps: tl.constexpr,
    channels: tl.constexpr, padded_channels: tl.constexpr,
):  # fmt: skip
    """Compute one pixel's dot products at integer offsets, then interpolate bilinearly between adjacent ones."""
    pixel, batch_index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    query_index, side, scale = batch_index * tl.num_programs(0) + pixel, 2 * radius + 2, 1.0 / (1 << level)
    x, y = pixel % width + tl.load(flow + 2 * query_index), pixel // width + tl.load(flow + 2 * query_index + 1)
    left, x_fraction = _split_coordinate((x + 0.5) * scale - 0.5, -2.0 - radius, key_width + 1.0 + radius)
    top, y_fraction = _split_coordinate((y + 0.5) * scale - 0.5, -2.0 - radius, key_height + 1.0 + radius)
    tap, channel = tl.arange(0, padded_taps), tl.arange(0, padded_channels)[None, :]
    row, column = top + tap // side - radius, left + tap % side - radius
    valid_taps = (tap < side * side) & (row >= 0) & (row < key_height) & (column >= 0) & (column < key_width)
    key_pointers = keys + ((batch_index * key_height + row) * key_width + column)[:, None] * channels + channel
    query = tl.load(queries + query_index * channels + channel, channel < channels, 0)
    dots = tl.sum(tl.load(key_pointers, valid_taps[:, None] & (channel < channels), 0) * query, 1)
    dots += (tl.gather(dots, tl.minimum(tap + 1, padded_taps - 1), 0) - dots) * x_fraction
    dots += (tl.gather(dots, tl.minimum(tap + side, padded_taps - 1), 0) - dots) * y_fraction
    target = out + (query_index * level_count + level) * (side - 1) * (side - 1) + tap // side * (side - 1) + tap % side
    tl.store(target, dots, (tap // side < side - 1) & (tap % side < side - 1))
