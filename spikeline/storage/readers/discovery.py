"""Resolves the user's files, directories, glob patterns and stores to recordings with distinct names."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise

from spikeline.core.series import SPIKES
from spikeline.core.units import format_count
from spikeline.errors import InputError, ParameterError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import FileInfo, Location
from spikeline.storage.readers.base import Recording
from spikeline.storage.readers.capture import get_capture_bytes, get_capture_file
from spikeline.storage.store.commit_record import read_record
from spikeline.storage.store.store import Store

RECORDING_SUFFIXES = (".dat", ".bin", ".npy", ".npz", ".h5", ".hdf5", ".mat")
PART_PATTERN = r"(.*?)(\d+)(\D*)\.[^.]+"  # the second group is the index of a part

type InputPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class RecordingSource:
    """A recording that is not yet opened, so that an invalid one fails without affecting the others."""

    name: str
    location: Location
    part_names: tuple[str, ...] = ()  # the files to join, if `location` is a directory of parts
    opened_recording: Recording | None = field(default=None, compare=False)  # set for an array in memory
    notes: tuple[str, ...] = field(default=(), compare=False)  # about skipped files in the same directory


def find_sources(inputs: InputPaths, *, join: bool | None, out: Location | None = None) -> list[RecordingSource]:
    """Return the recordings that `inputs` name, with distinct names.

    Args:
        inputs: One or more files, directories, glob patterns or stores.
        join: True if a directory's files are the parts of one recording, False if they are separate recordings, and
            None to reject a directory of numbered files as ambiguous.
        out: The output store. It is excluded from glob patterns, which might match it once it exists.
    """
    sources_by_location: dict[Location, RecordingSource] = {}
    for path in [inputs] if isinstance(inputs, str | os.PathLike) or not isinstance(inputs, Iterable) else inputs:
        if not isinstance(path, str | os.PathLike | Location):
            raise ParameterError(
                f"inputs are paths, or one array with three axes, and not {type(path).__name__}; "
                f"an iterable of packed buffers needs {format_parameter('follow', True)}"
            )
        input_location = Location.from_path(path)
        matches = [] if input_location.stat() else input_location.glob()
        visible = [location for location in matches if not (location.name.startswith(".") or location == out)]
        locations, notes = _skip_other_arrays(visible) if matches else ([input_location], ())
        sources = [source for location in locations for source in _iter_sources(location, join)]
        sources_by_location |= {source.location: source for source in _attach_notes(sources, notes)}
    if not sources_by_location:
        raise ParameterError("no input was given")
    if join and not any(source.part_names for source in sources_by_location.values()):
        raise ParameterError(
            f"{format_parameter('join', True)} needs a directory of numbered parts, but no input is one"
        )
    return _assign_distinct_names(list(sources_by_location.values()))


def _iter_sources(location: Location, join: bool | None) -> Iterator[RecordingSource]:
    file_info = location.stat()
    if not file_info or not file_info.is_directory:
        yield RecordingSource(os.path.splitext(location.name)[0], location)
    elif (location / "zarr.json").stat():
        yield from _find_ingested_sources(location)
    else:
        files, notes = _skip_other_arrays(
            [location / file_info.name for file_info in location.list_directory() if is_recording_file(file_info)]
        )
        if not files:
            raise InputError(f"{location} holds no recordings ({', '.join(RECORDING_SUFFIXES)})")
        indexed_names = sort_by_part_index(files)
        if join:
            yield RecordingSource(location.name, location, _check_part_sequence(location, indexed_names), notes=notes)
        elif join is None and len(indexed_names) > 1:
            raise InputError(
                f"{location} holds numbered files ({indexed_names[0][1]}, {indexed_names[1][1]}, ...): "
                f"give {format_parameter('join', True)} if they are parts of one recording, "
                f"or {format_parameter('join', False)} if they are separate recordings"
            )
        else:
            yield from _attach_notes([RecordingSource(os.path.splitext(file.name)[0], file) for file in files], notes)


def _skip_other_arrays(files: list[Location]) -> tuple[list[Location], tuple[str, ...]]:
    """Drop array files without spikes, such as depth maps, unless no file would remain. Also return notes on them."""
    from spikeline.storage.readers.registry import ARRAY_FORMATS, lacks_spike_array  # the readers import this module

    def is_other_array(file: Location) -> bool:
        file_info = file.stat()
        return bool(file_info and not file_info.is_directory and lacks_spike_array(file, file_info.size))

    arrays = [file for file in files if file.name.lower().endswith(tuple(ARRAY_FORMATS))]
    with ThreadPoolExecutor(16) as pool:  # hides an object store's latency
        skipped = dict.fromkeys(compress(arrays, pool.map(is_other_array, arrays)))
    if len(skipped) in (0, len(files)):
        return files, ()
    suffix = f" and {format_count(len(skipped) - 1, 'other file')}" * (len(skipped) > 1)
    note = f"skipped {next(iter(skipped))}{suffix}: no array there has the three axes of spikes"
    return [file for file in files if file not in skipped], (note,)


def _attach_notes(sources: list[RecordingSource], notes: tuple[str, ...]) -> list[RecordingSource]:
    return [replace(source, notes=notes + source.notes) for source in sources[:1]] + sources[1:]


def _find_ingested_sources(location: Location) -> list[RecordingSource]:
    """Return the captures or ingested spikes at `location`: a store, one of its recordings, or one output."""
    if Store(location).exists():
        recordings = [location / name for name in Store(location).list_recordings()]
    elif Store(location.parent).exists():
        recordings = [location]
    else:
        return [RecordingSource(location.parent.name, location)]
    sources = []
    for directory in recordings:
        if get_capture_bytes(directory):
            sources.append(RecordingSource(directory.name, get_capture_file(directory)))
        elif read_record(directory / SPIKES.name):
            sources.append(RecordingSource(directory.name, directory / SPIKES.name))
    if not sources:
        raise InputError(f"{location} holds no ingested spikes")
    return sources


def is_recording_file(file_info: FileInfo) -> bool:
    """Return whether an entry of a directory is a visible file with the suffix of a recording."""
    return (
        not file_info.is_directory
        and not file_info.name.startswith(".")
        and file_info.name.lower().endswith(RECORDING_SUFFIXES)
    )


def sort_by_part_index(files: list[Location]) -> list[tuple[int, str]]:
    """Return each file's part index and name in order, or [] unless the names differ only in their last integer."""
    matches = [re.fullmatch(PART_PATTERN, file.name) for file in files]
    if len({match and (match[1], match[3]) for match in matches}) > 1:
        return []
    return sorted((int(match[2]), match[0]) for match in matches if match)


def _check_part_sequence(directory: Location, indexed_names: list[tuple[int, str]]) -> tuple[str, ...]:
    """Return the file names, after checking that their part indices are consecutive."""
    if not indexed_names:
        raise InputError(f"cannot join {directory}: its recordings' names differ in more than a number")
    for (index, name), (next_index, next_name) in pairwise(indexed_names):
        if next_index != index + 1:
            problem = "have the same number" if next_index == index else f"have a gap: part {index + 1} is missing"
            raise InputError(f"cannot join {directory}: {name} and {next_name} {problem}")
    return tuple(name for _, name in indexed_names)


def sanitize_recording_name(text: str) -> str:
    """Return `text` as a valid name for a recording in a store, avoiding the names that Zarr reserves."""
    text = text.replace("/", "_").lstrip(".")
    return f"recording_{text}" if text in ("", "zarr.json") or text.startswith("__") else text


def _assign_distinct_names(sources: list[RecordingSource]) -> list[RecordingSource]:
    """Prefix colliding names with their parent directories. Case is ignored, as on some file systems."""

    def build_name(source: RecordingSource, depth: int) -> str:
        path = str(source.location).split("/")
        # Add parent directories first. Once they are exhausted, only the suffix can distinguish two files.
        components = [*path[-1 - depth : -1], source.name] if depth < len(path) else path
        return sanitize_recording_name("_".join(filter(None, components)))

    def find_collisions(names: list[str]) -> list[int]:
        counts = Counter(name.casefold() for name in names)
        return [index for index, name in enumerate(names) if counts[name.casefold()] > 1]

    names = [build_name(source, 0) for source in sources]
    for depth in range(1, max(str(source.location).count("/") for source in sources) + 2):
        for index in find_collisions(names):
            names[index] = build_name(sources[index], depth)
    if collisions := find_collisions(names):
        raise InputError(
            f"{sources[collisions[0]].location} differs from another input's name only in case; rename one"
        )
    return [replace(source, name=name) for source, name in zip(sources, names, strict=True)]
