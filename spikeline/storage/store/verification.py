"""Checks a whole store against its own commit records, with no graph and no source."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from spikeline.core.units import format_bytes, format_count
from spikeline.errors import CorruptStoreError
from spikeline.storage.filesystem.location import Location, PathNotFoundError
from spikeline.storage.store import zarr_metadata
from spikeline.storage.store.codecs import read_with_checksum
from spikeline.storage.store.commit_record import ForeignNodeError, NewerFormatError
from spikeline.storage.store.output import ARRAY_NAMES, Output, find_superseded_outputs
from spikeline.storage.store.residuals import FileEnds
from spikeline.storage.store.store import Store

# The keys of an array's metadata that determine how other Zarr readers decode it.
DECODING_KEYS = ("shape", "data_type", "chunk_grid", "chunk_key_encoding", "codecs", "dimension_names")


@dataclass(repr=False)
class VerificationReport:
    """The result of `verify`. It is true if the store has no problem.

    Attributes:
        store: The path or URL of the store.
        problems: One message for each missing, corrupt or misplaced file, and for each conflict between outputs.
        notes: One message for each output that is intact, but unfinished, unmerged or superseded.
        output_count: The number of outputs that were checked.
        byte_count: The size of their committed items, before compression.
    """

    store: str
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    output_count: int = 0
    byte_count: int = 0

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        status = format_count(len(self.problems), "problem") if self.problems else "intact"
        summary = (
            f"{self.store}: {status} ({format_count(self.output_count, 'output')}, {format_bytes(self.byte_count)})"
        )
        return "\n".join([*self.problems, *self.notes, summary])


def verify(
    store: str | os.PathLike[str], *, progress: Callable[[int, int], object] = lambda done_count, total_count: None
) -> VerificationReport:
    """Read every committed chunk of a store, and check it against its checksum, its output and its index.

    Nothing is written, and neither the graph nor the recording is needed.

    Args:
        store: The path or URL of the store.
        progress: Called with the number of recordings that are done, and their total.

    Returns:
        The problems that were found.
    """
    root = Location.from_path(store)
    report = VerificationReport(str(root))
    try:
        Store.open(root)
    except CorruptStoreError as error:
        report.problems.append(error.problem)
    recordings = _list_directories(root)
    for done_count, directory in enumerate(recordings):
        progress(done_count, len(recordings))
        _verify_recording(directory, report)
    return report


def find_metadata_problems(output: Output) -> Iterator[str]:
    """Yield a message for each metadata or coordinate file of `output` that disagrees with its commit record."""
    if not output.record.committed_items:  # a run that has only just started may not have written them
        return
    # While an output grows, the shape of its arrays is updated less often than its record.
    keys = [key for key in DECODING_KEYS if key != "shape" or not output.record.is_growing]
    for name, expected in zarr_metadata.build_array_metadata(output.record).items():
        file = output.directory / name / "zarr.json"
        try:
            actual = json.loads(file.read())
            if any(actual[key] != expected[key] for key in keys):
                yield f"{file} disagrees with the commit record"
        except (PathNotFoundError, ValueError, KeyError, TypeError):
            yield f"{file} is missing or corrupt"
    for file, values in output.iterate_coordinate_chunks(output.record.committed_items):
        try:
            if read_with_checksum(file, compress=True, expected_byte_count=values.nbytes).tobytes() != values.tobytes():
                yield f"{file} disagrees with the commit record"
        except CorruptStoreError as error:
            yield error.problem
    if output.record.has_residuals and not output.record.is_growing:
        try:
            FileEnds.read(output.ends_file)
        except CorruptStoreError as error:
            yield error.problem


def _verify_recording(directory: Location, report: VerificationReport) -> None:
    outputs = []
    for output_directory in _list_directories(directory):
        try:
            if output := Output.find(output_directory):
                outputs.append(output)
            elif {entry.name for entry in output_directory.list_directory()} & ARRAY_NAMES:
                report.problems.append(f"{output_directory} has lost its commit record")
        except CorruptStoreError as error:
            report.problems.append(error.problem)
        except (ForeignNodeError, NewerFormatError) as error:
            report.notes.append(f"not checked: {error}")
    if outputs and not (directory / "zarr.json").stat():
        report.problems.append(f"{directory / 'zarr.json'} is missing")
    superseded = find_superseded_outputs(outputs)
    for output in outputs:
        record = output.record
        report.problems += find_metadata_problems(output)
        report.problems += dict.fromkeys(  # all the parts of a missing shard have one message
            error.problem for _, error in output.array.find_corrupt_files(record.committed_items)
        )
        report.output_count += 1
        report.byte_count += len(record.committed_items) * record.series.item_bytes
        if not record.is_finished:
            total = "a growing recording" if record.is_growing else f"{len(record.series):,}"
            report.notes.append(f"{output.directory} is unfinished: {len(record.committed_items):,} of {total}")
        elif record.parts_per_shard > 1 and record.committed_items - record.merged_items:
            report.notes.append(f"{output.directory} has an interrupted merge; repeat the command that extended it")
        if output.directory.name in superseded:
            report.notes.append(f"{output.directory} is superseded: newer outputs come from other recorded data")
    current_records = [output.record for output in outputs if output.directory.name not in superseded]
    rates = sorted({record.rate for record in current_records if record.rate})
    if len(rates) > 1:
        report.problems.append(f"the outputs of {directory} have different rates: {rates[0]:g} and {rates[-1]:g} Hz")


def _list_directories(parent: Location) -> list[Location]:
    return [
        parent / entry.name
        for entry in parent.list_directory()
        if entry.is_directory and not entry.name.startswith(".")
    ]
