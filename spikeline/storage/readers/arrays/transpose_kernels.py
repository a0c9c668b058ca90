"""Pack spikes that are stored along time into bytes of eight pixels."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from spikeline.core.compile_cache import compile_cached

VECTOR_LENGTH = 64  # pixels at a time


def split_bit_planes(values: np.ndarray) -> np.ndarray:
    """Convert time-packed `values`, uint8 (plane, y, x), to row-packed frames, uint8 (8 * plane, y, byte)."""
    planes, rows, columns = values.shape
    if columns % 8:
        values = np.pad(values, ((0, 0), (0, 0), (0, -columns % 8)))
    pixels = np.require(values, requirements=["C", "W"]).reshape(planes, -1)
    frames = np.empty((planes, 8, pixels.shape[1] // 8), np.uint8)
    _transpose_bits(pixels, frames)
    return frames.reshape(8 * planes, rows, -1)


def pack_columns(spikes: np.ndarray) -> np.ndarray:
    """Convert `spikes`, uint8 (y, x, read-out) of 0 and 1, to row-packed frames, uint8 (read-out, y, byte)."""
    rows, columns, length = spikes.shape
    packed = np.zeros((rows, -(-columns // 8), length), np.uint8)
    _pack_columns(np.require(spikes, requirements=["C", "W"]), packed)
    return packed.transpose(2, 0, 1)


@compile_cached(nogil=True)
def _pack_columns(spikes: np.ndarray, packed: np.ndarray) -> None:
    for y in range(len(spikes)):
        for x in range(spikes.shape[1]):
            source, target, bit = spikes[y, x], packed[y, x >> 3], np.uint8(1 << (x & 7))
            for t in range(len(source)):
                target[t] |= bit if source[t] else np.uint8(0)


@compile_cached(nogil=True)
def _transpose_bits(pixels: np.ndarray, frames: np.ndarray) -> None:
    planes, pixel_count = pixels.shape
    for plane in range(planes):
        source, target = pixels[plane].ctypes.data, frames[plane].ctypes.data
        for first in range(0, pixel_count - pixel_count % VECTOR_LENGTH, VECTOR_LENGTH):
            _split_vector(source + first, target + first // 8, pixel_count // 8)  # type: ignore[call-arg]
        frames[plane, :, (pixel_count - pixel_count % VECTOR_LENGTH) // 8 :] = 0
        for pixel in range(pixel_count - pixel_count % VECTOR_LENGTH, pixel_count):
            for bit in range(8):
                frames[plane, bit, pixel // 8] |= (pixels[plane, pixel] >> bit & 1) << pixel % 8


@intrinsic
def _split_vector(_: Any, source: Any, target: Any, step: Any) -> Any:
    """Gather bit `i` of the `VECTOR_LENGTH` bytes at address `source` into a word at address `target + i * step`.

    Processors do that in one instruction per word.
    """

    def generate_code(_: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target, step = arguments
        vector, word = ir.VectorType(ir.IntType(8), VECTOR_LENGTH), ir.IntType(VECTOR_LENGTH)
        values = builder.load(builder.inttoptr(source, vector.as_pointer()), typ=vector, align=1)
        for bit in range(8):
            fired = builder.icmp_unsigned("!=", builder.and_(values, vector([1 << bit] * VECTOR_LENGTH)), vector(None))
            address = builder.add(target, builder.mul(step, step.type(bit)))
            builder.store(builder.bitcast(fired, word), builder.inttoptr(address, word.as_pointer()), align=1)

    return numba.void(numba.int64, numba.int64, numba.int64), generate_code
