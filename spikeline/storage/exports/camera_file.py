"""Writes the camera's file that stored spikes were read from, byte for byte."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np

from spikeline.core.frame_layout import FrameLayout
from spikeline.core.range_set import ceil_div
from spikeline.core.units import format_bytes, format_count
from spikeline.errors import StoreError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.concatenated_files import ConcatenatedFiles
from spikeline.storage.readers.dat.reader import DatRecording
from spikeline.storage.readers.dat.segments import FrameSegment
from spikeline.storage.store.commit_record import is_plain_decoding
from spikeline.storage.store.output import Output
from spikeline.storage.store.residuals import MAX_END_BYTES, FileEnds, count_residual_bytes, restore_frames
from spikeline.storage.store.source_checksums import SourceVerifier

THREAD_COUNT = 4
LAYOUT_KEYS = ("width", "height", "row_bits", "bottom_up", "msb_first", "records")  # of a record's origin


class CameraFileExport:
    """The export of stored spikes as their source file. The constructor raises `StoreError` if that is impossible."""

    def __init__(self, output: Output) -> None:
        self._output, record = output, output.record
        origin, readouts = record.origin, record.series.readouts
        output.check_finished()
        if not origin.keys() >= {"bytes", *LAYOUT_KEYS}:
            raise self._make_error("they were not read from a camera's file")
        if not is_plain_decoding(record.recipe):
            raise self._make_error("a sensor profile, a crop or a stage has changed them")
        self._layout = FrameLayout(**{key: origin[key] for key in LAYOUT_KEYS})
        header_bytes = origin.get("frame_header", 0)
        self._stride = header_bytes + self._layout.frame_bytes
        self._residual_bytes = count_residual_bytes(self._layout, header_bytes)
        self._ends = FileEnds.read(output.ends_file) if record.has_residuals else FileEnds()
        byte_count = len(self._ends.leading) + len(readouts) * self._stride + len(self._ends.trailing)
        if byte_count == origin["bytes"] and (record.has_residuals or not self._residual_bytes):
            return
        if record.has_residuals:
            raise self._make_error(
                f"they hold read-outs {readouts[0]:,} to {readouts[-1]:,}, which are {byte_count:,} of the file's "
                f"{format_count(origin['bytes'], 'byte')}. Frames that {format_parameter('start')} or "
                f"{format_parameter('stop')} exclude are not stored, nor more than {format_bytes(MAX_END_BYTES)} "
                "outside the frames"
            )
        raise self._make_error(
            "the store has the pixels, but not all the other bytes of their source. Those are kept only of a .dat or "
            ".bin file that release 0.5 or later has read"
        )

    def write(self, file: Path, progress: Callable[[int, int], object]) -> None:
        """Write and check `file`. `progress` is called with the number of frames that are done, and their total."""
        record = self._output.record
        chunk_indices = range(ceil_div(len(record.series), record.items_per_chunk))
        with file.open("wb") as stream, ThreadPoolExecutor(THREAD_COUNT) as pool:
            stream.write(self._ends.leading)
            for batch in batched(chunk_indices, THREAD_COUNT):
                progress(batch[0] * record.items_per_chunk, len(record.series))
                stream.writelines(frames.data for frames in pool.map(self._restore_chunk, batch))
            stream.write(self._ends.trailing)
        self._check_file(file)

    def _restore_chunk(self, chunk_index: int) -> np.ndarray:
        """Return the chunk's frames with their headers: uint8 (read-out, byte)."""
        array = self._output.array
        spikes = array.read(range(len(array.series))[chunk_index * array.items_per_chunk :][: array.items_per_chunk])
        residuals = array.read_residuals(chunk_index) if self._residual_bytes else np.empty(0, np.uint8)
        residuals = residuals[: len(spikes) * self._residual_bytes].reshape(len(spikes), self._residual_bytes)
        return restore_frames(spikes, residuals, self._layout)

    def _check_file(self, file: Path) -> None:
        """Compare `file` with the sampled hash and the checksums that were computed from the camera's file."""
        record = self._output.record
        files = ConcatenatedFiles((Location.from_path(file),), (0, file.stat().st_size), "")
        segment = FrameSegment(files, record.series.readouts, len(self._ends.leading), self._stride)
        verifier = SourceVerifier(DatRecording((segment,), self._layout, {}))
        has_same_samples = files.compute_identity()["content"] == record.origin["content"]
        if not has_same_samples or not verifier.matches(record.source_checksums):
            raise self._make_error("the result differs from the checksums of that file")

    def _make_error(self, reason: str) -> StoreError:
        return StoreError(
            f"the spikes in {self._output.directory} cannot give the camera's file back: {reason}. "
            "A .npy file holds any spikes"
        )
