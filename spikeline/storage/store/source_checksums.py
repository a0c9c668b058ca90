"""CRC-32 checksums of the raw frames that a run has read, so that a later change to the source can be detected."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from isal import isal_zlib

from spikeline.core.frame_layout import RawFrames
from spikeline.storage.readers.base import Recording, RecordingGapError

READ_BYTES = 2**25  # per read, when a checksum is recomputed


@dataclass(frozen=True, order=True)
class SourceChecksum:
    """The CRC-32 of the raw frames from read-out `start` up to `stop`."""

    start: int
    stop: int
    crc32: int


def compute_source_checksum(frames: RawFrames, readouts: range) -> SourceChecksum:
    """Return the checksum of `readouts`, which `frames` must include."""
    data = frames.between(readouts[0], readouts[-1]).data
    return SourceChecksum(readouts.start, readouts.stop, isal_zlib.crc32(data.ravel().data))


def merge_source_checksums(checksums: Iterable[SourceChecksum], frame_bytes: int) -> tuple[SourceChecksum, ...]:
    """Combine the checksums of adjacent ranges of frames that have `frame_bytes` bytes each."""
    merged: list[SourceChecksum] = []
    for checksum in sorted(checksums):
        if merged and merged[-1].stop == checksum.start:
            byte_count = (checksum.stop - checksum.start) * frame_bytes
            crc32 = isal_zlib.crc32_combine(merged[-1].crc32, checksum.crc32, byte_count)
            merged[-1] = SourceChecksum(merged[-1].start, checksum.stop, crc32)
        else:
            merged.append(checksum)
    return tuple(merged)


class SourceVerifier:
    """Compares checksums with the frames that a recording has now. It remembers the results.

    Attributes:
        recording: The recording.
    """

    def __init__(self, recording: Recording, verified: Iterable[SourceChecksum] = ()) -> None:
        """`verified` are checksums that are known to match, and so are not computed again."""
        self.recording = recording
        self._results = dict.fromkeys(verified, True)

    def matches(self, checksums: Collection[SourceChecksum]) -> bool:
        """Return whether the frames of all `checksums` are unchanged. Where ranges overlap, they are read once."""
        unknown = {checksum for checksum in checksums if checksum not in self._results}
        bounds = sorted({bound for checksum in unknown for bound in (checksum.start, checksum.stop)})
        if bounds and (bounds[0] < self.recording.readouts.start or bounds[-1] > self.recording.readouts.stop):
            return False
        compute_checksum = cache(self._compute_checksum)
        for checksum in sorted(unknown):
            spans = pairwise(bounds[bisect_left(bounds, checksum.start) : bisect_right(bounds, checksum.stop)])
            try:
                parts = [compute_checksum(start, stop) for start, stop in spans]
            except RecordingGapError:
                parts = []
            self._results[checksum] = merge_source_checksums(parts, self.recording.layout.frame_bytes) == (checksum,)
        return all(self._results[checksum] for checksum in checksums)

    def _compute_checksum(self, start: int, stop: int) -> SourceChecksum:
        readouts, crc32 = range(start, stop), 0
        step = max(1, READ_BYTES // self.recording.layout.frame_bytes)
        for offset in range(0, len(readouts), step):
            crc32 = isal_zlib.crc32(self.recording.read(readouts[offset : offset + step]).data.ravel().data, crc32)
        return SourceChecksum(start, stop, crc32)
