"""Detects a Bayer mosaic in the spikes of a recording.

A mosaic modulates red minus blue onto two spatial frequencies: one alternates between columns, and the other between
rows. Their amplitudes are equal if green is on the antidiagonal of the pattern, and opposite if it is on the diagonal.
In a gray recording they are unrelated, so the sign of their product is random from one tile to the next.
"""

from __future__ import annotations

import numpy as np

from spikeline.core.bayer import BayerPattern
from spikeline.core.frame_layout import RawFrames
from spikeline.errors import InputError, ParameterError
from spikeline.parameters import format_parameter
from spikeline.storage.readers.base import Recording

SAMPLE_BYTES = 2**20  # of packed spikes that are counted
MIN_SAMPLE_LENGTH, MAX_SAMPLE_LENGTH = 48, 255  # read-outs; the counters have 8 bits
TILE_SIZE = 8  # pixels
MIN_Z_SCORE = 5.0  # of the tiles' products; a gray recording exceeds it with a probability below 1e-5
MIN_COLOR_DIFFERENCE = 0.05  # the RMS of red minus blue, relative to that of the rate
# Of the product to the mean square of the two amplitudes. It excludes a gray sensor whose odd columns or rows differ.
MIN_CORRELATION = 0.25


def check_not_mosaic(recording: Recording, readouts: range, subject: str = "it") -> None:
    """Raise `ParameterError` if a sample of `readouts` shows a mosaic. The message starts with `subject`."""
    try:
        counts = sample_spike_counts(recording, readouts)
    except InputError:
        return  # the task that reads these frames reports the error, after the frames before them are processed
    check_counts_not_mosaic(counts, subject)


def check_counts_not_mosaic(counts: np.ndarray, subject: str) -> None:
    """Raise `ParameterError` if the spike counts or rates `counts`, (y, x), show a mosaic."""
    if patterns := detect_patterns(counts):
        first, second = (format_parameter("bayer", pattern) for pattern in patterns)
        raise ParameterError(
            f"{subject} shows a color sensor's Bayer mosaic; give {first}, or {second} if that swaps red and blue, "
            f"or {format_parameter('bayer', 'none')} to read it as gray"
        )


def detect_patterns(counts: np.ndarray) -> tuple[BayerPattern, ...]:
    """Return the two patterns that fit the spike `counts`, (y, x), or none. Content cannot tell red from blue."""
    row_count, column_count = ((side - 2) // TILE_SIZE for side in counts.shape)
    if min(row_count, column_count) < 1:
        return ()
    # The filter [1, 2, 1] along one axis and [-1, 2, -1] along the other has no response to a gradient.
    values = counts[: row_count * TILE_SIZE + 2, : column_count * TILE_SIZE + 2].astype(np.float32)
    taps = np.convolve(np.ones(TILE_SIZE, np.float32), [1, 2, 1]).astype(np.float32)
    filters = np.stack([taps, taps * np.resize(np.array([1, -1], np.float32), len(taps))], 1)
    windows = np.lib.stride_tricks.sliding_window_view(values, (len(taps), len(taps)))[::TILE_SIZE, ::TILE_SIZE]
    (rate, column_amplitude), (row_amplitude, _) = np.moveaxis(filters.T @ windows @ filters, (0, 1), (2, 3))
    products = column_amplitude * row_amplitude
    total, power = abs(products.sum()), (column_amplitude**2 + row_amplitude**2).sum() / 2
    # The square root limits the weight of a few strongly colored tiles, or of hot pixels.
    votes = np.sign(products) * np.sqrt(abs(products))
    if (
        abs(votes.sum()) <= MIN_Z_SCORE * np.sqrt(abs(products).sum())
        or total <= MIN_CORRELATION * power
        or total <= (MIN_COLOR_DIFFERENCE / 4) ** 2 * (rate**2).sum()
    ):
        return ()
    return ("BGGR", "RGGB") if products.sum() > 0 else ("GBRG", "GRBG")


def sample_spike_counts(recording: Recording, readouts: range) -> np.ndarray:
    """Return uint8 (y, x): the spike counts in the middle of `readouts`, or of the part that is quick to read."""
    seekable = recording.seekable_readouts
    readouts = range(max(readouts.start, seekable.start), min(readouts.stop, seekable.stop)) or readouts
    length = min(max(SAMPLE_BYTES // recording.layout.frame_bytes, MIN_SAMPLE_LENGTH), MAX_SAMPLE_LENGTH)
    return count_raw_spikes(recording.read(readouts[max(0, len(readouts) - length) // 2 :][:length]))


def count_raw_spikes(raw: RawFrames) -> np.ndarray:
    """Return the upright spike counts of up to 255 frames, uint8 (y, x), without the start-up of a compiled kernel."""
    layout, counts = raw.layout, np.zeros(8 * raw.layout.frame_bytes, np.uint8)
    for frame in raw.data:
        counts += np.unpackbits(frame, bitorder="big" if layout.msb_first else "little")
    records = counts[: layout.height * layout.row_bits].reshape(layout.height, layout.records, -1)
    rows = records[..., : layout.width // layout.records].reshape(layout.height, layout.width)
    return rows[::-1] if layout.bottom_up else rows
