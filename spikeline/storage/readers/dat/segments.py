"""The intact segments of a packed recording, and the losses between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from spikeline.core.range_set import ceil_div
from spikeline.parameters import format_parameter
from spikeline.storage.readers.base import RecordingGapError
from spikeline.storage.readers.concatenated_files import ConcatenatedFiles

MAX_LOSS_COUNT = 64  # located when a recording is opened; the read-outs after the last are unusable


@dataclass(frozen=True)
class DataGap:
    """Bytes that are missing from a recording."""

    readouts: range  # unusable
    byte_range: range  # of the file; the loss is inside it
    next_offset: int | None  # of the frame `readouts.stop`, or None if no later frame is known to be aligned

    def describe(self, files: ConcatenatedFiles) -> str:
        """Return a message with the position of the loss, and the options that avoid it."""
        first, stop = self.readouts.start, self.readouts.stop
        unusable = f"read-out {first} is" if stop == first + 1 else f"read-outs {first} to {stop - 1} are"
        remedies = [f"{format_parameter('stop', first)} to end before the gap"] if first else []
        remedies += [f"{format_parameter('start', stop)} to begin after the gap"] if self.next_offset else []
        return (
            f"{files} has lost data between byte offsets {self.byte_range.start} and {self.byte_range.stop}, "
            f"so {unusable} unusable{'. Give ' * bool(remedies)}{', or '.join(remedies)}"
        )

    def create_error(self, files: ConcatenatedFiles) -> RecordingGapError:
        """Return the error for a read that includes `readouts`."""
        return RecordingGapError(self.describe(files), self.readouts)


@dataclass(frozen=True)
class FrameSegment:
    """Consecutive frames at a constant stride."""

    files: ConcatenatedFiles
    readouts: range
    offset: int  # of the first frame, in bytes
    stride: int  # bytes of a frame, with its header

    @staticmethod
    def from_offset(files: ConcatenatedFiles, offset: int, stride: int, first_readout: int = 0) -> FrameSegment:
        """Return the segment of all whole frames from byte `offset` to the end of `files`."""
        return FrameSegment(
            files, range(first_readout, first_readout + (files.size - offset) // stride), offset, stride
        )

    def get_offset(self, readout: int) -> int:
        """Return the byte offset of a frame."""
        return self.offset + (readout - self.readouts.start) * self.stride

    def intersect_readouts(self, start: int, stop: int) -> range:
        """Return the part of `range(start, stop)` that is inside this segment."""
        return range(max(start, self.readouts.start), min(stop, self.readouts.stop))

    def sample_readouts(self, count: int) -> list[int]:
        """Return up to `count` evenly spaced read-outs in ascending order, ending with the last."""
        return sorted({self.readouts[(len(self.readouts) - 1) * step // count] for step in range(1, count + 1)})

    def read(self, readouts: range) -> np.ndarray:
        """Return frames with their headers, uint8 (read-out, byte)."""
        return self.files.read(self.get_offset(readouts.start), len(readouts) * self.stride).reshape(-1, self.stride)

    def create_loss(self, readout: int, next_offset: int | None) -> DataGap:
        """Return the loss from frame `readout` to byte `next_offset`, numbered as if under one frame was lost."""
        start = self.get_offset(readout)
        if next_offset is None or next_offset + self.stride > self.files.size:
            return DataGap(range(readout, self.readouts.stop), range(start, next_offset or self.files.size), None)
        stop = readout + ceil_div(next_offset - start, self.stride)
        return DataGap(range(readout, stop), range(start, next_offset), next_offset)

    def extend_to_end(self, loss: DataGap) -> DataGap:
        """Return `loss` with all later read-outs of this segment marked as unusable."""
        return replace(loss, readouts=range(loss.readouts.start, self.readouts.stop), next_offset=None)


def split_at_losses(
    segment: FrameSegment, find_loss: Callable[[FrameSegment], DataGap | None]
) -> tuple[tuple[FrameSegment, ...], tuple[DataGap, ...]]:
    """Split a recording into intact segments and the losses between them.

    Args:
        segment: The whole recording, as if nothing was lost.
        find_loss: Returns the first loss in a segment whose first frame is aligned, or None.
    """
    segments: list[FrameSegment] = []
    losses: list[DataGap] = []
    while loss := find_loss(segment):
        if len(losses) + 1 == MAX_LOSS_COUNT:
            loss = segment.extend_to_end(loss)
        segments.append(replace(segment, readouts=range(segment.readouts.start, loss.readouts.start)))
        losses.append(loss)
        if loss.next_offset is None:
            return tuple(segments), tuple(losses)
        segment = FrameSegment.from_offset(segment.files, loss.next_offset, segment.stride, loss.readouts.stop)
    return (*segments, segment), tuple(losses)
