"""The tags of a PCIe capture. Each 64-byte record ends in its line (1-500) and its channel (0-3)."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from spikeline.core.frame_layout import PCIE_LAYOUT
from spikeline.storage.readers.concatenated_files import ConcatenatedFiles
from spikeline.storage.readers.dat.segments import DataGap, FrameSegment

RECORD_BYTES = 64
LINE_COUNT = 500
FIRST_TAG, LAST_TAG = LINE_COUNT, LINE_COUNT | 3 << 10  # of a frame
SEARCH_FRAME_COUNT = 4  # frame lengths that are searched at a time for an intact frame
MAX_SEARCH_COUNT = 64  # after a loss
SAMPLE_COUNT = 8  # frames whose tags are checked when a capture is opened


def find_intact_frame(files: ConcatenatedFiles, start: int) -> int | None:
    """Return the byte offset of the first intact frame within `SEARCH_FRAME_COUNT` frames of `start`, or None."""
    frame_bytes = PCIE_LAYOUT.frame_bytes
    data = files.read(start, SEARCH_FRAME_COUNT * frame_bytes)
    offset_count = max(0, len(data) - frame_bytes + 1)
    first_bytes, last_bytes = data[RECORD_BYTES - 1 :][:offset_count], data[frame_bytes - 1 :]
    offsets = np.flatnonzero((first_bytes == FIRST_TAG >> 4) & (last_bytes == LAST_TAG >> 4))
    for offset in offsets[:256].tolist():  # bounds the time on repetitive data
        frame = data[offset : offset + frame_bytes]
        lines = _extract_tags(frame.reshape(-1, RECORD_BYTES)) & 1023
        if not find_corrupt_frames(frame[None]).size and np.mean((lines >= 1) & (lines <= LINE_COUNT)) >= 0.9:
            return start + offset
    return None


def find_corrupt_frames(frames: np.ndarray) -> np.ndarray:
    """Return the indices of the frames, uint8 (frame, byte), whose first or last tag is wrong."""
    return np.flatnonzero((_extract_tags(frames[:, :RECORD_BYTES]) != FIRST_TAG) | (_extract_tags(frames) != LAST_TAG))


def find_loss(segment: FrameSegment) -> DataGap | None:
    """Find by bisection the first loss that misaligns one of `SAMPLE_COUNT` evenly spaced frames of `segment`."""

    def is_corrupt(readout: int) -> bool:
        return bool(find_corrupt_frames(segment.read(range(readout, readout + 1))).size)

    start = segment.readouts.start
    for stop in segment.sample_readouts(SAMPLE_COUNT):
        if is_corrupt(stop):
            readout = start + bisect_left(range(start, stop), True, key=is_corrupt)
            return segment.create_loss(readout, _find_next_frame(segment, readout))
        start = stop
    return None


def _find_next_frame(segment: FrameSegment, readout: int) -> int | None:
    """Return the byte offset of the first intact frame after the corrupt frame `readout`, or None."""
    files = segment.files
    starts = range(segment.get_offset(readout) + 1, files.size, (SEARCH_FRAME_COUNT - 1) * PCIE_LAYOUT.frame_bytes)
    offset = next(filter(None, (find_intact_frame(files, start) for start in starts[:MAX_SEARCH_COUNT])), None)
    if offset and offset >= 2 and (offset - segment.offset) % RECORD_BYTES:  # the loss may end inside its first record
        follows_frame = _extract_tags(files.read(offset - 2, 2)[None])[0] == LAST_TAG
        return offset if follows_frame else offset + PCIE_LAYOUT.frame_bytes
    return offset


def _extract_tags(rows: np.ndarray) -> np.ndarray:
    """Return the 12-bit tag at the end of each of `rows`, uint8 (row, byte), as uint16 (row,)."""
    return rows[:, -1].astype(np.uint16) << 4 | rows[:, -2] >> 4
