"""Packs the blocks of an array into tiles of spikes, and assembles the tiles into frames."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, starmap

import numpy as np

from spikeline.core.range_set import ceil_div, get_chunk_indices
from spikeline.storage.readers.arrays.axis_detection import validate_spikes
from spikeline.storage.readers.arrays.base import ArrayBlock, ArraySource, Shape

THREADS_PER_READ = 2
REVERSED_BITS = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")

_thread_pool: ThreadPoolExecutor

type Tile = ArrayBlock  # uint8 (read-out, row, byte), least significant bit first


def _create_thread_pool() -> None:
    global _thread_pool
    _thread_pool = ThreadPoolExecutor(4 * THREADS_PER_READ, "tile")  # for several reads at once


_create_thread_pool()
os.register_at_fork(after_in_child=_create_thread_pool)  # a forked process inherits the pool, but not its threads


def pack_time_first(array: ArraySource, readouts: range) -> Iterator[Tile]:
    """Yield the tiles that cover `readouts` of an `array` of 0 and 1, stored as (read-out, y, x)."""
    for (first, row, column), values in array.iter_blocks(readouts):
        yield (first, row, column // 8), _pack_rows(validate_spikes(values, array.header.display_name))


def read_row_packed(array: ArraySource, readouts: range, *, msb_first: bool) -> Iterator[Tile]:
    """Yield the tiles that cover `readouts` of an `array` that is stored as uint8 (read-out, y, byte)."""
    for origin, values in array.iter_blocks(readouts):
        yield origin, REVERSED_BITS[values] if msb_first else values


def pack_time_packed(array: ArraySource, readouts: range, *, msb_first: bool) -> Iterator[Tile]:
    """Yield the tiles that cover `readouts` of an `array` that is stored as uint8 (8 read-outs, y, x)."""
    from spikeline.storage.readers.arrays.transpose_kernels import split_bit_planes  # imports numba

    for (plane, row, column), values in array.iter_blocks(get_chunk_indices(readouts, 8)):
        yield (8 * plane, row, column // 8), split_bit_planes(REVERSED_BITS[values] if msb_first else values)


def pack_time_last(array: ArraySource, readouts: range) -> Iterator[Tile]:
    """Yield all tiles of an `array` stored as (y, x, read-out). `readouts` cannot narrow the read."""
    from spikeline.storage.readers.arrays.transpose_kernels import pack_columns

    for (row, column, first), values in array.iter_blocks(range(array.header.shape[0])):
        yield (first, row, column // 8), pack_columns(validate_spikes(values, array.header.display_name))


def _pack_rows(values: np.ndarray) -> np.ndarray:
    if values.shape[-1] % 8:
        return np.packbits(values, axis=-1, bitorder="little")
    return np.packbits(values, bitorder="little").reshape(*values.shape[:-1], -1)  # faster than row by row


def assemble_tiles(
    iter_tiles: Callable[[range], Iterable[Tile]], readouts: range, frame_shape: Shape, alignment: int
) -> np.ndarray:
    """Assemble packed frames, uint8 (read-out, row, byte), in `THREADS_PER_READ` threads.

    Args:
        iter_tiles: Yields the tiles that cover a range of read-outs.
        readouts: The read-outs to assemble.
        frame_shape: The rows and the bytes per row of a packed frame.
        alignment: The threads' ranges are split at multiples of this read-out count.
    """
    packed = np.empty((len(readouts), *frame_shape), np.uint8)

    def fill_span(span: range) -> None:
        for (first, row, byte), tile in iter_tiles(span):
            part = tile[max(0, span.start - first) : span.stop - first]
            offset = max(first, span.start) - readouts.start
            packed[offset : offset + len(part), row : row + tile.shape[1], byte : byte + tile.shape[2]] = part

    length = alignment * ceil_div(len(readouts), alignment * THREADS_PER_READ)
    boundaries = range(readouts.start - readouts.start % alignment + length, readouts.stop, length)
    list(_thread_pool.map(fill_span, starmap(range, pairwise([readouts.start, *boundaries, readouts.stop]))))
    return packed
