"""CPU kernels of `networks/fast/trajectories.py`, which documents their arguments. Each uses one thread."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from spikeline.core.range_set import ceil_div
from spikeline.stages.kernels.cpu.bilinear import SAMPLE_LANES, sample_bilinear
from spikeline.stages.kernels.cpu.planes import downsample_planes, filter_planes
from spikeline.stages.kernels.cpu.simd import get_pointer, jit_kernel, load_vector, prefetch, store_vector
from spikeline.stages.kernels.dispatch import check_shape

SUM_LANES = 2 * SAMPLE_LANES
MIN_COVERAGE = 1e-6  # the mean of a window with less is reduced in proportion


def filter_separably(planes: Tensor, taps: Tensor) -> Tensor:
    """Apply `filter_planes` to a tensor."""
    return torch.from_numpy(filter_planes(planes.numpy(), taps.numpy()))


def downsample(planes: Tensor) -> Tensor:
    """Apply `downsample_planes` to a tensor."""
    out = downsample_planes(planes.numpy().reshape(-1, *planes.shape[-2:]))
    return torch.from_numpy(out.reshape(*planes.shape[:-2], *out.shape[1:]))


def average_along_trajectories(
    velocity: Tensor, blocks: tuple[Tensor, ...], times: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the means and the coverage, one row of pixels at a time."""
    _, height, width = velocity.shape
    block_length = len(blocks[0])
    for block in blocks:
        check_shape(block, block_length, max(height, 2), max(width, 2))
    check_shape(velocity, 2, height, width)
    check_shape(times, len(blocks) * block_length)
    check_shape(weights, len(weights), len(times))
    out = np.empty((2, len(weights), height, width), np.float32)
    scratch = np.zeros((3 + 2 * len(weights) + 2, ceil_div(width, SAMPLE_LANES) * SAMPLE_LANES), np.float32)
    arrays = tuple(block.contiguous().numpy() for block in blocks)
    _average_kernel(arrays, *(tensor.contiguous().numpy() for tensor in (velocity, times, weights)), scratch, out)
    return torch.from_numpy(out[0]), torch.from_numpy(out[1])


@jit_kernel
def _average_kernel(
    blocks: tuple[np.ndarray, ...],
    velocity: np.ndarray,
    times: np.ndarray,
    weights: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """`scratch` has padded rows: the columns, two of velocity, and pairs of values and masks for samples and sums."""
    block_length, height, width = blocks[0].shape
    window_count, row_length = len(weights), scratch.shape[1]
    columns, velocity_x = get_pointer(scratch, 0), get_pointer(scratch, row_length)
    velocity_y, samples = get_pointer(scratch, 2 * row_length), get_pointer(scratch, 3 * row_length)
    all_sums = get_pointer(scratch, 5 * row_length)
    for x in range(width):
        columns[x] = x
    indices = np.flatnonzero(np.abs(weights).sum(0))
    for y in range(height):
        for x in range(width):
            velocity_x[x], velocity_y[x] = velocity[0, y, x], velocity[1, y, x]
        for x in range(2 * window_count * row_length):
            all_sums[x] = 0
        for index in indices:
            plane = get_pointer(blocks[index // block_length], index % block_length * height * width)
            time = times[index]
            for x in range(0, row_length, SAMPLE_LANES):
                prefetch(plane, (y + 2) * width + x)
                target_x = load_vector(velocity_x, x, SAMPLE_LANES) * time + load_vector(columns, x, SAMPLE_LANES)
                target_y = load_vector(velocity_y, x, SAMPLE_LANES) * time + np.float32(y)
                values, mask = sample_bilinear(plane, height, width, target_x, target_y)
                store_vector(samples, x, values * mask)
                store_vector(samples, row_length + x, mask)
            for window in range(window_count):
                weight, sums = weights[window, index], get_pointer(all_sums, 2 * window * row_length)
                if weight:
                    for x in range(0, 2 * row_length, SUM_LANES):
                        product = load_vector(samples, x, SUM_LANES) * weight
                        store_vector(sums, x, load_vector(sums, x, SUM_LANES) + product)
        for window in range(window_count):
            sums, offset = get_pointer(all_sums, 2 * window * row_length), (window * height + y) * width
            means, coverage = get_pointer(out, offset), get_pointer(out, window_count * height * width + offset)
            for x in range(width):
                means[x] = sums[x] / max(sums[row_length + x], np.float32(MIN_COVERAGE))
            for x in range(width):
                coverage[x] = sums[row_length + x]
