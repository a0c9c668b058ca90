"""Intervals that 8-bit counters cannot measure: those of 255 read-outs or more, and those that an end truncates.

The interval at read-out `t` depends only on a window: the `INTERVAL_CONTEXT` read-outs before `t` and as many from `t`
on, clipped to the recording. `estimate_interval` is the definition. `kernels/torch_intervals.py` and
`kernels/cuda/intervals.py` compute the same integers.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from spikeline.core.compile_cache import compile_cached

INTERVAL_CONTEXT = 1024  # read-outs: intervals up to this length, or rates down to 0.001, are measured exactly
MAX_INTERVAL = 2**14 - 1  # of a pixel with no spike in the window; finite, so that stages can divide by a rate
NO_SPIKE = 2**30  # an index outside every window, with either sign
WORD_BITS = 64

jit_kernel = compile_cached(nogil=True)


@jit_kernel
def estimate_interval(start: int, stop: int, second_before: int, before: int, after: int, second_after: int) -> int:
    """Return the length of the interval between the spikes `before` and `after`, from the window `start:stop` alone.

    If one of them is outside the window, the result is the adjacent complete interval, or the observed part if that
    is longer. A single spike splits the window into parts `a >= b`, and the result is `2 a**2 / (a + b)`: averaged
    over the spike's phase, that makes 1 / interval an unbiased estimate of any constant rate.

    Args:
        start: Index of the window's first read-out.
        stop: Index after its last read-out.
        second_before: Index of the spike that precedes `before`.
        before: Index of the last spike before the read-out.
        after: Index of the first spike at or after the read-out.
        second_after: Index of the spike that follows `after`.

    Returns:
        Read-outs, from 1 to `MAX_INTERVAL`.
    """
    observed = min(after, stop) - max(before, start - 1)
    if before >= start and after < stop:
        return observed
    if before < start and after >= stop:
        return MAX_INTERVAL
    if second_before >= start:
        return max(observed, before - second_before)
    if second_after < stop:
        return max(observed, second_after - after)
    window_length = stop - start + 1
    longer_part = max(observed, window_length - observed)
    return 2 * longer_part * longer_part // window_length


@jit_kernel
def estimate_masked_intervals(
    bits: np.ndarray, first_byte: int, masks: np.ndarray, first: int, step: int, table: np.ndarray, out: np.ndarray
) -> None:
    """Write `table[estimate_interval(...)]` to `out` for the pixels that `masks` selects.

    The cost is proportional to the number of 64-pixel words with a selected pixel, so a dead pixel costs little.

    Args:
        bits: Packed spikes, uint8 (read-out, byte).
        first_byte: Index of the byte of `bits` that corresponds to the first word of `masks`.
        masks: uint64 (output, word), one bit for each pixel.
        first: Index in `bits` of the first output's read-out.
        step: Read-outs between outputs.
        table: `MAX_INTERVAL + 1` values.
        out: The destination, (output, pixel), with the dtype of `table`.
    """
    spike_times = np.empty((WORD_BITS, len(bits) + 4), np.int32)
    spike_counts = np.empty(WORD_BITS, np.int64)
    for word in range(masks.shape[1]):
        byte_index, run_stop = first_byte + 8 * word, 0
        while run_stop < len(masks):
            run_start, mask = run_stop, np.uint64(0)
            while run_stop < len(masks) and masks[run_stop, word]:
                mask |= masks[run_stop, word]
                run_stop += 1
            if mask:
                _list_spikes(
                    bits,
                    byte_index,
                    mask,
                    first + run_start * step,
                    first + (run_stop - 1) * step,
                    spike_times,
                    spike_counts,
                )
            while mask:
                bit: int = _count_trailing_zeros(mask)  # type: ignore[call-arg]
                mask &= mask - np.uint64(1)
                pixel_times, index = spike_times[bit], 2
                for output_index in range(run_start, run_stop):
                    t = first + output_index * step
                    while pixel_times[index] < t:
                        index += 1
                    start, stop = max(t - INTERVAL_CONTEXT, 0), min(t + INTERVAL_CONTEXT, len(bits))
                    length = estimate_interval(
                        start,
                        stop,
                        pixel_times[index - 2],
                        pixel_times[index - 1],
                        pixel_times[index],
                        pixel_times[index + 1],
                    )
                    out[output_index, 8 * byte_index + bit] = table[length]
            run_stop += 1


@jit_kernel
def _list_spikes(
    bits: np.ndarray,
    byte_index: int,
    mask: np.uint64,
    first: int,
    last: int,
    spike_times: np.ndarray,
    spike_counts: np.ndarray,
) -> None:
    """Fill `spike_times[bit]` with the spikes that read-outs `first` to `last` depend on, between sentinel pairs."""
    start = _find_search_limit(bits, byte_index, mask, first - 1, max(first - INTERVAL_CONTEXT, 0) - 1, -1) + 1
    stop = _find_search_limit(bits, byte_index, mask, last, min(last + INTERVAL_CONTEXT, len(bits)), 1)
    for bit in range(WORD_BITS):
        spike_times[bit, 0] = spike_times[bit, 1] = -NO_SPIKE
        spike_counts[bit] = 2
    for t in range(start, stop):
        fired = _load_word(bits, t, byte_index) & mask
        while fired:
            bit = _count_trailing_zeros(fired)  # type: ignore[call-arg]
            fired &= fired - np.uint64(1)
            spike_times[bit, spike_counts[bit]] = t
            spike_counts[bit] += 1
    for bit in range(WORD_BITS):
        spike_times[bit, spike_counts[bit]] = spike_times[bit, spike_counts[bit] + 1] = NO_SPIKE


@jit_kernel
def _find_search_limit(bits: np.ndarray, byte_index: int, mask: np.uint64, start: int, stop: int, step: int) -> int:
    """Return the first index of `range(start, stop, step)` that follows two spikes of every pixel, or else `stop`."""
    fired_once = fired_twice = np.uint64(0)
    while start != stop and fired_twice != mask:
        fired = _load_word(bits, start, byte_index) & mask
        fired_twice |= fired_once & fired
        fired_once |= fired
        start += step
    return start


@jit_kernel
def _load_word(bits: np.ndarray, t: int, byte_index: int) -> np.uint64:
    """Return `bits[t, byte_index : byte_index + 8]` as a little-endian integer."""
    word = np.uint64(0)
    if byte_index + 8 <= bits.shape[1]:  # with a constant trip count, LLVM emits a single load
        for offset in range(8):
            word |= np.uint64(bits[np.uintp(t), np.uintp(byte_index) + np.uintp(offset)]) << np.uint64(8 * offset)
    else:
        for offset in range(bits.shape[1] - byte_index):
            word |= np.uint64(bits[t, byte_index + offset]) << np.uint64(8 * offset)
    return word


@intrinsic
def _count_trailing_zeros(typing_context: Any, word: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return numba.int64(numba.uint64), generate_code
