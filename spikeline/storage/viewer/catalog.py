"""The outputs that the viewer serves, by recording and label, and the cache of their readers."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from spikeline.errors import ParameterError, make_unknown_name_error
from spikeline.parameters import format_parameter
from spikeline.storage.exports import selection
from spikeline.storage.exports.panels import find_backgrounds
from spikeline.storage.exports.references import OutputReference, resolve_references
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.output_reader import OutputReader
from spikeline.storage.store.store import Store

MAX_CACHED_RECORDINGS = 4  # each keeps a few chunks in memory


class RootRestrictedLocation(Location):
    """A location that treats files outside its root, reached through symbolic links, as missing."""

    def _resolve_filesystem(self) -> tuple[Any, str]:
        if not Location(self.root).contains(self):
            raise FileNotFoundError(self.url)
        return super()._resolve_filesystem()


def escape_name(name: str) -> str:
    r"""Return `name` as valid Unicode: a byte of a file name that is not UTF-8 becomes text such as `\xe9`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


@dataclass(frozen=True)
class CatalogEntry:
    """An output's `reader`, whose name is its label, and the labels of the images that it can be drawn over."""

    reader: OutputReader
    backgrounds: list[str]


class Catalog:
    """The recordings of the store at `root`, each with its outputs in all the stores.

    Args:
        root: The first store. Its outputs are labeled by their names alone.
        other_roots: Stores that add all their outputs to the recordings of the same name.
        references: Single outputs to add. One that names a recording is added to every recording.

    Raises:
        StoreError: A store cannot be opened.
        ParameterError: Another store has no recording in common with the first, or a reference names no output.
    """

    def __init__(
        self, root: Location, other_roots: Sequence[Location] = (), references: Sequence[OutputReference] = ()
    ) -> None:
        self.root = root
        all_roots = [root, *other_roots, *(reference.store or root for reference in references)]
        self._stores = {each: Store.open(RootRestrictedLocation(each.root, each.parts)) for each in all_roots}
        # By store and recording, the outputs to serve. None stands for the current recording, and for all outputs.
        self._selections: dict[tuple[Location, str | None], list[str] | None] = {
            (each, None): None for each in (root, *other_roots)
        }
        for other_root in other_roots:
            self._find_common_recording(other_root)
        for reference in references:
            recording = reference.recording or self._find_common_recording(reference.store or root)
            resolve_references([reference], Store(root), recording or "")
            if (names := self._selections.setdefault((reference.store or root, reference.recording), [])) is not None:
                names.append(reference.output)
        self._label_prefixes = _get_label_prefixes(list(self._stores))
        self._entries_by_recording: dict[str, dict[str, CatalogEntry]] = {}
        self._stored_names: dict[str, str] = {}  # of recordings, by the escaped name that the page uses
        self._lock = threading.Lock()

    def list_recordings(self) -> list[str]:
        """Return the escaped names of the recordings of the first store."""
        self._stored_names = {escape_name(name): name for name in self._stores[self.root].list_recordings()}
        return list(self._stored_names)

    def get_entries(self, recording: str) -> dict[str, CatalogEntry]:
        """Return the outputs of `recording` by label, as they were last loaded."""
        return self._entries_by_recording.get(recording) or self.reload_entries(recording)

    def get_reader(self, recording: str, label: str) -> OutputReader:
        """Return the reader of the output `label` of `recording`."""
        entries = self.get_entries(recording)
        if label not in entries:
            raise make_unknown_name_error("output", label, entries)
        return entries[label].reader

    def reload_entries(self, recording: str) -> dict[str, CatalogEntry]:
        """Read the commit records of `recording` again, and return its outputs by label."""
        # Only a listed name ever becomes a path.
        if recording not in self._stored_names and recording not in self.list_recordings():
            raise make_unknown_name_error("recording", recording, self._stored_names)
        stored_name, cached_entries = self._stored_names[recording], self._entries_by_recording.get(recording, {})
        entries = {}
        for (root, fixed_recording), names in self._selections.items():
            available = selection.open_outputs(self._stores[root], fixed_recording or stored_name, names or ())
            readers = []
            for name, reader in available.items():
                if names is None or name in names:
                    reader.name = self._format_label(root, fixed_recording, name)
                    cached = cached_entries.get(reader.name)  # its reader has chunks in memory
                    readers.append(cached.reader if cached and cached.reader.record == reader.record else reader)
            for reader in readers:
                entries[reader.name] = CatalogEntry(reader, [image.name for image in find_backgrounds(reader, readers)])
        with self._lock:
            self._entries_by_recording.pop(recording, None)
            self._entries_by_recording[recording] = entries
            if len(self._entries_by_recording) > MAX_CACHED_RECORDINGS:
                del self._entries_by_recording[next(iter(self._entries_by_recording))]
        return entries

    def _format_label(self, root: Location, recording: str | None, output: str) -> str:
        if root == self.root and not recording:
            return escape_name(output)
        return escape_name(self._label_prefixes[root] + OutputReference(output, root, recording).label)

    def _find_common_recording(self, root: Location) -> str | None:
        """Return a recording of both the first store and that at `root`, or None if either has no recordings yet."""
        names, other_names = (self._stores[each].list_recordings() for each in (self.root, root))
        common_name = min(set(names).intersection(other_names), default=None)
        if names and other_names and not common_name:
            raise ParameterError(
                f"{self.root} and {root} have no recording of the same name; name an output of another recording, as "
                f"in {format_parameter('add', f'{root}:{other_names[0]}/image')}"
            )
        return common_name


def _get_label_prefixes(roots: list[Location]) -> dict[Location, str]:
    """Return for each store the directories that distinguish it from other stores of the same name, if any."""
    name_counts = Counter(root.name for root in roots)
    parts_by_root = {root: str(root.parent).split("/") for root in roots if name_counts[root.name] > 1}
    shared_count = len([*takewhile(lambda parts: len(set(parts)) == 1, zip(*parts_by_root.values(), strict=False))])
    return {root: "".join(f"{part}/" for part in parts_by_root.get(root, [])[shared_count:]) for root in roots}
