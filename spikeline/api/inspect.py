"""`spikeline.inspect`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from spikeline.api.recording_summary import RecordingSummary, summarize_recording
from spikeline.api.store_summary import StoreSummary, summarize_store
from spikeline.api.validation import resolve_output_file
from spikeline.core.units import parse_rate
from spikeline.errors import ParameterError, SpikelineError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.discovery import InputPaths, find_sources
from spikeline.storage.readers.options import ReaderOptions


@dataclass(repr=False)
class Inspection:
    """The result of `inspect`. It prints as the command's output.

    Attributes:
        stores: The summary of each store, in the order of the inputs.
        recordings: The summary of each recording, by name.
        failed: By name, the error message of each recording that could not be read.
    """

    stores: list[StoreSummary] = field(default_factory=list)
    recordings: dict[str, RecordingSummary] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        errors = (f"error: {message}" for message in self.failed.values())
        return "\n".join([*map(repr, self.stores), *map(repr, self.recordings.values()), *errors])


def inspect(
    inputs: InputPaths,
    *,
    preview: str | os.PathLike[str] | bool | None = None,
    rate: str | float | None = None,
    join: bool | None = None,
    overwrite: bool = False,
    on_summary: Callable[[StoreSummary | RecordingSummary], object] = lambda summary: None,
    **reader_options: Any,
) -> Inspection:
    """Describe recordings (layout, length, light and faulty pixels) and stores (outputs and how they were computed).

    The cost does not depend on a recording's length, and no code of a store's graph is imported.

    Args:
        inputs: Paths or URLs of files, directories, patterns or stores.
        preview: A PNG file for the preview of a single recording, or True for a new temporary file for each.
        rate: Read-outs a second, such as 20000 or "20kHz".
        join: Whether a directory's numbered files are parts of one recording.
        overwrite: Whether to replace the file `preview`.
        on_summary: Called with each summary as soon as it is ready.
        **reader_options: The layout of the files, as for `run`.

    Raises:
        SpikelineError: The only input cannot be read. With several inputs, such errors are in `Inspection.failed`.
    """
    options = ReaderOptions.parse(**reader_options)
    rate_hz = None if rate is None else parse_rate(rate)
    paths = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ParameterError(f"inspect takes paths or URLs, not {type(inputs).__name__}")
    stores = {path: summary for path in paths if (summary := summarize_store(Location.from_path(path)))}
    recording_paths = [path for path in paths if path not in stores]
    sources = find_sources(recording_paths, join=join) if recording_paths or not stores else []
    preview_file = _resolve_preview_file(preview, len(sources), overwrite=overwrite)

    inspection = Inspection(stores=list(stores.values()))
    for store in inspection.stores:
        on_summary(store)
    for source in sources:
        try:
            inspection.recordings[source.name] = summarize_recording(source, options, rate_hz, preview_file)
        except SpikelineError as error:
            if len(sources) == 1 and not stores:
                raise
            inspection.failed[source.name] = str(error)
        else:
            on_summary(inspection.recordings[source.name])
    return inspection


def _resolve_preview_file(
    preview: str | os.PathLike[str] | bool | None, recording_count: int, *, overwrite: bool
) -> Location | Literal[True] | None:
    if preview is None or isinstance(preview, bool):
        return preview or None
    if recording_count != 1:
        raise ParameterError(
            f"{format_parameter('preview')} takes one recording, not {recording_count}; use export for a store"
        )
    return resolve_output_file("preview", preview, ".png", overwrite=overwrite)
