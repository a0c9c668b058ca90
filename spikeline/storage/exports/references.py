"""The syntax that names an output of another store: `STORE:OUTPUT` or `STORE:RECORDING/OUTPUT`."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from spikeline.errors import ParameterError
from spikeline.storage.exports import selection
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.output_reader import OutputReader
from spikeline.storage.store.store import Store

# An output's name has no colon or slash, so the store's URL may have both.
REFERENCE_PATTERN = re.compile(r"(?:(?P<store>.+):(?:(?P<recording>[^/]+)/)?)?(?P<output>[^/:]+)", re.DOTALL)


@dataclass(frozen=True)
class OutputReference:
    """The output `output`. A `store` or `recording` that is None stands for the one that is being exported."""

    output: str
    store: Location | None = None
    recording: str | None = None

    @staticmethod
    def parse(text: str) -> OutputReference:
        """Parse `OUTPUT`, `STORE:OUTPUT` or `STORE:RECORDING/OUTPUT`."""
        if not (match := REFERENCE_PATTERN.fullmatch(text)):
            name = Location.from_path(text) if "://" in text else text  # without a URL's credentials
            raise ParameterError(f"'{name}' names no output; write OUTPUT, STORE:OUTPUT or STORE:RECORDING/OUTPUT")
        return OutputReference(
            match["output"], Location.from_path(match["store"]) if match["store"] else None, match["recording"]
        )

    @property
    def label(self) -> str:
        """The reference without the directory of its store, as in "other.zarr:image"."""
        path = f"{self.recording}/{self.output}" if self.recording else self.output
        return f"{self.store.name}:{path}" if self.store else path


@dataclass(frozen=True)
class ResolvedOutput:
    """An output that a reference names.

    Attributes:
        reader: Reads it. Its `name` includes the store, if the references name several.
        store: The root of its store.
        recording: The name of its recording there.
        siblings: The outputs of that recording that come from the same recorded data, those that were named first.
    """

    reader: OutputReader
    store: Location
    recording: str
    siblings: list[OutputReader]


def _check_recording(store: Store, recording: str) -> None:
    """Raise unless `store` has `recording`. Another name is never guessed, since it may be another scene."""
    names = store.list_recordings()
    if recording not in names:
        raise selection.MissingOutputError(
            f"{store.root} has no recording {recording!r}; name one as in "
            f"{store.root.name}:{next(iter(names), 'RECORDING')}/OUTPUT"
        )


def _check_same_source(outputs: Sequence[ResolvedOutput]) -> None:
    """Raise if two of `outputs` come from files of one size with different contents.

    Files of different sizes may be one recording in two formats, or before and after it grew.
    """
    for first, second in combinations(outputs, 2):
        origin, other = first.reader.record.origin, second.reader.record.origin
        if "bytes" in origin and origin["bytes"] == other.get("bytes") and origin["content"] != other["content"]:
            raise ParameterError(
                f"{first.store} and {second.store} hold different recordings under the name {second.recording!r}; "
                f"to compare them anyway, write {second.store.name}:{second.recording}/OUTPUT"
            )


def _get_distinct_name(root: Location, roots: Collection[Location]) -> str:
    """Return the name of the store at `root`, with its directory if another of `roots` has that name too."""
    is_ambiguous = sum(other.name == root.name for other in roots) > 1
    return f"{root.parent.name}/{root.name}" if is_ambiguous else root.name


def resolve_references(references: Sequence[OutputReference], store: Store, recording: str) -> list[ResolvedOutput]:
    """Open the outputs that `references` name, in that order. `store` and `recording` are their defaults."""
    if not 1 <= len(references) <= selection.MAX_PANELS:
        raise ParameterError(f"expected from 1 to {selection.MAX_PANELS} outputs, not {len(references)}")
    groups: dict[tuple[Location, str], list[OutputReference]] = {}
    for reference in references:
        groups.setdefault((reference.store or store.root, reference.recording or recording), []).append(reference)
    roots = {root for root, _ in groups}
    resolved = {}
    for (root, recording_name), group in groups.items():
        group_store = store if root == store.root else Store.open(root)
        if (root, recording_name) != (store.root, recording):
            _check_recording(group_store, recording_name)
        names = [reference.output for reference in group]
        available = selection.open_outputs(group_store, recording_name, names)
        readers = selection.select_outputs(available, names, root / recording_name)
        for reference, reader in zip(group, readers, strict=True):
            reader.name = replace(reference, store=None).label
            if len(roots) > 1:
                reader.name = f"{_get_distinct_name(root, roots)}:{reader.name}"
            resolved[reference] = ResolvedOutput(reader, root, recording_name, [*readers, *available.values()])
    _check_same_source([output for reference, output in resolved.items() if not reference.recording])
    return [resolved[reference] for reference in references]
