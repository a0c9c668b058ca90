"""Identifies the recorded data behind an output, so that outputs of different data are never combined."""

from __future__ import annotations

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from spikeline.storage.readers.ingested import IngestedRecording
from spikeline.storage.store.commit_record import GROWING_KEY, CommitRecord, extract_origin
from spikeline.storage.store.source_checksums import SourceChecksum, SourceVerifier

LENGTH_KEYS = ("bytes", "content", "modified", "segments", GROWING_KEY)  # of an origin; they change as a file grows


@dataclass(frozen=True)
class Provenance:
    """What a new commit record says about the recorded data. The attributes are those of `CommitRecord`."""

    source_id: str
    origin: dict[str, Any]
    source_checksums: tuple[SourceChecksum, ...] = ()


def resolve_provenance(
    verifier: SourceVerifier,
    source_recipe: dict[str, Any],
    records: Collection[CommitRecord],
    *,
    verify: bool,
    locked: bool,
) -> Provenance:
    """Return the provenance of outputs that are computed from a recording now.

    They get the `source_id` of existing outputs that have the same sampled hash and layout, unless the checksums of the
    frames that those were computed from show a difference. For outputs of a shorter file, the checksums must match.

    Args:
        verifier: Reads the recording as it is now. Ingested spikes stand for the file that they came from.
        source_recipe: The "source.*" entries of a new output's recipe.
        records: The records of the outputs that the store holds under the recording's name.
        verify: Read a file's frames again even if its modification time is unchanged.
        locked: Read them again if the time has changed, as it does when a file is copied.
    """
    recording = verifier.recording
    if isinstance(recording, IngestedRecording):
        provenance = Provenance(recording.source_id, recording.origin, recording.source_checksums)
        if any(record.output_id == recording.array.output_id for record in records):
            return provenance
    else:
        provenance = Provenance(source_recipe["source.content"], extract_origin(source_recipe))
    origin = provenance.origin
    same_content = [record for record in records if record.origin.get("content") == origin["content"]]
    if candidates := [record for record in same_content if _is_read_alike(record.origin, origin)]:
        version = origin.get("modified")
        reference = max(candidates, key=lambda record: (record.origin.get("modified") == version, record.created))
        checksums = {
            checksum
            for record in candidates
            if record.source_id == reference.source_id
            for checksum in record.source_checksums
        }
        if isinstance(recording, IngestedRecording):
            is_same = _agree_where_comparable(checksums, recording.source_checksums)
        elif verify or (locked and reference.origin.get("modified") != version):
            is_same = verifier.matches(checksums)
        else:
            is_same = True
        if is_same:
            return Provenance(reference.source_id, origin, provenance.source_checksums)
    elif isinstance(recording, IngestedRecording):
        if not same_content:
            return provenance
    elif source_id := _find_shorter_source(verifier, origin, records):
        return Provenance(source_id, origin)
    elif not same_content and all(record.source_id != provenance.source_id for record in records):
        return provenance
    return Provenance(secrets.token_hex(16), origin, provenance.source_checksums)


def is_shorter_version(old_origin: dict[str, Any], origin: dict[str, Any]) -> bool:
    """Return whether the size and the layout allow that the file of `old_origin` has grown into that of `origin`."""
    ignored = dict.fromkeys(LENGTH_KEYS)
    if "bytes" not in old_origin or "bytes" not in origin or old_origin | ignored != origin | ignored:
        return False
    is_followed = GROWING_KEY in old_origin or GROWING_KEY in origin
    return old_origin["bytes"] < origin["bytes"] or (is_followed and old_origin["bytes"] == origin["bytes"])


def _find_shorter_source(
    verifier: SourceVerifier, origin: dict[str, Any], records: Collection[CommitRecord]
) -> str | None:
    """Return the `source_id` of the newest output of a shorter file, if all frames with that id are unchanged."""
    shorter = [record for record in records if is_shorter_version(record.origin, origin)]
    if not shorter:
        return None
    source_id = max(shorter, key=lambda record: record.created).source_id
    related = [record for record in records if record.source_id == source_id]
    checksums = {checksum for record in related for checksum in record.source_checksums}
    has_evidence = checksums or not any(record.committed_items for record in related)
    return source_id if has_evidence and verifier.matches(checksums) else None


def _is_read_alike(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Compare two origins, apart from their modification times. One that has only a hash says nothing of the layout."""
    return min(len(first), len(second)) == 1 or first | {"modified": None} == second | {"modified": None}


def _agree_where_comparable(first: Collection[SourceChecksum], second: Collection[SourceChecksum]) -> bool:
    crc_by_range = {(checksum.start, checksum.stop): checksum.crc32 for checksum in second}
    return all(crc_by_range.get((entry.start, entry.stop), entry.crc32) == entry.crc32 for entry in first)
