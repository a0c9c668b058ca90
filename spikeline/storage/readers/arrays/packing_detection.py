"""Detects arrays whose bytes each hold eight spikes, along time or along a row."""

from __future__ import annotations

import numpy as np

from spikeline.errors import InputError
from spikeline.parameters import format_parameter
from spikeline.storage.readers.arrays.base import ArrayHeader
from spikeline.storage.readers.dat.layout_statistics import MIN_Z_SCORE, SpikeCounts, measure_lag_score
from spikeline.storage.readers.options import ReaderOptions, format_insist_hint

PACKINGS = ("time-packed", "row-packed")
SAMPLE_BYTES = 2**19


def detect_packing(header: ArrayHeader, block: np.ndarray, options: ReaderOptions) -> str | None:
    """Return one of `PACKINGS`, or None for an array with one element per spike.

    Args:
        header: The array's header.
        block: Its first block, with three axes.
        options: The layout that the user specified, if any, which is checked against `block`.
    """
    if options.layout not in (None, *PACKINGS):
        return None
    if header.dtype != np.uint8 or header.reversed_axes:
        if options.layout:
            raise InputError(f"{header.display_name} is not uint8 in C order, as packed spikes are")
        return None
    if options.layout and options.insist:
        return options.layout
    detected = _detect_packed_axis(block)
    if options.layout and detected not in (None, options.layout):
        raise InputError(
            f"{header.display_name} does not look {options.layout}: "
            f"its bits show that it is {detected}. "
            f"Give {format_parameter('layout', detected)}, {format_insist_hint()}"
        )
    if options.layout and not _has_uniform_bit_rates(block):
        direction = "time" if options.layout == "time-packed" else "rows"
        raise InputError(
            f"{header.display_name} does not look packed along {direction}: "
            "some of its bits are set far more often than others, as in intervals or gray levels. "
            f"Leave {format_parameter('layout')} out, {format_insist_hint()}"
        )
    return options.layout or detected


def detect_bit_order(header: ArrayHeader, block: np.ndarray, packing: str, options: ReaderOptions) -> str:
    """Return "lsb" or "msb": the bit of a byte that holds the first read-out or pixel.

    Args:
        header: The array's header.
        block: Its first block, uint8 with three axes.
        packing: One of `PACKINGS`.
        options: The bit order that the user specified, if any, which is checked against `block`.
    """
    if options.insist:
        return options.bit_order or "lsb"
    sample = _limit_sample(block)
    if packing == "row-packed":
        detected = SpikeCounts(sample.ravel(), sample[0].size).bit_order
    else:
        detected = _detect_time_order(sample)
    if detected and options.bit_order not in (None, detected):
        raise InputError(
            f"{header.display_name} does not look like {options.bit_order}-first bits. "
            f"Give {format_parameter('bit_order', detected)}, {format_insist_hint()}"
        )
    if packing == "row-packed" and not (detected or options.bit_order):  # neither order is customary
        raise InputError(
            f"cannot tell the bit order of {header.display_name} from its content. "
            f"Give {format_parameter('bit_order', 'msb')} for the default of numpy.packbits, "
            f"or {format_parameter('bit_order', 'lsb')} for its bitorder='little'"
        )
    return options.bit_order or detected or "lsb"


def _limit_sample(block: np.ndarray) -> np.ndarray:
    return block[: max(2, SAMPLE_BYTES // block[0].size)]


def _detect_packed_axis(block: np.ndarray) -> str | None:
    if block.max() <= 1 or not np.any((block > 0) & (block < 255)) or not _has_uniform_bit_rates(block):
        return None
    sample = _limit_sample(block)
    bits = np.stack([sample & 1 << bit != 0 for bit in range(8)])
    pairs = (bits[bit : bit + 2].reshape(2, -1, block.shape[2]) for bit in range(7))
    if all(measure_lag_score(pair) > MIN_Z_SCORE / 2 for pair in pairs):
        return "time-packed"
    # Bytes that are packed along time can repeat every few planes too, so their first test must be clearly negative.
    within_bytes = measure_lag_score(bits.reshape(8, -1, block.shape[2]))
    between_planes = measure_lag_score(np.unpackbits(sample, axis=2).view(bool))
    return (
        "row-packed"
        if between_planes > MIN_Z_SCORE and within_bytes < min(MIN_Z_SCORE / 2, between_planes / 4)
        else None
    )


def _detect_time_order(sample: np.ndarray) -> str | None:
    """Return the bit order in which a byte's last read-out directly precedes the next byte's first, or None."""

    def measure_junction(last_bit: int, first_bit: int) -> float:
        pair = np.stack([sample[:-1] & 1 << last_bit != 0, sample[1:] & 1 << first_bit != 0])
        return measure_lag_score(pair.reshape(2, -1, sample.shape[2]))

    lsb, msb = measure_junction(7, 0), measure_junction(0, 7)
    if max(lsb, msb) < MIN_Z_SCORE or min(lsb, msb) > 0.7 * max(lsb, msb):
        return None
    return "lsb" if lsb > msb else "msb"


def _has_uniform_bit_rates(block: np.ndarray) -> bool:
    """Return whether all eight bits are set about equally often, as in spikes but not in intervals or gray levels."""
    counts = [np.count_nonzero(block & 1 << bit) for bit in range(8)]
    return bool(max(counts) - min(counts) <= max(counts) / 3 + MIN_Z_SCORE * max(counts) ** 0.5)
