"""The interface for reading any range of a recording's read-outs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

from spikeline.core.frame_layout import FrameLayout, RawFrames
from spikeline.errors import InputError


class RecordingGapError(InputError):
    """A requested range includes read-outs that are lost or unusable.

    Attributes:
        readouts: The lost or unusable read-outs. The range is not empty, overlaps the requested range, and may extend
            beyond it on either side.
    """

    def __init__(self, message: str, readouts: range) -> None:
        super().__init__(message)
        self.readouts = readouts

    def __reduce__(self) -> tuple[type[RecordingGapError], tuple[str, range]]:
        return RecordingGapError, (self.args[0], self.readouts)


@dataclass(frozen=True)
class ReaderNote:
    """A message for the user about how a file was read.

    Attributes:
        text: The message.
        topic: Equal for recordings that were read in the same way, so that a run prints one line for all of them.
    """

    text: str
    topic: Hashable


class Recording(Protocol):
    """A recording of spikes. An instance is small and picklable: it holds no data and no open file."""

    @property
    def readouts(self) -> range:
        """The indices of all read-outs."""

    @property
    def seekable_readouts(self) -> range:
        """The read-outs that `read` can return without decompressing a large part of the file."""

    @property
    def layout(self) -> FrameLayout:
        """The bit layout of the frames that `read` returns."""

    @property
    def rate(self) -> float | None:
        """The read-out rate in Hz, or None if the format does not store it."""

    @property
    def notes(self) -> tuple[ReaderNote, ...]:
        """Messages for the user about how the recording was read."""

    @property
    def identity(self) -> dict[str, Any]:
        """A JSON object that changes with the data. Its "content" is independent of path and modification time."""

    def read(self, readouts: range) -> RawFrames:
        """Read a non-empty range of consecutive read-outs.

        Raises:
            RecordingGapError: If `readouts` includes lost or unusable read-outs.
        """


def replace_identity[T: Recording](recording: T, identity: dict[str, Any]) -> T:
    """Return a copy of `recording` that has `identity`. Every recording is a dataclass with that field."""
    return replace(cast(Any, recording), identity=identity)
