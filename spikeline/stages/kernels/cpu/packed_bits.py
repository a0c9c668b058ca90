"""Kernels on packed spikes: uint8 (read-out, y, byte), least significant bit first.

The kernels process one tile of bytes at a time, and keep one plane of 8-bit counters for each bit of a byte. Every
inner loop is then a vector operation within the L1 cache, and the spikes are never unpacked.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from spikeline.core.compile_cache import compile_cached
from spikeline.core.frame_layout import FrameLayout
from spikeline.core.range_set import ceil_div
from spikeline.core.series import MAX_STORED_INTERVAL
from spikeline.stages.kernels.cpu.interval_estimation import MAX_INTERVAL, estimate_masked_intervals
from spikeline.stages.runtime.threads import ParallelFor, parallel_for

TILE_BYTES = 1024
VECTOR_BYTES = 32
AGE_BITS = 5
SATURATED_AGE = 2**AGE_BITS - 1  # the age of a pixel that has not fired within this many read-outs

# Numba's type hints do not express that callers of an intrinsic omit its first argument.
intrinsic: Any = numba.extending.intrinsic
jit_kernel = compile_cached(nogil=True)


def decode_frames(data: np.ndarray, layout: FrameLayout) -> np.ndarray:
    """Convert a camera's raw frames to packed spikes: top row first, and each row starting on a byte boundary.

    Args:
        data: Raw frames, uint8 (read-out, byte).
        layout: Bit layout of one frame of `data`.

    Returns:
        Packed spikes, uint8 (read-out, y, byte). It is a view of `data` if `layout` needs no conversion.
    """
    shape = (len(data), layout.height, ceil_div(layout.width, 8))
    if not layout.bottom_up and not layout.msb_first and layout.records == 1 and layout.row_bits == 8 * shape[2]:
        return data.reshape(shape)
    bits = np.empty(shape, np.uint8)
    order_flags = layout.bottom_up, layout.msb_first
    parallel_for(
        _decode_kernel,
        len(data),
        _get_read_only_view(data),
        layout.width,
        layout.row_bits,
        layout.records,
        *order_flags,
        bits,
    )
    return bits


def count_spikes(bits: np.ndarray, starts: np.ndarray, stops: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Count each pixel's spikes in windows of at most 255 read-outs, and look up the counts in `tables`.

    Args:
        bits: Packed spikes, uint8 (read-out, y, byte).
        starts: Index in `bits` of each window's first read-out.
        stops: Index after each window's last read-out.
        tables: One value for each window and spike count, (window, count).

    Returns:
        Values of `tables`, (window, y, 8 * byte).
    """
    flat_bits = _get_read_only_view(bits.reshape(len(bits), -1))
    out = np.empty((len(starts), flat_bits.shape[1] * 8), tables.dtype)
    parallel_for(_count_kernel, len(starts), flat_bits, starts, stops, tables, out)
    return out.reshape(len(starts), bits.shape[1], -1)


def compute_intervals(
    bits: np.ndarray,
    indices: range,
    table: np.ndarray,
    parallel_loop: ParallelFor = parallel_for,
    width: int | None = None,
) -> np.ndarray:
    """Look up each pixel's interval (SSMT, eq. 2-4) in `table`. `estimate_interval` defines it near the ends.

    Args:
        bits: Packed spikes, uint8 (read-out, y, byte).
        indices: Indices into the first axis of `bits`.
        table: One value for each interval length. Longer intervals get its last value.
        parallel_loop: Selects the threads. Pass `openmp.parallel_for` between torch operations.
        width: Pixels in a row. By default, 8 for each byte.

    Returns:
        Values of `table`, (len(indices), y, width).
    """
    flat_bits, width = _get_read_only_view(bits.reshape(len(bits), -1)), width or 8 * bits.shape[2]
    if len(table) <= MAX_INTERVAL:
        table = np.pad(table, (0, MAX_INTERVAL + 1 - len(table)), "edge")
    valid_mask = np.tile(np.packbits(np.arange(8 * bits.shape[2]) < width, bitorder="little"), bits.shape[1])
    out = np.empty((len(indices), flat_bits.shape[1] * 8), table.dtype)
    parallel_loop(_intervals_kernel, flat_bits.shape[1], flat_bits, valid_mask, indices.start, indices.step, table, out)
    return out.reshape(len(indices), bits.shape[1], -1)[..., :width]


def _get_read_only_view(array: np.ndarray) -> np.ndarray:
    """Return a contiguous, read-only view. Numba compiles a kernel separately for writable and read-only arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@jit_kernel
def _decode_kernel(
    data: np.ndarray,
    width: int,
    row_bits: int,
    record_count: int,
    bottom_up: bool,
    msb_first: bool,
    bits: np.ndarray,
    readout_start: int,
    readout_stop: int,
) -> None:
    frame_bytes, record_pixels, record_bits = data.shape[1], width // record_count, row_bits // record_count
    # Copy each frame first: reading rows from last to first defeats the prefetcher, and shifted reads pass the end.
    frame = np.zeros(frame_bytes + 2, np.uint8)
    for t in range(readout_start, readout_stop):
        _copy_bytes(data[t], frame, msb_first)
        _copy_rows(frame, record_pixels, record_bits, record_count, bottom_up, bits[t])


@jit_kernel
def _copy_rows(
    frame: np.ndarray, record_pixels: int, record_bits: int, record_count: int, bottom_up: bool, rows: np.ndarray
) -> None:
    """Copy the pixels of each record of `frame` into `rows`, uint8 (y, byte), dropping the padding bits."""
    (height, row_bytes), out = rows.shape, rows.ravel()
    source_address, target_address, row_bits = frame.ctypes.data, out.ctypes.data, record_count * record_bits
    for record in range(record_count):
        # Bits of the record's first output byte that the previous record occupies, and unused bits of its last byte.
        occupied_bits, unused_bits = record * record_pixels & 7, -(record + 1) * record_pixels & 7
        head_pixels = -occupied_bits & 7  # pixels that go into the previous record's last byte
        byte_count = (record_pixels - head_pixels + 7) >> 3
        for y in range(height):
            source_bit = (height - 1 - y if bottom_up else y) * row_bits + record * record_bits
            target_byte = y * row_bytes + ((record * record_pixels + head_pixels) >> 3)
            if head_pixels:
                out[target_byte - 1] |= _read_shifted_byte(frame, source_bit >> 3, source_bit & 7) << occupied_bits
            source_byte, shift = (source_bit + head_pixels) >> 3, (source_bit + head_pixels) & 7
            if byte_count < VECTOR_BYTES:
                for j in range(byte_count):
                    out[target_byte + j] = _read_shifted_byte(frame, source_byte + j, shift)
            else:
                j = 0
                while j < byte_count - VECTOR_BYTES:
                    _copy_shifted_vector(source_address + source_byte + j, shift, target_address + target_byte + j)
                    j += VECTOR_BYTES
                _copy_shifted_vector(
                    source_address + source_byte + byte_count - VECTOR_BYTES,
                    shift,
                    target_address + target_byte + byte_count - VECTOR_BYTES,
                )
            if unused_bits:
                out[target_byte + byte_count - 1] &= 255 >> unused_bits


@intrinsic
def _copy_shifted_vector(typing_context: Any, source: Any, shift: Any, target: Any) -> Any:
    """Apply `_read_shifted_byte` to `VECTOR_BYTES` bytes, from the address `source` to the address `target`.

    The vector is explicit because rows are too short for LLVM to vectorize a loop over one.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, shift, target = arguments
        vector_type = ir.VectorType(ir.IntType(64), VECTOR_BYTES // 8)

        def load_vector(address: Any) -> Any:
            return builder.load(builder.inttoptr(address, vector_type.as_pointer()), typ=vector_type, align=1)

        def broadcast(scalar: Any) -> Any:
            first_lane = builder.insert_element(vector_type(None), scalar, ir.IntType(32)(0))
            return builder.shuffle_vector(
                first_lane, first_lane, ir.VectorType(ir.IntType(32), vector_type.count)(None)
            )

        low_bits = builder.lshr(load_vector(source), broadcast(shift))
        high_bits = builder.shl(
            load_vector(builder.add(source, source.type(1))), broadcast(builder.sub(shift.type(8), shift))
        )
        builder.store(builder.or_(low_bits, high_bits), builder.inttoptr(target, vector_type.as_pointer()), align=1)

    return numba.void(numba.int64, numba.int64, numba.int64), generate_code


@jit_kernel
def _read_shifted_byte(frame: np.ndarray, byte_index: int, shift: int) -> np.uint8:
    """Return the 8 bits of `frame` that start at bit `shift` of `byte_index`."""
    pair = np.uint16(frame[np.uintp(byte_index)] | frame[np.uintp(byte_index + 1)] << 8)
    return np.uint8(pair >> np.uint16(shift))


@jit_kernel
def _copy_bytes(source: np.ndarray, out: np.ndarray, reverse_bits: bool) -> None:
    """Copy `source` to `out`. With `reverse_bits`, reverse the bit order of each byte."""
    for j in range(len(source)):
        byte = source[j]
        if reverse_bits:
            byte = np.uint8(byte >> 4 | byte << 4)
            byte = np.uint8((byte & 0xCC) >> 2 | (byte & 0x33) << 2)
            byte = np.uint8((byte & 0xAA) >> 1 | (byte & 0x55) << 1)
        out[j] = byte


@jit_kernel
def _look_up_counters(counters: np.ndarray, tile_size: int, table: np.ndarray, out: np.ndarray) -> None:
    """Write `table[counter]` to `out` in pixel order. `counters` is (bit, byte), flattened."""
    for j in range(tile_size):
        for bit in range(8):
            out[np.uintp(8 * j + bit)] = table[counters[np.uintp(bit * TILE_BYTES + j)]]


@jit_kernel
def _count_kernel(
    bits: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    tables: np.ndarray,
    out: np.ndarray,
    window_start: int,
    window_stop: int,
) -> None:
    counters = np.empty(8 * TILE_BYTES, np.uint8)
    for window in range(window_start, window_stop):
        for tile_start in range(0, bits.shape[1], TILE_BYTES):
            tile_size = min(TILE_BYTES, bits.shape[1] - tile_start)
            counters[:] = 0
            for t in range(starts[window], stops[window]):
                row = bits[t, tile_start : tile_start + tile_size]
                for j in range(tile_size):
                    byte = row[j]
                    for bit in range(8):
                        counters[np.uintp(bit * TILE_BYTES + j)] += np.uint8((byte >> bit) & 1)
            _look_up_counters(counters, tile_size, tables[window], out[window, 8 * tile_start :])


@jit_kernel
def _advance_ages(
    bits: np.ndarray, tile_start: int, tile_size: int, start: int, stop: int, ages: np.ndarray, age_planes: np.ndarray
) -> None:
    """Update `ages` for the read-outs from `start` to `stop`, in either direction.

    A pixel's age is the number of read-outs since its last spike. Within a block of up to `SATURATED_AGE` read-outs it
    is computed on packed bits, with one plane of `age_planes` for each bit of the age.
    """
    direction = 1 if stop > start else -1
    while start != stop:
        block_length = min(abs(stop - start), SATURATED_AGE)
        age_planes[:] = 255
        for age in range(block_length - 1, -1, -1):
            row, start = bits[start, tile_start : tile_start + tile_size], start + direction
            for j in range(tile_size):
                byte = row[j]
                for bit_index in range(AGE_BITS):
                    index, age_bit = np.uintp(bit_index * TILE_BYTES + j), np.uint8(-(age >> bit_index & 1))
                    age_planes[index] ^= (age_planes[index] ^ age_bit) & byte
        for j in range(tile_size):
            for bit in range(8):
                index, block_age = np.uintp(bit * TILE_BYTES + j), np.uint8(0)
                for bit_index in range(AGE_BITS):
                    is_set = age_planes[np.uintp(bit_index * TILE_BYTES + j)] & np.uint8(1 << bit)
                    block_age = np.uint8(block_age | (np.uint8(1 << bit_index) if is_set else np.uint8(0)))
                increased_age = np.uint8(
                    min(ages[index], np.uint8(MAX_STORED_INTERVAL - block_length)) + np.uint8(block_length)
                )
                ages[index] = increased_age if block_age == SATURATED_AGE else block_age


@jit_kernel
def _find_context_limit(
    bits: np.ndarray, valid_mask: np.ndarray, tile_start: int, tile_size: int, t: int, direction: int
) -> int:
    """Return the first read-out from `t` in `direction` that cannot affect an age.

    The search ends when every valid pixel of the tile has fired, when ages saturate, or at an end of `bits`.
    """
    fired, limit = ~valid_mask[tile_start : tile_start + tile_size], t + direction * MAX_STORED_INTERVAL
    all_fired = np.uint8(0)
    while 0 <= t < len(bits) and t != limit and all_fired != 255:
        row, all_fired = bits[t, tile_start : tile_start + tile_size], np.uint8(255)
        for j in range(tile_size):
            fired[j] |= row[j]
            all_fired = np.uint8(all_fired & fired[j])
        t += direction
    return t


@jit_kernel
def _mask_saturated(counters: np.ndarray, valid_mask: np.ndarray, mask: np.ndarray) -> bool:
    """Set the bit in `mask` of each valid pixel whose counter is saturated, and return whether there is one."""
    union = np.uint8(0)
    for j in range(len(valid_mask)):
        byte = np.uint8(0)
        for bit in range(8):
            is_saturated = counters[np.uintp(bit * TILE_BYTES + j)] == np.uint8(MAX_STORED_INTERVAL)
            byte = np.uint8(byte | (np.uint8(1 << bit) if is_saturated else np.uint8(0)))
        mask[j] = np.uint8(byte & valid_mask[j])
        union = np.uint8(union | mask[j])
    return bool(union)


@jit_kernel
def _intervals_kernel(
    bits: np.ndarray,
    valid_mask: np.ndarray,
    first: int,
    step: int,
    table: np.ndarray,
    out: np.ndarray,
    byte_start: int,
    byte_stop: int,
) -> None:
    """Compute intervals in a backward pass to the next spike R and a forward pass from the previous spike L.

    Ages start saturated, so both long and truncated intervals are left to `estimate_masked_intervals`.
    """
    ages, age_planes = np.empty(8 * TILE_BYTES, np.uint8), np.empty(AGE_BITS * TILE_BYTES, np.uint8)
    intervals, masks = np.empty((len(out), 8 * TILE_BYTES), np.uint8), np.empty((len(out), TILE_BYTES), np.uint8)
    for tile_start in range(byte_start, byte_stop, TILE_BYTES):
        tile_size = min(TILE_BYTES, byte_stop - tile_start)
        ages[:] = MAX_STORED_INTERVAL
        t = _find_context_limit(bits, valid_mask, tile_start, tile_size, first + (len(out) - 1) * step, 1)
        for i in range(len(out) - 1, -1, -1):
            _advance_ages(bits, tile_start, tile_size, t - 1, first + i * step - 1, ages, age_planes)
            t, interval = first + i * step, intervals[i]
            for j in range(8 * TILE_BYTES):
                interval[j] = ages[j]  # R - t
        ages[:] = MAX_STORED_INTERVAL
        masks[:, tile_size:] = 0
        t, any_saturated = _find_context_limit(bits, valid_mask, tile_start, tile_size, first - 1, -1) + 1, False
        for i in range(len(out)):
            _advance_ages(bits, tile_start, tile_size, t, first + i * step, ages, age_planes)
            t, interval = first + i * step, intervals[i]
            for j in range(8 * TILE_BYTES):
                # The age is now t - 1 - L, so the sum is R - L.
                interval[j] = min(np.uint16(np.uint16(interval[j]) + ages[j] + 1), np.uint16(MAX_STORED_INTERVAL))
            _look_up_counters(interval, tile_size, table, out[i, 8 * tile_start :])
            any_saturated |= _mask_saturated(interval, valid_mask[tile_start : tile_start + tile_size], masks[i])
        if any_saturated:
            estimate_masked_intervals(bits, tile_start, masks.view(np.uint64), first, step, table, out)
