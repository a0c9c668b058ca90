"""Transposes matrices of bytes with vector instructions. NumPy moves one byte at a time."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from spikeline.core.compile_cache import compile_cached

TILE_SIDE = 16  # bytes in a vector
BLOCK_SIDE = 64  # bytes in a cache line


def transpose_bytes(source: np.ndarray, target: np.ndarray) -> None:
    """Copy `source`, uint8 (row, column), to `target`, uint8 (column, row). Either may be a strided view."""
    if source.shape != target.shape[::-1]:
        raise ValueError(f"cannot transpose the shape {source.shape} into {target.shape}")
    if min(source.shape) < TILE_SIDE or source.strides[1] != 1 or target.strides[1] != 1:
        target[...] = source.T
    else:
        _transpose_matrix(source.ctypes.data, source.strides[0], target.ctypes.data, target.strides[0], *source.shape)


@compile_cached(nogil=True)
def _transpose_matrix(
    source: int, source_stride: int, target: int, target_stride: int, row_count: int, column_count: int
) -> None:
    """`source` and `target` are addresses. The last tile of each axis overlaps the one before it."""
    for block_row in range(0, row_count, BLOCK_SIDE):
        for block_column in range(0, column_count, BLOCK_SIDE):
            for tile_column in range(block_column, min(block_column + BLOCK_SIDE, column_count), TILE_SIDE):
                column = min(tile_column, column_count - TILE_SIDE)
                for tile_row in range(block_row, min(block_row + BLOCK_SIDE, row_count), TILE_SIDE):
                    row = min(tile_row, row_count - TILE_SIDE)
                    source_tile = source + row * source_stride + column
                    target_tile = target + column * target_stride + row
                    _transpose_tile(source_tile, source_stride, target_tile, target_stride)  # type: ignore[call-arg]


@intrinsic
def _transpose_tile(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Transpose the square of `TILE_SIDE` bytes at the address `source` to the address `target`."""

    def generate_code(_: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, half = ir.VectorType(ir.IntType(8), TILE_SIDE), TILE_SIDE // 2

        def get_row_pointers(address: Any, stride: Any) -> list[Any]:
            addresses = (builder.add(address, builder.mul(stride, stride.type(row))) for row in range(TILE_SIDE))
            return [builder.inttoptr(row_address, vector.as_pointer()) for row_address in addresses]

        rows = [builder.load(pointer, typ=vector, align=1) for pointer in get_row_pointers(*arguments[:2])]
        mask_type = ir.VectorType(ir.IntType(32), TILE_SIDE)
        masks = [mask_type([first + i // 2 + i % 2 * TILE_SIDE for i in range(TILE_SIDE)]) for first in (0, half)]
        for _ in range(half.bit_length()):  # one perfect shuffle for each bit of an index
            rows = [builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
        for row, pointer in zip(rows, get_row_pointers(*arguments[2:]), strict=True):
            builder.store(row, pointer, align=1)

    return numba.void(numba.int64, numba.int64, numba.int64, numba.int64), generate_code
