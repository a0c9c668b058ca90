"""The summary of a recording: its layout, length, firing rates and faulty pixels."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from spikeline.core.frame_layout import FrameLayout
from spikeline.core.units import format_count
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.discovery import RecordingSource
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording

if TYPE_CHECKING:
    from spikeline.api.recording_statistics import RecordingStatistics


@dataclass(frozen=True, repr=False)
class RecordingSummary:
    """One recording.

    Attributes:
        name: The name that a store would give the recording.
        path: The path or URL of the recording.
        layout: How a frame is stored.
        readout_count: The length of the recording.
        rate: Read-outs a second, if known.
        notes: The reader's messages, such as the evidence for the layout, and any lost data.
        statistics: Firing rates and faulty pixels. It is None for an array file that must be decompressed in full
            before any frame can be read.
        preview_path: The PNG file of `statistics.preview`, if one was written.
    """

    name: str
    path: str
    layout: FrameLayout
    readout_count: int
    rate: float | None
    notes: list[str]
    statistics: RecordingStatistics | None
    preview_path: str | None

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of a frame."""
        return self.layout.width, self.layout.height

    def __repr__(self) -> str:
        return "\n".join([f"{self.name}: {self.path}", *(f"  {label:8} {text}" for label, text in self._iter_rows())])

    def _iter_rows(self) -> Iterator[tuple[str, str]]:
        layout, statistics = self.layout, self.statistics
        yield "layout", f"{layout}, {layout.row_order}{', most significant bit first' * layout.msb_first}"
        yield from (("note", note) for note in self.notes)
        if self.rate:
            duration = f"{self.readout_count / self.rate:.6g} s at {self.rate:g} Hz"
        else:
            duration = f"give {format_parameter('rate')} for seconds"
        yield "length", f"{format_count(self.readout_count, 'read-out')}; {duration}"
        if not statistics:
            yield "light", "not measured: the whole array must be decompressed first; `spikeline ingest` does that once"
            return
        minimum, median, maximum = np.percentile(statistics.rates, (1, 50, 99))
        rate_range = f"{minimum:.3g} to {maximum:.3g} for 98% of pixels"
        yield "light", f"{median:.3g} spikes per read-out at the median; {rate_range}"
        faults = f"{statistics.dead_pixel_count:,} dead, {statistics.hot_pixel_count:,} hot"
        yield "pixels", f"{statistics.saturated_fraction:.2%} saturated, {faults}"
        sample_length = format_count(statistics.sampled_readout_count, "read-out")
        yield "sample", f"{sample_length} up to number {statistics.last_sampled_readout:,}"
        if self.preview_path:
            readouts = statistics.preview_readouts
            yield "preview", f"{self.preview_path} (read-outs {readouts[0]:,} to {readouts[-1]:,})"


def summarize_recording(
    source: RecordingSource, reader_options: ReaderOptions, rate: float | None, preview: Location | Literal[True] | None
) -> RecordingSummary:
    """Open and sample one recording.

    Args:
        source: The recording.
        reader_options: The layout of its file.
        rate: Read-outs a second, which overrides any stored rate.
        preview: The PNG file to write, True for a new temporary file, or None for no file.
    """
    from spikeline.api.recording_statistics import compute_recording_statistics  # imports Numba; a store needs none

    recording = open_recording(source, reader_options)
    statistics = compute_recording_statistics(recording) if recording.seekable_readouts else None
    return RecordingSummary(
        name=source.name,
        path=str(source.location),
        layout=recording.layout,
        readout_count=len(recording.readouts),
        rate=rate or recording.rate,
        notes=[note.text.removeprefix(str(source.location)).lstrip(": ") for note in recording.notes],
        statistics=statistics,
        preview_path=str(_write_preview(statistics.preview, preview)) if statistics and preview else None,
    )


def _write_preview(rates: np.ndarray, file: Location | Literal[True]) -> Location:
    from spikeline.storage.exports.exposure import EXPOSURE_PERCENTILE
    from spikeline.storage.exports.images import encode_png

    if file is True:
        with tempfile.NamedTemporaryFile(prefix="spikeline-", suffix=".png", delete=False) as temporary_file:
            file = Location.from_path(temporary_file.name)
    white_level = np.percentile(rates, EXPOSURE_PERCENTILE) or rates.max() or 1
    file.write(encode_png(np.rint((rates / white_level).clip(0, 1) * 255).astype(np.uint8)))
    return file
