"""Reads a `.dat` file that is still being written, or a directory that gains numbered `.dat` parts."""

from __future__ import annotations

import os
import re
import secrets
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from itertools import accumulate

from spikeline.errors import InputError, ParameterError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.capture import Capture
from spikeline.storage.readers.concatenated_files import ConcatenatedFiles
from spikeline.storage.readers.dat import continuity
from spikeline.storage.readers.dat.reader import DatRecording, open_dat
from spikeline.storage.readers.dat.segments import FrameSegment
from spikeline.storage.readers.discovery import (
    PART_PATTERN,
    RecordingSource,
    find_sources,
    is_recording_file,
    sanitize_recording_name,
    sort_by_part_index,
)
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording
from spikeline.storage.store.commit_record import GROWING_KEY

PACKED_SUFFIXES = (".dat", ".bin")
LOCAL_POLL_SECONDS, REMOTE_POLL_SECONDS = 0.01, 0.5
LISTING_INTERVAL_SECONDS = 1.0  # a directory is listed only when the next part's expected name has not appeared
MAX_INCONCLUSIVE_BYTES = 2**26  # beyond this size, an error of layout detection is final
RECHECKED_PART_COUNT = 2  # of the newest parts, whose sizes are read at every poll


@dataclass(frozen=True)
class StopCondition:
    """Decides when a source is no longer followed.

    Attributes:
        idle_timeout: The seconds without new data after which it ends, or None to wait forever.
        interrupted: Set by Ctrl-C.
    """

    idle_timeout: float | None = None
    interrupted: threading.Event = field(default_factory=threading.Event)

    def is_met(self, last_data_time: float) -> bool:
        """Return whether to stop, given when data last arrived, by `time.monotonic`."""
        is_idle = self.idle_timeout is not None and time.monotonic() - last_data_time > self.idle_timeout
        return is_idle or self.interrupted.is_set()


class GrowingSource(ABC):
    """A recording whose bytes are only appended to. `poll` observes it, and `open_snapshot` reads what was observed.

    Attributes:
        source: The name and the location. Once it has ended, also the recording as it was at that moment.
        byte_count: The size at the last poll.
        has_ended: Whether it is no longer followed.
        is_trusted: Whether this process is its only writer, so that its frames need no verification at the end.
    """

    is_trusted = False

    def __init__(self, source: RecordingSource, options: ReaderOptions) -> None:
        self.source, self._options = source, options
        self.byte_count, self.has_ended = 0, False
        self._open_error: InputError | None = None
        self._token = secrets.token_hex(8)
        self._snapshot: DatRecording | None = None
        self._sample: tuple[ConcatenatedFiles, dict[str, object]] | None = None
        self._final_error: InputError | None = None

    @property
    def poll_seconds(self) -> float:
        return LOCAL_POLL_SECONDS if self.source.location.local_path else REMOTE_POLL_SECONDS

    @property
    def needs_scan(self) -> bool:
        """Whether the next snapshot repeats layout detection, which takes far longer than extending the last one."""
        return not self._snapshot or self._snapshot.needs_scan

    @property
    def readout_stop(self) -> int:
        """The end of the read-outs that had arrived at the last poll; 0 before the first snapshot."""
        if self.source.opened_recording:
            return self.source.opened_recording.readouts.stop
        if not self._snapshot:
            return 0
        last = self._snapshot.segments[-1]
        return last.readouts.start + (self.byte_count - last.offset) // last.stride

    @property
    def wait_cause(self) -> str | None:
        """Why data that has arrived cannot be used yet, if so."""
        return str(self._open_error) if self._open_error else None

    def describe_wait(self) -> str:
        """Return the notice for a source that yields no new items."""
        cause = f"; so far, {self.wait_cause}" if self.wait_cause else ""
        return f"waiting for more data at {self.source.location}{cause}"

    def poll(self) -> None:
        """Update `byte_count` and `has_ended`.

        Raises:
            InputError: The source has shrunk.
        """
        if self.has_ended:
            return
        byte_count = self._measure_size()
        if byte_count < self.byte_count:
            raise self._make_changed_error(f"it shrank from {self.byte_count:,} to {byte_count:,} bytes")
        self.byte_count = byte_count
        if self._should_end():
            self.end()

    def end(self) -> None:
        """Stop following. Bytes that arrive later are left to an extension."""
        self.has_ended = True
        try:
            if not self.byte_count:
                raise InputError(f"no data arrived at {self.source.location}")
            (found,) = find_sources([self.source.location.url], join=self._is_joined())
            self.source = replace(found, name=self.source.name, opened_recording=open_recording(found, self._options))
        except InputError as error:
            self._final_error = error

    def get_final_source(self) -> RecordingSource:
        """Return `source` after the end, or raise the error that opening it gave."""
        if self._final_error:
            raise self._final_error
        return self.source

    def open_snapshot(self, *, reopen: bool = False) -> DatRecording | None:
        """Return the frames that the last poll observed. Its identity marks it as growing.

        Layout detection is repeated with `reopen`, and while the recording is too short for reads to detect losses.
        If that fails on a short recording, the result is None, since more data may resolve the error.
        """
        files, snapshot = self._get_files(), self._snapshot
        if snapshot and not reopen and not snapshot.needs_scan:
            *segments, last = snapshot.segments
            last = FrameSegment.from_offset(files, last.offset, last.stride, last.readouts.start)
            recording = replace(snapshot, segments=(*segments, last))
        else:
            if self.byte_count <= (self._options.offset or 0):
                return None
            try:
                recording, self._open_error = open_dat(files, self._options), None
            except InputError as error:
                if self.byte_count > MAX_INCONCLUSIVE_BYTES:
                    raise
                self._open_error = error
                return None
            if snapshot and not reopen and _get_framing(recording) != _get_framing(snapshot):
                raise self._make_changed_error(f"it now looks like {recording.layout}, not like {snapshot.layout}")
            recording = replace(recording, identity=recording.identity | {GROWING_KEY: self._token})
        self._snapshot = recording
        if reopen:
            self._sample = files, files.compute_identity()
        return recording

    def check_unchanged(self) -> None:
        """Raise `InputError` if the bytes that the last check sampled have changed, as they do in a replaced file."""
        if self._sample and not self.is_trusted:
            files, identity = self._sample
            if files.compute_identity() != identity:
                raise self._make_changed_error("bytes that were already read differ")
            self._sample = (files := self._get_files()), files.compute_identity()

    def mark_processed(self, readout: int) -> None:  # noqa: B027
        """Note that the run no longer reads the frames before `readout`."""

    def _make_changed_error(self, cause: str) -> InputError:
        return InputError(f"{self.source.location} changed while it was followed: {cause}")

    def _is_joined(self) -> bool | None:
        return None

    def _get_files(self) -> ConcatenatedFiles:
        return ConcatenatedFiles((self.source.location,), (0, self.byte_count), "")

    @abstractmethod
    def _measure_size(self) -> int:
        """Return the number of bytes that can be read now."""

    @abstractmethod
    def _should_end(self) -> bool:
        """Return whether no more data is awaited."""


class GrowingCapture(GrowingSource):
    """A capture that this process writes. Only its durable bytes are read."""

    is_trusted = True

    def __init__(self, capture: Capture) -> None:
        super().__init__(RecordingSource(capture.name, capture.location), ReaderOptions())
        self._capture, self._had_ended = capture, False

    def mark_processed(self, readout: int) -> None:
        if self._snapshot:
            self._capture.processed_bytes = max(0, self._snapshot.segments[-1].get_offset(readout))

    def _measure_size(self) -> int:
        self._had_ended = self._capture.has_ended  # first, so that the size is the last one if this is true
        return self._capture.durable_bytes

    def _should_end(self) -> bool:
        return self._had_ended


class GrowingFile(GrowingSource):
    """A file that another process writes. It need not exist yet."""

    def __init__(self, source: RecordingSource, options: ReaderOptions, stop: StopCondition) -> None:
        super().__init__(source, options)
        self._stop, self._last_growth_time, self._last_byte_count = stop, time.monotonic(), 0

    def _measure_size(self) -> int:
        file_info = self.source.location.stat()
        return file_info.size if file_info else 0

    def _should_end(self) -> bool:
        if self.byte_count != self._last_byte_count:
            self._last_byte_count, self._last_growth_time = self.byte_count, time.monotonic()
            return self._stop.interrupted.is_set()
        return self._stop.is_met(self._last_growth_time)


class GrowingDirectory(GrowingFile):
    """Numbered parts that another process writes in order. A part is complete once the next one has data."""

    def __init__(self, source: RecordingSource, options: ReaderOptions, stop: StopCondition) -> None:
        super().__init__(source, options, stop)
        self._parts: list[Location] = []
        self._sizes: list[int] = []
        self._listing_time = -LISTING_INTERVAL_SECONDS
        self._later_name: str | None = None  # of a part that exists although the next one has no data

    @property
    def wait_cause(self) -> str | None:
        if self._later_name:
            return f"the part after {self._parts[-1].name} is missing or empty, although {self._later_name} exists"
        return super().wait_cause

    def _is_joined(self) -> bool:
        return True

    def _get_files(self) -> ConcatenatedFiles:
        return ConcatenatedFiles(tuple(self._parts), (0, *accumulate(self._sizes)), "")

    def _measure_size(self) -> int:
        known_count = len(self._parts)
        # New parts are found before the sizes are read, so that the size of a part with a successor is its last.
        while name := self._find_next_part():
            self._parts.append(self.source.location / name)
            self._later_name = None
        first = max(0, known_count - RECHECKED_PART_COUNT)
        sizes = [file_info.size if (file_info := part.stat()) else 0 for part in self._parts[first:]]
        for part, old_size, size in zip(self._parts[first:], self._sizes[first:-1], sizes, strict=False):
            if size != old_size:
                raise self._make_changed_error(f"the size of {part.name} changed after the next part had begun")
        growth = sum(sizes) - sum(self._sizes[first:])
        self._sizes[first:] = sizes
        if growth:
            self._listing_time = time.monotonic()
        return self.byte_count + growth

    def _find_next_part(self) -> str | None:
        """Return the name of the part after the last known one, if it has data."""
        if not self._parts:
            indexed_names = self._list_parts()
            name = indexed_names[0][1] if indexed_names else None
        else:
            match = re.fullmatch(PART_PATTERN, last_name := self._parts[-1].name)
            assert match
            index = int(match[2]) + 1
            name = f"{match[1]}{index:0{len(match[2])}}{last_name[match.end(2) :]}"
            if time.monotonic() > self._listing_time + LISTING_INTERVAL_SECONDS:  # the padding may differ
                names, self._listing_time = dict(self._list_parts()), time.monotonic()
                name, self._later_name = names.get(index), next((names[key] for key in names if key > index), None)
        file_info = (self.source.location / name).stat() if name else None
        return name if file_info and file_info.size else None

    def _list_parts(self) -> list[tuple[int, str]]:
        directory = self.source.location
        files = [directory / entry.name for entry in directory.list_directory() if is_recording_file(entry)]
        for file in files:
            _check_packed(file)
        if not (indexed_names := sort_by_part_index(files)) and files:
            raise InputError(f"cannot follow {directory}: its recordings are not numbered parts of one name")
        return indexed_names


def open_growing_source(
    location: Location, options: ReaderOptions, stop: StopCondition, *, join: bool | None
) -> GrowingFile:
    """Return the follower of a file or a directory. A path that does not exist yet is a file if it has a suffix."""
    file_info, (stem, suffix) = location.stat(), os.path.splitext(location.name)
    if not file_info and location.local_path and re.search(r"[*?\[]", location.name):
        raise ParameterError(f"{format_parameter('follow', True)} takes one file or directory, not a pattern")
    if location.local_path and location.local_path.is_fifo():
        raise InputError(
            f"cannot follow the named pipe {location}; redirect it to standard input, and give the input -"
        )
    if not (file_info.is_directory if file_info else join or not suffix):
        _check_packed(location)
        if join:
            raise ParameterError(f"{format_parameter('join', True)} needs a directory, but {location} is a file")
        return GrowingFile(RecordingSource(sanitize_recording_name(stem), location), options, stop)
    if (location / "zarr.json").stat():
        raise InputError(f"cannot follow the store {location}; follow the camera's file, and save `spikes` too")
    if join is False:
        raise ParameterError(
            f"{format_parameter('follow', True)} joins the parts of a directory, "
            f"so it cannot be combined with {format_parameter('join', False)}"
        )
    return GrowingDirectory(RecordingSource(sanitize_recording_name(location.name), location), options, stop)


def get_checked_end(recording: DatRecording) -> int:
    """Return the read-out before which later bytes cannot reveal a loss in the growing `recording`."""
    return recording.readouts.stop - continuity.WINDOW * (recording.read_check == "continuity")


def _get_framing(recording: DatRecording) -> tuple[object, ...]:
    return recording.layout, recording.segments[0].offset, recording.segments[0].stride


def _check_packed(file: Location) -> None:
    if not file.name.lower().endswith(PACKED_SUFFIXES):
        raise InputError(
            f"cannot follow {file}: only packed files ({', '.join(PACKED_SUFFIXES)}) are readable while they grow"
        )
