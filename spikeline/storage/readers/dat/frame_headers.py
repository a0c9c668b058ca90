"""Headers that some cameras write before each frame."""

from __future__ import annotations

import numpy as np

from spikeline.core.frame_layout import FrameLayout
from spikeline.storage.readers.concatenated_files import ConcatenatedFiles
from spikeline.storage.readers.dat.segments import FrameSegment

MARKER = b"\xf0\xf0\xf1\xf1"  # begins each header of the two-megapixel camera
MARKED_LAYOUT = FrameLayout(1080, 1920, 1080, bottom_up=False)
MARKED_HEADER_BYTES = 240
MIN_SAMPLE_FRAMES, SAMPLE_FRAMES = 6, 32
MAX_SAMPLE_BYTES = 2**23


def find_marked_frame(files: ConcatenatedFiles, start: int) -> int | None:
    """Return the byte offset of the two-megapixel camera's first header from `start`, or None if it has none."""
    stride = MARKED_HEADER_BYTES + MARKED_LAYOUT.frame_bytes
    if files.size - start < stride:
        return None
    data = files.read(start, stride + len(MARKER) - 1).tobytes()
    offset = -1
    for _ in range(16):  # spikes can equal the marker by chance
        if (offset := data.find(MARKER, offset + 1)) < 0:
            break
        later_offsets = range(start + offset + stride, files.size - len(MARKER) + 1, stride)[:2]
        is_single_frame = files.size - start == stride and not offset
        if (later_offsets or is_single_frame) and all(
            files.read(position, len(MARKER)).tobytes() == MARKER for position in later_offsets
        ):
            is_repetitive = data[offset + len(MARKER) :].startswith(MARKER)
            return None if is_repetitive else start + offset
    return None


class ConstantBytes:
    """The bytes that are equal in the first frames of a recording, as most bytes of a header are."""

    def __init__(self, segment: FrameSegment, frame_count: int = SAMPLE_FRAMES) -> None:
        """Compare up to `frame_count` frames from the start of `segment`."""
        frame_count = min(frame_count, max(MIN_SAMPLE_FRAMES, MAX_SAMPLE_BYTES // segment.stride))
        frames = segment.read(segment.readouts[:frame_count])
        self._is_constant = (frames == frames[0]).all(0) & (len(frames) >= MIN_SAMPLE_FRAMES)
        self._is_marker = self._is_constant & (frames[0] != 0) & (frames[0] != 255)  # not dark or saturated pixels

    def measure_header(self) -> int:
        """Return the length of the mostly constant bytes at the start of a frame, or 0 if they hold no marker."""
        length = int(np.r_[0, np.cumsum(self._is_constant - 0.5)].argmax())
        return length if self.has_marker(length) else 0

    def has_marker(self, length: int) -> bool:
        """Return whether the first `length` bytes are mostly constant, and not merely dark or saturated."""
        is_header = self._is_constant[:length].sum() > length / 2
        return bool(is_header and self._is_marker[:length].sum() >= min(2, length))

    def locate_header(self, length: int) -> list[int]:
        """Return the byte offsets at which a header of `length` bytes fits best, if it is mostly constant there."""
        totals = np.cumsum(np.r_[0, self._is_constant, self._is_constant[: length - 1]])
        counts = totals[length:] - totals[:-length]
        is_match = (counts >= counts.max() - length // 8) & (counts > length / 2)
        if is_match[0] and counts[0] == counts.max():
            return [0]
        return (
            [0] if is_match[0] and self.has_marker(1) else np.flatnonzero(is_match & (counts == counts.max())).tolist()
        )
