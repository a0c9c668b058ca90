"""Find the offset of untagged frames from their borders.

In a stream of frames, the last row is followed by the first, and the last column by the first. These two seams are
discontinuities of the image. If the frames are read from a wrong offset, the seams lie inside the image.
"""

from __future__ import annotations

import numpy as np

from spikeline.core.frame_layout import FrameLayout
from spikeline.storage.readers.dat.segments import FrameSegment

MIN_SIDE = 48  # pixels; a shorter seam cannot be distinguished from noise
GROUP_LENGTH = 8  # pixels along a seam that are summed, to reduce noise
GROUP_DEVIATION = 0.45  # standard deviation of `_compute_sharpness` on noise
MAX_WINDOW_BYTES = 2**23
CLEAR_SCORE = 6  # standard errors
EXPECTED_SCORE = 4.5  # suffices at the offset that the file's length suggests
PRESENT_SCORE = 3.5
BRIGHT_WINDOW, DIM_WINDOW = 24, 160  # frames whose spikes are counted


class SeamScores:
    """The evidence for a seam at each position of a frame, in standard errors."""

    def __init__(self, frames: np.ndarray, layout: FrameLayout) -> None:
        """Score up to 255 `frames`, uint8 (frame, byte), without headers."""
        self._layout = layout
        row_bits, frame_bytes = layout.row_bits, frames.shape[1]
        self._row_scores = self._offset_scores = np.zeros(frame_bytes)  # by byte offset
        self._column_scores = np.zeros(row_bits)  # by bit of a row
        if min(layout.width, layout.height) < MIN_SIDE or frame_bytes != layout.frame_bytes:
            return
        bits = np.unpackbits(frames, axis=1, bitorder="big" if layout.msb_first else "little")
        counts = bits.sum(0, np.uint8).astype(np.float32)
        ones = np.ones(GROUP_LENGTH, np.float32)

        sums = [np.roll(counts, row * row_bits).reshape(-1, GROUP_LENGTH) @ ones for row in (-1, 0, 1, 2)]
        sharpness = _compute_sharpness(*abs(np.diff(sums, axis=0)))
        row_bytes = row_bits // GROUP_LENGTH
        totals = np.cumsum(np.r_[0, sharpness, sharpness[: row_bytes - 1]], dtype=np.float64)
        self._row_scores = _standardize(totals[row_bytes:] - totals[:-row_bytes], row_bytes)

        group_count = layout.height // GROUP_LENGTH
        steps = (counts - np.roll(counts, 1))[: group_count * GROUP_LENGTH * row_bits]
        steps = abs(ones @ steps.reshape(group_count, GROUP_LENGTH, row_bits))
        sharpness = _compute_sharpness(np.roll(steps, 1, 1), steps, np.roll(steps, -1, 1))
        scores = _standardize(sharpness.sum(0), group_count)
        self._column_scores = np.minimum(scores, np.roll(scores, -layout.width))  # padding has a seam on either side
        self._offset_scores = self._row_scores + self._column_scores[np.arange(frame_bytes) * 8 % row_bits]

    @property
    def is_visible(self) -> bool:
        """Whether there is a clear row seam and a clear column seam."""
        return bool(min(self._row_scores.max(), self._column_scores.max()) > CLEAR_SCORE)

    @property
    def is_aligned(self) -> bool:
        """Whether both seams are clear at offset 0, and no other offset has more distinct ones."""
        are_clear = min(self._row_scores[0], self._column_scores[0]) > CLEAR_SCORE
        return bool(are_clear and self._offset_scores.argmax() == 0)

    def supports(self, offset: int) -> bool:
        """Return whether the seams are more distinct at byte `offset` than at offset 0."""
        return bool(self._offset_scores[offset] - self._offset_scores[0] > PRESENT_SCORE)

    def contradicts(self, offset: int) -> bool:
        """Return whether the seams are clearly more distinct at offset 0 than at byte `offset`."""
        return bool(self._offset_scores[0] - self._offset_scores[offset] > CLEAR_SCORE)

    def find_offsets(self, expected_offset: int = 0) -> list[int]:
        """Return the byte offsets at which frames may begin, the best first, or [] unless 0 is ruled out.

        Args:
            expected_offset: The offset that the file's length suggests, which needs less evidence.
        """
        scores, row_bits = self._offset_scores, self._layout.row_bits
        best = int(scores.argmax())
        is_expected = scores[expected_offset] > scores[best] - PRESENT_SCORE
        best = expected_offset if is_expected else best
        components = ((self._row_scores, best, row_bits // 8), (self._column_scores, best * 8 % row_bits, 1))
        displaced_seams = [
            _is_unique(values, index, radius)
            for values, index, radius in components
            if values[index] > (EXPECTED_SCORE if is_expected else CLEAR_SCORE)
            and values[0] < min(PRESENT_SCORE, values[index] / 3)
        ]
        if is_expected:
            return [best] if displaced_seams else []
        has_both_seams = all(values[index] > PRESENT_SCORE for values, index, _ in components)
        if not has_both_seams or not (len(displaced_seams) == 2 or any(displaced_seams)):
            return []
        order = np.argsort(-scores)[:4]
        return [int(offset) for offset in order if scores[offset] > scores[best] - PRESENT_SCORE / 2]


def find_start_offsets(segment: FrameSegment, layout: FrameLayout, expected_offset: int) -> list[int]:
    """Return the byte offsets at which a segment's frames may begin, or [] unless 0 is ruled out.

    Two windows of frames must agree, because a frame's seams do not move and a scene's edges may.

    Args:
        segment: Frames without headers.
        layout: Their layout.
        expected_offset: The offset that the file's length suggests.
    """
    readouts = segment.readouts
    short_length, long_length = (max(1, min(length, len(readouts) // 2)) for length in (BRIGHT_WINDOW, DIM_WINDOW))
    long_length = min(long_length, max(short_length, MAX_WINDOW_BYTES // segment.stride))
    middle = max(0, len(readouts) // 2 - long_length)  # the start may be dark
    for index, length in dict.fromkeys([(0, short_length), (0, long_length), (middle, long_length)]):
        seams = SeamScores(segment.read(readouts[index:][:length]), layout)
        if offsets := seams.find_offsets(expected_offset):
            later_seams = SeamScores(segment.read(readouts[index:][: 2 * length][-length:]), layout)
            return offsets if later_seams.supports(offsets[0]) else []
        if seams.is_visible:
            break
    return []


def _compute_sharpness(before: np.ndarray, step: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return how far each absolute difference `step` exceeds its two neighbors, from -1 to 1."""
    neighbors = np.maximum(before, after)
    return (step - neighbors) / (step + neighbors + 1)


def _standardize(totals: np.ndarray, term_count: int) -> np.ndarray:
    return (totals - np.median(totals[:: len(totals) // 512 + 1])) / (GROUP_DEVIATION * term_count**0.5)


def _is_unique(scores: np.ndarray, index: int, radius: int) -> bool:
    """Return whether the peak at `index` has no rival beyond `radius`: an object has two edges, a frame one seam."""
    others = np.roll(scores, -index)[radius : len(scores) - radius + 1]
    return bool(others.max() < 0.6 * scores[index])
