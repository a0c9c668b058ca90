"""Captures: the `.dat` files in which a store keeps the bytes of a live source, and the metadata beside them."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, replace
from typing import BinaryIO

from spikeline.errors import InputError, SpikelineError
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.options import ReaderOptions

METADATA_SUFFIX = ".capture.json"


def get_capture_file(recording_directory: Location) -> Location:
    """Return the location of the capture in the directory of a store's recording."""
    return recording_directory / f"{recording_directory.name}.dat"


def get_capture_bytes(recording_directory: Location) -> int:
    """Return the size of the capture in the directory of a store's recording, or 0 if there is none."""
    file_info = recording_directory.local_path and get_capture_file(recording_directory).stat()
    return file_info.size if file_info else 0


@dataclass(frozen=True)
class SequenceGap:
    """Two consecutive buffers of a live source whose sequence numbers are not consecutive."""

    last_sequence_number: int
    next_sequence_number: int

    def __str__(self) -> str:
        return f"the sequence numbers jump from {self.last_sequence_number} to {self.next_sequence_number}"

    @property
    def lost_buffer_count(self) -> int:
        """0 if the numbers do not ascend, because the size of the gap is then unknown."""
        return max(0, self.next_sequence_number - self.last_sequence_number - 1)


@dataclass(frozen=True)
class CaptureMetadata:
    """What a capture's bytes do not show. The JSON keys are part of the store's format (docs/format.md).

    Attributes:
        reader_options: The options that the source was given.
        rate: Read-outs per second, if given.
        stream_offset: The bytes that the source produced before this capture, including those of lost buffers.
        gap: The gap that this capture follows, or None for the first capture of a source.
    """

    reader_options: ReaderOptions
    rate: float | None = None
    stream_offset: int = 0
    gap: SequenceGap | None = None

    @staticmethod
    def find(file: Location) -> CaptureMetadata | None:
        """Return the metadata of `file`, or None if it is not a capture."""
        location = _get_metadata_file(file)
        if not file.local_path or not location.stat():
            return None
        try:
            document = json.loads(location.read())
            return CaptureMetadata(
                ReaderOptions.parse(**document["options"]),
                document["rate"] and float(document["rate"]),
                int(document["stream_offset"]),
                document["gap"] and SequenceGap(*map(int, document["gap"])),
            )
        except (SpikelineError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{location} is not the intact metadata of a capture: {error}") from None

    def write(self, file: Location) -> None:
        """Write this metadata durably beside the capture `file`."""
        document = {
            "options": asdict(self.reader_options),
            "rate": self.rate,
            "stream_offset": self.stream_offset,
            "gap": self.gap and [self.gap.last_sequence_number, self.gap.next_sequence_number],
        }
        _get_metadata_file(file).write(json.dumps(document, indent=1).encode())

    def complete_options(self, options: ReaderOptions) -> ReaderOptions:
        """Return `options`, with the stored value of each one that is not set."""
        given = {name: value for name, value in asdict(options).items() if value != getattr(ReaderOptions, name)}
        return replace(self.reader_options, **given)


@dataclass
class Capture:
    """A capture that is being written: one file of buffers that have consecutive sequence numbers.

    Attributes:
        name: The name of its recording.
        location: The file.
        metadata: Its position in the source.
        file: The open file, which only `CaptureWriter` uses.
        durable_bytes: The size of the part that is synced.
        processed_bytes: The size of the part that the run will not read again.
        has_ended: Whether the file is complete, synced and closed.
    """

    name: str
    location: Location
    metadata: CaptureMetadata
    file: BinaryIO
    durable_bytes: int = 0
    processed_bytes: int = 0
    has_ended: bool = False

    def get_written_bytes(self) -> int:
        """Return the size of the file, which must be open."""
        return os.fstat(self.file.fileno()).st_size


def _get_metadata_file(file: Location) -> Location:
    return file.parent / (os.path.splitext(file.name)[0] + METADATA_SUFFIX)
