"""Watches a recording while it is read: checksums of its frames, and changes to its files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from spikeline.core.range_set import RangeSet
from spikeline.errors import InputError, SpikelineError
from spikeline.parameters import format_parameter
from spikeline.pipeline.planning.recording_status import RecordingStatus
from spikeline.pipeline.planning.task_generator import ScheduledTask
from spikeline.storage.filesystem.location import FileInfo
from spikeline.storage.readers.ingested import IngestedRecording
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording
from spikeline.storage.store.source_checksums import SourceChecksum, merge_source_checksums


class SourceChangedError(InputError):
    """The source changed during the run. `earlier_commits_valid` is false if it is not known when."""

    def __init__(self, message: str, *, earlier_commits_valid: bool) -> None:
        super().__init__(message)
        self.earlier_commits_valid = earlier_commits_valid


class SourceMonitor:
    """Follows one recording through a run.

    Attributes:
        checksums: The checksums of all the frames that finished tasks have read.
    """

    def __init__(self, status: RecordingStatus, reader_options: ReaderOptions) -> None:
        self._source, self._recording, self._reader_options = status.source, status.recording, reader_options
        self._file_info = self._get_local_file_info()
        self._has_checked = False
        self._assigned_readouts = RangeSet()
        self.checksums: tuple[SourceChecksum, ...] = ()

    def reset_assignments(self) -> None:
        """Forget the read-outs that were assigned to tasks that never finished."""
        self._assigned_readouts = RangeSet.from_ranges(range(entry.start, entry.stop) for entry in self.checksums)

    def assign_checksum_ranges(self, tasks: Iterable[ScheduledTask]) -> Iterator[ScheduledTask]:
        """Yield `tasks`, with each read-out of a camera's file assigned to the first task that reads it."""
        for scheduled in tasks:
            if scheduled.task.recording_input and not isinstance(self._recording, IngestedRecording):
                readouts = RangeSet.from_ranges(scheduled.task.recording_ranges) - self._assigned_readouts
                self._assigned_readouts |= readouts
                scheduled.task = replace(scheduled.task, checksum_ranges=readouts.ranges)
            yield scheduled

    def add_checksums(self, checksums: Iterable[SourceChecksum]) -> None:
        self.checksums = merge_source_checksums([*self.checksums, *checksums], self._recording.layout.frame_bytes)

    def check_unchanged(self, *, thorough: bool) -> None:
        """Raise `SourceChangedError` if the source differs from the one that was planned for.

        Unless `thorough`, the source is opened again only at the first check, or if it is one local file
        with a new size or time.
        """
        previous_info, self._file_info = self._file_info, self._get_local_file_info()
        is_first_check, self._has_checked = not self._has_checked, True  # the source may have changed since planning
        if self._file_info == previous_info and not thorough and not is_first_check:
            return
        try:
            if open_recording(self._source, self._reader_options).identity == self._recording.identity:
                return
            cause = "its size, modification time or content differs"
        except SpikelineError as error:
            cause = str(error)
        raise SourceChangedError(
            f"{self._source.location} changed during the run ({cause}); "
            f"if it is still being written, give {format_parameter('follow', True)}",
            earlier_commits_valid=self._file_info != previous_info,
        )

    def _get_local_file_info(self) -> FileInfo | None:
        location = self._source.location
        info = location.stat() if location.local_path else None
        return None if not info or info.is_directory else info
