"""Space-to-depth of the networks' inputs in one pass. Torch needs several passes, and transposes slowly."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeline.stages.kernels.cpu.simd import get_pointer, jit_inline, jit_kernel, store_vector, transpose_8x8
from spikeline.stages.kernels.dispatch import check_shape, to_nchw_array
from spikeline.stages.runtime.openmp import parallel_for

BLOCK_PIXELS = 128  # all channels of this many pixels fit in the L1 cache


def concat_space_to_depth(*tensors: Tensor) -> Tensor:
    """Concatenate channels, then move each 2x2 block of pixels into the channel axis.

    Args:
        tensors: Each is (batch, channel, y, x), with an even height and width.

    Returns:
        float32 (batch, 4 * total channels, y / 2, x / 2), channels-last.
    """
    batch, _, height, width = tensors[0].shape
    concatenated = to_nchw_array(torch.cat(tensors, 1))
    out = torch.empty(batch, height // 2, width // 2, 4 * concatenated.shape[1])
    check_shape(tensors[0][:, 0], batch, 2 * out.shape[1], 2 * out.shape[2])
    parallel_for(_space_to_depth_kernel, batch * height, concatenated, out.numpy())
    return out.permute(0, 3, 1, 2)


def compute_subclip_features(spikes: Tensor, rates: Tensor, gains: Tensor) -> Tensor:
    """Return the space-to-depth of `spikes - rates` and `4 * rates * gains - 1`, concatenated as channels.

    Args:
        spikes: 0 or 1, (batch, read-out, y, x), with an even height and width.
        rates: Spikes per read-out, with the shape of `spikes`.
        gains: (batch, 1, y, x).

    Returns:
        float32 (batch, 8 * read-outs, y / 2, x / 2), channels-last.
    """
    batch, length, height, width = rates.shape
    out = torch.empty(batch, height // 2, width // 2, 8 * length)
    check_shape(spikes, batch, length, 2 * out.shape[1], 2 * out.shape[2])
    check_shape(rates, *spikes.shape)
    check_shape(gains, batch, 1, height, width)
    arrays = spikes.contiguous().numpy(), to_nchw_array(rates), to_nchw_array(gains)
    parallel_for(_subclip_features_kernel, batch * height, *arrays, out.numpy())
    return out.permute(0, 3, 1, 2)


@jit_inline
def _store_space_to_depth(
    source: Any, channel_stride: int, channels: int, row: int, x_start: int, pixel_count: int, out: np.ndarray
) -> None:
    """Store `pixel_count` pixels of `row`, from column `x_start`, at their space-to-depth positions in `out`.

    `source` points to the first pixel, and its channels are `channel_stride` elements apart.
    """
    target = get_pointer(out, (row // 2 * out.shape[2] * 4 + x_start * 2 + row % 2 * 2) * channels)
    vectorized_count = pixel_count - pixel_count % 8 if channels >= 8 else 0
    for x in range(0, vectorized_count, 8):
        for channel_start in range(0, channels, 8):
            channel = min(channel_start, channels - 8)
            pixels = transpose_8x8(get_pointer(source, channel * channel_stride + x), channel_stride)
            for i in range(8):
                store_vector(target, (2 * (x + i) - i % 2) * channels + channel, pixels[i])
    for x in range(vectorized_count, pixel_count):
        for channel in range(channels):
            target[(2 * x - x % 2) * channels + channel] = source[channel * channel_stride + x]


@jit_kernel
def _space_to_depth_kernel(source: np.ndarray, out: np.ndarray, row_start: int, row_stop: int) -> None:
    _, channels, height, width = source.shape
    for row in range(row_start, row_stop):
        batch_index, y = divmod(row, height)
        source_row = get_pointer(source, (batch_index * channels * height + y) * width)
        _store_space_to_depth(source_row, height * width, channels, row, 0, width, out)


@jit_kernel
def _subclip_features_kernel(
    spikes: np.ndarray, rates: np.ndarray, gains: np.ndarray, out: np.ndarray, row_start: int, row_stop: int
) -> None:
    _, length, height, width = rates.shape
    features = np.empty((2 * length, BLOCK_PIXELS), np.float32)
    for row in range(row_start, row_stop):
        batch_index, y = divmod(row, height)
        for x_start in range(0, width, BLOCK_PIXELS):
            pixel_count = min(BLOCK_PIXELS, width - x_start)
            gain_row = get_pointer(gains, row * width + x_start)
            for t in range(length):
                offset = ((batch_index * length + t) * height + y) * width + x_start
                spike_row, rate_row = get_pointer(spikes, offset), get_pointer(rates, offset)
                for x in range(pixel_count):
                    features[t, x] = np.float32(spike_row[x]) - rate_row[x]
                for x in range(pixel_count):
                    features[length + t, x] = rate_row[x] * gain_row[x] * np.float32(4) - np.float32(1)
            _store_space_to_depth(get_pointer(features, 0), BLOCK_PIXELS, 2 * length, row, x_start, pixel_count, out)
