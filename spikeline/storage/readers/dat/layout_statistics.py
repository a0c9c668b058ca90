"""Statistics of a sample of a `.dat` file that indicate its layout. The sample need not start at a frame.

Two properties distinguish spikes from other bits. A pixel that has just fired has no charge left (the refractory
effect), so the autocorrelation has a trough at a lag of one frame: this gives the frame length. Neighboring pixels
receive nearly the same light: this gives the row length and the bit order.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spikeline.core.frame_layout import DEFAULT_LAYOUT, PADDED_LAYOUT

MIN_Z_SCORE = 8  # standard errors
LAG_SAMPLE_BYTES, MAX_LAG_SAMPLE_BYTES = 2**18, 2**21  # the second is tried if the first shows no frame length
MIN_LAG_SAMPLE_BYTES = 2**15  # suffice for the usual cameras, unless the scene is dim
MIN_FRAME_BYTES = 16
MIN_ROW_BITS = 40
PEAK_TOLERANCE = 0.9
WINDOW_LENGTHS = (4, 24, 255)  # frames: short for fast motion, long for dim light

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
# Alternating signs cancel the scene, which is smooth, and keep each pixel's refractory effect.
_ALTERNATING_BIT_SUMS = (_BITS @ np.resize([1, -1], 8)).astype(np.float32)


def compute_z_score(terms: np.ndarray) -> float:
    """Return the sum of `terms` in standard errors. The terms set the scale, so isolated spikes score low."""
    flat = terms.ravel()
    return float(flat.sum() / np.sqrt(max(flat @ flat, 1)))


def measure_lag_score(spikes: np.ndarray) -> float:
    """Return the evidence that the first axis of `spikes`, bool with three axes, is time, in standard errors.

    Along time, a spike is followed by a spike of a neighboring pixel more often than by one of the same pixel.
    """
    current, same_pixel = spikes[:-1, 1:-1], spikes[1:, 1:-1]

    def score_neighbor(neighbor: np.ndarray) -> float:
        differing = current & (same_pixel ^ neighbor)
        total = int(np.count_nonzero(differing))
        return float((2 * np.count_nonzero(differing & neighbor) - total) / max(total, 1) ** 0.5)

    return min(score_neighbor(spikes[1:, :-2]), score_neighbor(spikes[1:, 2:]))


def detect_frame_bytes(data: np.ndarray) -> int | None:
    """Return the frame length in bytes, at most half the length of the uint8 `data`, or None if it is not evident."""
    if (length := _find_refractory_lag(data[:MIN_LAG_SAMPLE_BYTES])) in (
        DEFAULT_LAYOUT.frame_bytes,
        PADDED_LAYOUT.frame_bytes,
    ):
        return length
    length = _find_refractory_lag(data[:LAG_SAMPLE_BYTES])
    return length or (_find_refractory_lag(data[:MAX_LAG_SAMPLE_BYTES]) if len(data) > LAG_SAMPLE_BYTES else None)


def _find_refractory_lag(data: np.ndarray) -> int | None:
    signal = _ALTERNATING_BIT_SUMS[data]
    max_lag = len(signal) // 2
    if max_lag < 8 * MIN_FRAME_BYTES:
        return None
    fft_length = 3 << (len(signal) - 1).bit_length() - 1
    spectrum = np.fft.rfft(signal - signal.mean(), fft_length)
    lags = np.arange(MIN_FRAME_BYTES, max_lag + 1)
    autocorrelation = np.fft.irfft(spectrum * spectrum.conj(), fft_length)[lags]
    # Normalize by the neighboring lags, because a striped scene has a negative autocorrelation at many lags.
    local_power = np.convolve(
        np.square(autocorrelation), np.r_[np.ones(16), 0, np.ones(16)].astype(np.float32) / 32, "same"
    )
    trough_scores = -autocorrelation / np.sqrt(
        local_power.clip(max(np.square(autocorrelation).mean() / 4, np.median(local_power), 9))
    )
    if trough_scores.max() < MIN_Z_SCORE:
        return None
    # Use the first trough: a dim pixel is still refractory two or three read-outs later. Then use its minimum,
    # because neighbors that fire together add troughs at nearby lags.
    first = int(np.argmax(trough_scores > max(trough_scores.max() / 3, 0.75 * MIN_Z_SCORE)))
    return int(lags[first + np.argmin(autocorrelation[first : first + lags[first] // 2])])


@dataclass(frozen=True)
class RowCorrelation:
    """The correlation between the detail (high-pass filtered spike counts) of adjacent rows."""

    correlation: float
    z_score: float  # in standard errors
    pixel_count: int

    @property
    def is_significant(self) -> bool:
        return self.z_score > MIN_Z_SCORE

    def exceeds(self, other: RowCorrelation, factor: float) -> bool:
        """Return whether this correlation is significantly greater than `other`, and over `factor` times as large."""
        error = (1 / self.pixel_count + 1 / other.pixel_count) ** 0.5
        margin = self.correlation - other.correlation
        return (
            self.is_significant and margin > MIN_Z_SCORE / 2 * error and self.correlation > factor * other.correlation
        )


class SpikeCounts:
    """The spike count at each bit of a frame, over several windows of frames, for a candidate frame length."""

    def __init__(self, data: np.ndarray, frame_bytes: int) -> None:
        """Count the spikes in the uint8 `data`, divided into frames of `frame_bytes`."""
        frames = data[: len(data) // frame_bytes * frame_bytes].reshape(-1, frame_bytes)[: WINDOW_LENGTHS[-1]]
        bits = np.unpackbits(frames, bitorder="little").reshape(-1, frame_bytes, 8)
        windows = {min(window, len(bits)) for window in WINDOW_LENGTHS}
        window_counts = (bits[:window].sum(0, np.uint8).astype(np.float32) for window in windows)
        self._windows = [counts for counts in window_counts if not _is_striped(counts)]

    @cached_property
    def bit_order(self) -> str | None:
        """ "lsb" or "msb" for the bit of a byte that holds the first pixel, or None if it is not evident."""
        score = max(map(_score_lsb_order, self._windows), key=abs, default=0)
        return "lsb" if score > 1 else "msb" if score < -1 else None

    @cached_property
    def _details(self) -> list[np.ndarray]:
        step = -1 if self.bit_order == "msb" else 1
        return [np.diff(counts[:, ::step], axis=0).ravel() for counts in self._windows]

    def has_peak_at(self, row_bits: int) -> bool:
        """Return whether the detail correlates better at a distance of `row_bits` than at any other row length."""
        for detail in self._details:
            fft_length = 2 << len(detail).bit_length()
            correlation = np.fft.irfft(abs(np.fft.rfft(detail, fft_length)) ** 2, fft_length)
            if correlation[row_bits] >= PEAK_TOLERANCE * correlation[MIN_ROW_BITS : 8 * row_bits].max():
                return True
        return False

    def compute_row_correlation(self, row_bits: int) -> RowCorrelation:
        """Return the correlation for rows of `row_bits`, from the window in which it is strongest."""

        def correlate_rows(detail: np.ndarray) -> RowCorrelation:
            products = detail[:-row_bits] * detail[row_bits:]
            correlation = float(products.sum() / max(detail @ detail, 1))
            return RowCorrelation(correlation, compute_z_score(products), max(len(products), 1))

        return max(
            map(correlate_rows, self._details),
            key=lambda result: (result.is_significant, result.correlation),
            default=RowCorrelation(0, 0, 1),
        )


def _is_striped(counts: np.ndarray) -> bool:
    """Return whether `counts` are periodic along a row. Such a pattern fits many layouts and either bit order."""
    detail = np.diff(counts, axis=0).ravel()
    return any(detail[:-lag] @ detail[lag:] > 0.5 * (detail @ detail) for lag in range(12, 36))


def _score_lsb_order(counts: np.ndarray) -> float:
    """Return a score that is above 1 for LSB-first bits, and below -1 for MSB-first bits.

    Two tests must agree, because fine stripes can mislead either.
    """
    # Where two bytes meet, the pixels are 1 apart in the correct order, and 15 apart in the wrong one.
    before, after = counts[:-1], counts[1:]
    seams = compute_z_score(abs(before[:, 0] - after[:, 7]) - abs(before[:, 7] - after[:, 0]))
    # In the correct order, the slope within a byte follows the slope from the byte before to the one after.
    slope, level = np.stack([np.arange(8) - 3.5, np.ones(8)]).astype(np.float32) @ counts.T
    slopes = compute_z_score(slope[1:-1] * (level[2:] - level[:-2]))
    return min(seams / 2, slopes / 5, key=abs) if seams * slopes > 0 else 0
