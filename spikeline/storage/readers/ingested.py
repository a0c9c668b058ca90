"""Reads spikes that `ingest` or `simulate` wrote to a store."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from spikeline.core.frame_layout import FrameLayout, RawFrames
from spikeline.core.range_set import RangeSet
from spikeline.core.series import SPIKES
from spikeline.errors import InputError, ParameterError
from spikeline.parameters import format_parameter
from spikeline.storage.readers.base import ReaderNote
from spikeline.storage.readers.discovery import RecordingSource
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.store.chunked_array import ChunkedArray
from spikeline.storage.store.output import Output
from spikeline.storage.store.source_checksums import SourceChecksum


@dataclass(frozen=True)
class IngestedRecording:
    """A `Recording` of the spikes in a store's output."""

    array: ChunkedArray
    rate: float | None
    identity: dict[str, Any]
    source_id: str
    origin: dict[str, Any]
    source_checksums: tuple[SourceChecksum, ...]
    prefix_fingerprints: tuple[str, ...] = ()
    notes: tuple[ReaderNote, ...] = ()

    @staticmethod
    def open(output: Output) -> IngestedRecording:
        """Open `output`, which must hold spikes and be complete."""
        record = output.record
        if record.series.kind != SPIKES:
            raise InputError(f"{output.directory} holds {record.series.kind.name}, not spikes")
        output.check_finished()
        origin = record.origin or {"content": record.source_content}  # a simulation has no file
        identity = {"content": record.source_content, "ingested": record.fingerprint}
        return IngestedRecording(
            output.array,
            record.rate,
            identity,
            record.source_id,
            origin,
            record.source_checksums,
            record.prefix_fingerprints,
        )

    @property
    def readouts(self) -> range:
        return self.array.series.readouts

    @property
    def seekable_readouts(self) -> range:
        return self.readouts

    @property
    def layout(self) -> FrameLayout:
        series = self.array.series
        return FrameLayout(series.width, series.height, 8 * series.item_shape[1], bottom_up=False)

    def verify_chunks(self) -> None:
        """Read every chunk, and raise `InputError` for the first that is missing, corrupt or misplaced."""
        for _, error in self.array.find_corrupt_files(RangeSet.from_ranges([range(len(self.readouts))])):
            raise InputError(
                f"{error.problem}; restore it from a backup, repeat its ingest with "
                f"{format_parameter('verify', True)}, or repeat its simulation"
            )

    def read(self, readouts: range) -> RawFrames:
        first = self.readouts.start
        data = self.array.read(range(readouts.start - first, readouts.stop - first))
        return RawFrames(readouts, data.reshape(len(data), -1), self.layout)


def open_ingested(source: RecordingSource, options: ReaderOptions) -> IngestedRecording:
    """Open the stored spikes at `source`, and reject the `options` that apply only to undecoded files."""
    output = Output.find(source.location)
    if not output:
        raise InputError(f"{source.location} holds no ingested spikes")
    options.reject_options(
        f"{source.location}, whose spikes are decoded already",
        "layout",
        "bit_order",
        "flip",
        "key",
        "frame_header",
        "offset",
    )
    series = output.record.series
    if options.size not in (None, (series.width, series.height)):
        raise ParameterError(
            f"{source.location} holds {series.width}x{series.height} frames; leave {format_parameter('size')} out"
        )
    return IngestedRecording.open(output)
