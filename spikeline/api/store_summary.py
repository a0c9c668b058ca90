"""The summary of a store. It reads only the commit records, and imports no graph's code."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from spikeline.core.units import escape_control_characters, format_bytes, format_count
from spikeline.errors import InputError, StoreError
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.capture import CaptureMetadata, get_capture_bytes, get_capture_file
from spikeline.storage.store.commit_record import CommitRecord, read_record
from spikeline.storage.store.output import find_superseded_outputs
from spikeline.storage.store.store import Store


@dataclass(frozen=True, repr=False)
class OutputSummary:
    """One output of a store.

    Attributes:
        name: "RECORDING/OUTPUT".
        record: The commit record, with the fields `series`, `rate`, `source`, `graph` and `recipe`. It is None
            if it cannot be read.
        problem: The reason that `record` is None.
        superseded: Whether newer outputs of the recording come from other recorded data.
    """

    name: str
    record: CommitRecord | None
    problem: str = ""
    superseded: bool = False

    @property
    def complete(self) -> bool:
        """Whether every item is committed, and the recording has ended."""
        return self.record is not None and self.record.is_finished

    def __repr__(self) -> str:
        status, *details = _format_record(self.record) if self.record else [self.problem]
        if self.superseded:
            details.append("note     superseded: newer outputs come from other recorded data")
        lines = [f"{self.name}: {status}", *(f"  {line}" for line in details)]
        return "\n".join(map(escape_control_characters, lines))


@dataclass(frozen=True, repr=False)
class StoreSummary:
    """A store, or the part of it that was named.

    Attributes:
        path: The path or URL of the store.
        recordings: The names of the recordings.
        outputs: Their outputs, by "RECORDING/OUTPUT".
        captures: By recording, a description of the file that holds the bytes of its live source.
    """

    path: str
    recordings: list[str]
    outputs: dict[str, OutputSummary]
    captures: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        heading = f"{self.path}: a store, with {format_count(len(self.recordings), 'recording')} shown"
        lines = map(escape_control_characters, [heading, *self.captures.values()])
        return "\n".join([*lines, *map(repr, self.outputs.values())])


def summarize_store(location: Location) -> StoreSummary | None:
    """Summarize the store, recording or output at `location`. Return None if `location` is not a Zarr group."""
    file_info = location.stat()
    if not file_info or not file_info.is_directory or not (location / "zarr.json").stat():
        return None
    if (store := Store(location)).exists():
        names_by_recording = {name: store.list_outputs(name) for name in store.list_recordings()}
    elif (store := Store(location.parent)).exists():
        names_by_recording = {location.name: store.list_outputs(location.name)}
    elif (store := Store(location.parent.parent)).exists():
        names_by_recording = {location.parent.name: [location.name]}
    else:
        raise StoreError(f"{location} is a Zarr directory, but not a spikeline store")
    outputs = {}
    for recording, names in names_by_recording.items():
        superseded_names = find_superseded_outputs(store.open_intact_outputs(recording).values())
        for name in names:
            try:
                record = read_record(store.root / recording / name)
                problem = "" if record else "removed after the store was listed"
            except StoreError as error:
                record, problem = None, str(error)
            key = f"{recording}/{name}"
            outputs[key] = OutputSummary(key, record, problem, name in superseded_names)
    captures = {name: text for name in names_by_recording if (text := _describe_capture(store.root / name))}
    return StoreSummary(str(store.root), list(names_by_recording), outputs, captures)


def _describe_capture(recording_directory: Location) -> str | None:
    if not (byte_count := get_capture_bytes(recording_directory)):
        return None
    file = get_capture_file(recording_directory)
    text = f"{recording_directory.name}/{file.name}: the capture of a live source, {format_bytes(byte_count)}"
    try:
        metadata = CaptureMetadata.find(file)
    except InputError as error:
        return f"{text}; {error}"
    return f"{text}, after a gap: {metadata.gap}" if metadata and metadata.gap else text


def _format_record(record: CommitRecord) -> Iterator[str]:
    series, readouts = record.series, record.series.readouts
    status = f"unfinished, {len(record.committed_items):,} of {len(series):,}" if record.missing_items else "complete"
    status = "growing" if record.is_growing else status
    items = f"{format_count(len(series), 'item')} of {series.width}x{series.height}"
    items += " at x={}, y={}".format(*series.offset) if series.offset else ""
    yield f"{status}; {series.kind.name}, {items}, {format_bytes(len(series) * series.item_bytes)} raw"
    rate = f", at {record.rate:g} Hz" if record.rate else ""
    yield f"clock    read-outs {readouts[0]:,} to {readouts[-1]:,}, every {readouts.step}{rate}"
    yield f"from     {record.source}"
    params_by_stage: dict[str, dict[str, Any]] = {}
    for key, value in record.recipe.items():
        stage_name, _, parameter = key.partition(".")
        params_by_stage.setdefault(stage_name, {})[parameter] = value
    yield f"read as  {_format_params(params_by_stage.pop('source', {}))}"
    stages = record.graph.get("stages", {})
    for name in [*(name for name in stages if name in params_by_stage), *sorted(params_by_stage.keys() - stages)]:
        params = _format_params(params_by_stage[name] | record.resolved_params.get(name, {}))
        yield f"stage    {name} ({stages[name]['type']}): {params}" if name in stages else f"setting  {name} {params}"
    yield f"run      on {record.device}; fingerprint {record.fingerprint}"


def _format_params(params: dict[str, Any]) -> str:
    assignments = (f"{name.strip('()')}={value}" for name, value in params.items() if value is not None)
    return " ".join(assignment.removeprefix("=") for assignment in assignments)
