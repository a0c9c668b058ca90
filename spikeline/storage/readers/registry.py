"""Open a source with the reader for its format."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from spikeline.errors import InputError, SpikelineError
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.arrays.base import ArraySource, NoSpikeArrayError
from spikeline.storage.readers.arrays.hdf5 import open_hdf5
from spikeline.storage.readers.arrays.matlab import open_mat
from spikeline.storage.readers.arrays.numpy_files import open_npy, open_npz
from spikeline.storage.readers.arrays.reader import ArrayRecording, open_arrays
from spikeline.storage.readers.base import ReaderNote, Recording
from spikeline.storage.readers.concatenated_files import ConcatenatedFiles
from spikeline.storage.readers.dat.reader import DatRecording, open_dat
from spikeline.storage.readers.discovery import RECORDING_SUFFIXES, RecordingSource
from spikeline.storage.readers.ingested import open_ingested
from spikeline.storage.readers.options import ReaderOptions

ARRAY_FORMATS: dict[str, Callable[[Location, int, str | None], ArraySource]] = {
    ".npy": open_npy,
    ".npz": open_npz,
    ".h5": open_hdf5,
    ".hdf5": open_hdf5,
    ".mat": open_mat,
}


def open_recording(source: RecordingSource, options: ReaderOptions) -> Recording:
    """Open `source` with the reader that its file suffix selects.

    Raises:
        InputError: If a file is missing or malformed, or if its content is ambiguous or contradicts `options`.
        ParameterError: If one of the `options` does not apply to the format.
    """
    if source.opened_recording:
        return source.opened_recording
    location = source.location
    file_info = location.stat()
    if not file_info:
        raise InputError(f"{location} does not exist")
    if file_info.is_directory and not source.part_names:
        return open_ingested(source, options)
    files, file_infos = [location], [file_info]
    if source.part_names:
        infos_by_name = {file_info.name: file_info for file_info in location.list_directory()}
        files, file_infos = (
            [location / name for name in source.part_names],
            [infos_by_name[name] for name in source.part_names],
        )
    for file, file_info in zip(files, file_infos, strict=True):
        if not file.name.lower().endswith(RECORDING_SUFFIXES):
            raise InputError(
                f"{file} is not a recording that spikeline reads ({', '.join(RECORDING_SUFFIXES)}, or a store)"
            )
        is_opened_part = file != files[0] and file == files[-1] and not file.name.lower().endswith(tuple(ARRAY_FORMATS))
        if not file_info.size and not is_opened_part:  # a camera has created its next part, and not written it yet
            raise InputError(f"{file} is empty")
    suffixes = {os.path.splitext(file.name)[1].lower() for file in files}
    if len(suffixes) > 1:
        raise InputError(f"cannot join {location}: its parts are of several kinds ({', '.join(sorted(suffixes))})")
    concatenated = ConcatenatedFiles.from_locations(files, file_infos)
    recording: ArrayRecording | DatRecording
    if open_array := ARRAY_FORMATS.get(suffixes.pop()):
        arrays = [open_array(file, info.size, options.key) for file, info in zip(files, file_infos, strict=True)]
        recording = open_arrays(arrays, concatenated.compute_identity(), options)
    else:
        recording = open_dat(concatenated, options)
    return replace(recording, notes=tuple(ReaderNote(text, text) for text in source.notes) + recording.notes)


def lacks_spike_array(file: Location, size: int) -> bool:
    """Return whether a file of `size` bytes is a valid array file without an array that has three axes."""
    try:
        if open_array := ARRAY_FORMATS.get(os.path.splitext(file.name)[1].lower()):
            open_array(file, size, None)
    except SpikelineError as error:  # any other error is reported when the recording is opened
        return isinstance(error, NoSpikeArrayError)
    return False
