"""CPU kernels of `networks/demosaic`, which documents their arguments. Each uses one thread."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeline.stages.kernels.cpu.simd import (
    get_pointer,
    jit_inline,
    jit_kernel,
    load_vector,
    make_zero_vector,
    reduce_sum,
    store_vector,
)
from spikeline.stages.kernels.dispatch import check_shape

TERM_COUNT = 5  # of a cell and a parity: the four weighted pixels, and the weight


def sum_along_trajectories(
    velocity: Tensor, blocks: tuple[Tensor, ...], times: Tensor, window_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the sums of the rates and of their weights, one row of cells at a time."""
    _, row_count, column_count = velocity.shape
    check_shape(velocity, 2, row_count, column_count)
    for block in blocks:
        check_shape(block, len(blocks[0]), 2 * row_count, 2 * column_count)
    check_shape(times, len(blocks) * len(blocks[0]))
    check_shape(window_weights, len(window_weights), len(times))
    sums = np.empty((row_count, column_count, len(window_weights), 4, 4), np.float32)
    totals = np.empty(sums.shape[:-1], np.float32)
    # Two parities for each axis. The last row of `positions` receives the offsets in a plane.
    positions, axis_weights = np.empty((5, column_count), np.int32), np.empty((4, column_count), np.float32)
    scratch = np.empty((1 + len(window_weights), 4, TERM_COUNT * column_count), np.float32)
    is_used = window_weights.ne(0).any(0)
    arrays = (tensor.contiguous().numpy() for tensor in (velocity, times, window_weights, is_used))
    planes = tuple(block.contiguous().numpy() for block in blocks)
    _sum_kernel(planes, *arrays, positions, axis_weights, scratch, sums, totals)
    return torch.from_numpy(sums), torch.from_numpy(totals)


@jit_inline
def _locate_samples(
    velocity: Any, time: np.float32, origin: int, step: int, side: int, cell_count: int, positions: Any, weights: Any
) -> None:
    """Along one axis, write the position and the weight for the even and then for the odd displacement of each cell.

    The first pixel of a cell is at `origin + step * cell`. `velocity`, `positions` and `weights` are pointers.
    """
    zero, half, one = np.float32(0), np.float32(0.5), np.float32(1)
    for parity in range(2):
        offset = np.float32(parity)
        for cell in range(cell_count):
            shift = velocity[cell] * time
            displacement = np.float32(2) * np.floor((shift - offset) * half + half) + offset
            position = np.float32(np.int32(origin + step * cell)) + displacement
            is_inside = (position >= zero) & (position < np.float32(side - 1))  # false for NaN too
            weight = one - abs(shift - displacement)
            weights[parity * cell_count + cell] = weight * weight if is_inside else zero
            positions[parity * cell_count + cell] = np.int32(position if is_inside else zero)


@jit_inline
def _gather_samples(plane: Any, width: int, parity: int, positions: np.ndarray, weights: np.ndarray, out: Any) -> None:
    """Write the terms of one parity for a row of cells through the pointer `out`: (cell, pixel), then the weights."""
    cell_count = width // 2
    x_start, y_start = parity % 2 * cell_count, (2 + parity // 2) * cell_count
    xs, ys = get_pointer(positions, x_start), get_pointer(positions, y_start)
    x_weights, y_weights = get_pointer(weights, x_start), get_pointer(weights, y_start)
    offsets, products = get_pointer(positions, 4 * cell_count), get_pointer(out, 4 * cell_count)
    for cell in range(cell_count):
        offsets[cell] = ys[cell] * width + xs[cell]
    for cell in range(cell_count):
        products[cell] = x_weights[cell] * y_weights[cell]
    for cell in range(cell_count):
        offset, weight = offsets[cell], products[cell]
        store_vector(out, 4 * cell, load_vector(plane, offset, 2) * weight)
        store_vector(out, 4 * cell + 2, load_vector(plane, offset + width, 2) * weight)


@jit_kernel
def _sum_kernel(
    blocks: tuple[np.ndarray, ...],
    velocity: np.ndarray,
    times: np.ndarray,
    window_weights: np.ndarray,
    is_used: np.ndarray,
    positions: np.ndarray,
    axis_weights: np.ndarray,
    scratch: np.ndarray,
    sums: np.ndarray,
    totals: np.ndarray,
) -> None:
    """`scratch` holds the terms of one row of cells in one plane, followed by their sums for each window."""
    block_length, height, width = blocks[0].shape
    window_count, cell_count = len(window_weights), width // 2
    terms, term_count = get_pointer(scratch, 0), 4 * TERM_COUNT * cell_count
    for y in range(height // 2):
        for element in range(window_count * term_count):
            terms[term_count + element] = 0
        for index in range(len(times)):
            if not is_used[index]:
                continue
            plane = get_pointer(blocks[index // block_length], index % block_length * height * width)
            for axis in range(2):
                _locate_samples(
                    get_pointer(velocity, (axis * height // 2 + y) * cell_count),
                    times[index],
                    2 * y * axis,
                    2 - 2 * axis,
                    height if axis else width,
                    cell_count,
                    get_pointer(positions, 2 * axis * cell_count),
                    get_pointer(axis_weights, 2 * axis * cell_count),
                )
            for parity in range(4):
                out = get_pointer(terms, parity * TERM_COUNT * cell_count)
                _gather_samples(plane, width, parity, positions, axis_weights, out)
            for window in range(window_count):
                weight, target = window_weights[window, index], get_pointer(terms, (1 + window) * term_count)
                if weight:
                    for element in range(term_count):
                        target[element] += weight * terms[element]
        for cell in range(cell_count):
            for window in range(window_count):
                for parity in range(4):
                    source = get_pointer(terms, (1 + window) * term_count + parity * TERM_COUNT * cell_count)
                    index = ((y * cell_count + cell) * window_count + window) * 4 + parity
                    store_vector(get_pointer(sums, 0), 4 * index, load_vector(source, 4 * cell, 4))
                    totals[y, cell, window, parity] = source[4 * cell_count + cell]


def compute_differences(sums: Tensor, weights: Tensor, references: Tensor, min_weight: float) -> tuple[Tensor, Tensor]:
    """Compute the differences and the sum of their squares in one pass."""
    *shape, window_count, _ = weights.shape
    check_shape(sums, *shape, window_count, 4, 4)
    check_shape(references, *shape, 2 * 16)
    differences, power = torch.empty(*shape, 16 * (window_count + 1)), torch.empty(*shape, 1)
    arrays = (tensor.contiguous().numpy().reshape(-1) for tensor in (sums, weights, references, differences, power))
    _difference_kernel(window_count, np.float32(min_weight), *arrays)
    return differences, power


@jit_kernel
def _difference_kernel(
    window_count: int,
    min_weight: np.float32,
    sums: np.ndarray,
    weights: np.ndarray,
    references: np.ndarray,
    differences: np.ndarray,
    power: np.ndarray,
) -> None:
    for cell in range(len(power)):
        reference, target = get_pointer(references, 32 * cell), get_pointer(differences, 16 * (window_count + 1) * cell)
        source, squares = get_pointer(sums, 16 * window_count * cell), make_zero_vector(4)
        for index in range(4 * window_count):
            weight = weights[4 * window_count * cell + index]
            residual = load_vector(source, 4 * index, 4) - load_vector(reference, 4 * (index & 3), 4) * weight
            difference = residual * (np.float32(1) / (weight + min_weight))
            store_vector(target, 4 * index, difference)
            squares += difference * difference
        detail = load_vector(reference, 16, 16)
        store_vector(target, 16 * window_count, detail)
        power[cell] = reduce_sum(squares) + reduce_sum(detail * detail)
