"""Decides whether a directory in a store is reused, repaired, replaced or left alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from spikeline.core.hashing import hash_json
from spikeline.core.range_set import RangeSet
from spikeline.core.series import SPIKES
from spikeline.errors import CorruptStoreError
from spikeline.pipeline.planning.extension import Extension
from spikeline.pipeline.planning.fingerprints import describe_differences
from spikeline.pipeline.planning.source_id import is_shorter_version
from spikeline.storage.filesystem.atomic_write import PARTIAL_SUFFIX
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.commit_record import CommitRecord, ForeignNodeError, NewerFormatError, extract_origin
from spikeline.storage.store.output import RESERVED_NAMES, TRUTH_PREFIX, Output
from spikeline.storage.store.source_checksums import SourceVerifier


class OutputState(Enum):
    MISSING = auto()
    CURRENT = auto()  # it has the expected fingerprint and source, or gets them by an extension; it may be unfinished
    STALE = auto()  # it holds another result, which can be computed again
    CORRUPT = auto()  # its commit record is unreadable or lost, and its data can be computed again
    PROTECTED = auto()  # it holds something else that cannot be computed again


@dataclass(frozen=True)
class ExpectedOutput:
    """What a run would write. The first three attributes are those of a commit record.

    Attributes:
        verifier: Compares checksums with the run's source.
        plan_extension: Returns how a stored output is continued into this one, or None if it cannot be.
    """

    fingerprint: str
    recipe: dict[str, Any]
    source_id: str
    verifier: SourceVerifier
    plan_extension: Callable[[Output], Extension | None] = lambda output: None


@dataclass(frozen=True)
class OutputStatus:
    """An output directory, compared with what a run would write there.

    Attributes:
        state: The classification.
        output: The output, if it has an intact record. Corrupt items that were found are not counted as committed.
        reason: What differs, or what is corrupt.
        extension: Set if the stored output is a shorter version. `output` then has the record that it will get.
    """

    state: OutputState
    output: Output | None = None
    reason: str = ""
    extension: Extension | None = None


def get_output_status(directory: Location, expected: ExpectedOutput, *, verify: bool) -> OutputStatus:
    """Classify `directory`. With `verify`, the committed chunks of a current output are read and checked."""
    try:
        output = Output.find(directory)
    except (ForeignNodeError, NewerFormatError) as error:
        return OutputStatus(OutputState.PROTECTED, reason=str(error))
    except CorruptStoreError as error:
        return _classify_without_record(directory, error.problem)
    if not output:
        if all(entry.name.endswith(PARTIAL_SUFFIX) for entry in directory.list_directory()):
            return OutputStatus(OutputState.MISSING)
        return _classify_without_record(directory, f"{directory} holds files but no commit record")
    record = output.record
    if record.source_id == expected.source_id and (
        record.fingerprint == expected.fingerprint or _holds_spikes_of_copy(record, expected)
    ):
        return _exclude_corrupt_items(output) if verify else OutputStatus(OutputState.CURRENT, output)
    if extension := expected.plan_extension(output):
        status = OutputStatus(OutputState.CURRENT, extension.output)
        return replace(_exclude_corrupt_items(extension.output) if verify else status, extension=extension)
    if record.fingerprint == expected.fingerprint:
        reason = "the recording's content has changed"
    elif record.source_id != expected.source_id and is_shorter_version(record.origin, extract_origin(expected.recipe)):
        cause = "have changed" if record.source_checksums else "have no stored checksums"
        is_longer = record.origin["bytes"] < expected.recipe["source.bytes"]  # a followed one may have the same size
        reason = ("the recording is longer, but its" if is_longer else "the recording's") + f" earlier frames {cause}"
    else:
        reason = describe_differences(record.recipe, expected.recipe)
    if content := _describe_irreplaceable_content(record, expected):
        return OutputStatus(OutputState.PROTECTED, output, f"{directory} holds {content} ({reason})")
    return OutputStatus(OutputState.STALE, output, reason)


def _holds_spikes_of_copy(record: CommitRecord, expected: ExpectedOutput) -> bool:
    """Return whether `record` has the expected spikes, read when the source had another modification time.

    Spikes are not replaced, so without this a copied or restored source could neither reuse nor repair them.
    """
    if record.series.kind != SPIKES or not record.source_checksums or "source.modified" not in expected.recipe:
        return False
    recipe = record.recipe | {"source.modified": expected.recipe["source.modified"]}
    has_same_recipe = _is_ingested(record) and hash_json(recipe) == hash_json(expected.recipe)
    return has_same_recipe and expected.verifier.matches(record.source_checksums)


def _is_ingested(record: CommitRecord) -> bool:
    """`decode` is the only stage of ingested spikes."""
    return sum(key.endswith(".(code)") for key in record.recipe) == 1


def _classify_without_record(directory: Location, problem: str) -> OutputStatus:
    names = {entry.name for entry in directory.list_directory() if not entry.name.endswith(PARTIAL_SUFFIX)}
    if not names <= RESERVED_NAMES:
        return OutputStatus(OutputState.PROTECTED, reason=problem)
    if SPIKES.name in names or directory.name.startswith(TRUTH_PREFIX):
        return OutputStatus(OutputState.PROTECTED, reason=f"{problem}, and the data may be the only copy")
    return OutputStatus(OutputState.CORRUPT, reason=problem)


def _describe_irreplaceable_content(record: CommitRecord, expected: ExpectedOutput) -> str | None:
    if record.is_simulated:
        return "simulated spikes" if record.series.kind == SPIKES else "ground truth"
    if record.series.kind != SPIKES or not record.committed_items:
        return None
    if _is_ingested(record):
        return "ingested spikes"
    return "spikes of other recorded data" if record.source_id != expected.source_id else None


def _exclude_corrupt_items(output: Output) -> OutputStatus:
    record = output.record
    corrupt = RangeSet.from_ranges(items for items, _ in output.array.find_corrupt_files(record.committed_items))
    if not corrupt:
        return OutputStatus(OutputState.CURRENT, output)
    reason = f"{output.directory}: {len(corrupt)} items from index {corrupt.bounding_range.start} on were corrupt"
    intact = Output(output.directory, replace(record, committed_items=record.committed_items - corrupt))
    return OutputStatus(OutputState.CURRENT, intact, reason)
