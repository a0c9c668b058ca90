"""Finds a graph or a training config by name or path, resolves `extends`, and tracks where each value was written."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spikeline.config.yaml_loader import MAX_YAML_BYTES, KeyPath, load_yaml
from spikeline.errors import ConfigError, SpikelineError, make_unknown_name_error

MAX_EXTENDS_DEPTH = 16

type DocumentSource = str | os.PathLike[str] | Mapping[str, Any]  # a built-in name, a file, or the content itself


@dataclass(frozen=True)
class SourceLocation:
    """Where a value was written.

    Attributes:
        label: "FILE:LINE", or the parameter that set the value. Error messages start with it.
        base_directory: The directory against which a relative path in the value is resolved.
    """

    label: str
    base_directory: Path


@dataclass
class Document:
    """An unvalidated mapping, with the source location of its values.

    Attributes:
        content: The mapping, without `extends`.
        source_locations: By key path. The root path `()` is always present.
    """

    content: dict[str, Any]
    source_locations: dict[KeyPath, SourceLocation]

    def get_source_location(self, *path: str | int) -> SourceLocation:
        """Return the location of the value at `path`, or else that of its nearest ancestor."""
        while path not in self.source_locations:
            path = path[:-1]
        return self.source_locations[path]

    def apply_override(self, path: KeyPath, value: Any, label: str) -> None:
        """Merge `value` into the content at `path`.

        Args:
            path: The keys that lead to the value. Missing mappings are created.
            value: The new value. Relative paths in it are resolved against the current directory.
            label: The source of the value, for error messages.
        """
        nested = value
        for key in reversed(path):
            nested = {key: nested}
        self.content = _merge_values(self.content, nested)
        self.source_locations |= dict.fromkeys(_iterate_key_paths(value, path), SourceLocation(label, Path.cwd()))


@dataclass(frozen=True)
class DocumentRegistry:
    """Reads the documents of one kind.

    Attributes:
        document_kind: The noun for messages, such as "graph".
        directory: The directory that holds the built-in documents, as NAME.yaml.
    """

    document_kind: str
    directory: Path

    def list_names(self) -> list[str]:
        """Return the names of the built-in documents."""
        return sorted(file.stem for file in self.directory.glob("*.yaml"))

    def read_extends_chain(self, source: DocumentSource) -> list[Document]:
        """Return the documents that `source` extends, base first, followed by `source` itself.

        Raises:
            UnknownNameError: `source` is a bare name that is neither a built-in document nor a file.
            ConfigError: A document is unreadable or malformed, or `extends` is invalid or cyclic.
        """
        chain = [self._read_document(source, Path())]
        while (base_source := chain[-1].content.pop("extends", None)) is not None:
            location = chain[-1].get_source_location("extends")
            try:
                if not isinstance(base_source, str | os.PathLike):
                    raise ConfigError(f"`extends` takes the name or file of one {self.document_kind}")
                if len(chain) > MAX_EXTENDS_DEPTH:
                    raise ConfigError(
                        f"`extends` is nested deeper than the limit of {MAX_EXTENDS_DEPTH}; "
                        f"does a {self.document_kind} extend itself?"
                    )
                chain.append(self._read_document(base_source, location.base_directory))
            except SpikelineError as error:
                raise ConfigError(f"{location.label}: {error}") from None
        return chain[::-1]

    def _read_document(self, source: DocumentSource, base_directory: Path) -> Document:
        if isinstance(source, Mapping):
            return Document(dict(source), {(): SourceLocation(self.document_kind, Path.cwd())})
        name, built_in_names = os.fspath(source), self.list_names()
        path = self.directory / f"{name}.yaml" if name in built_in_names else base_directory / os.path.expanduser(name)
        if not path.exists() and not path.suffix and "/" not in name:
            raise make_unknown_name_error(self.document_kind, name, built_in_names)
        try:
            with path.open("rb") as file:
                content, line_numbers = load_yaml(file.read(MAX_YAML_BYTES + 1), str(path))
        except OSError as error:
            raise ConfigError(f"cannot read the {self.document_kind} {path}: {error.strerror}") from None
        if not isinstance(content, dict):
            raise ConfigError(f"{path}:{line_numbers[()]}: a {self.document_kind} must be a mapping of keys to values")
        directory = path.absolute().parent
        return Document(
            content, {key: SourceLocation(f"{path}:{line}", directory) for key, line in line_numbers.items()}
        )


def merge_documents(base: Document, child: Document) -> Document:
    """Return `base` updated with `child`. Mappings are merged recursively, and all other values are replaced."""
    child_locations = {path: child.get_source_location(*path) for path in _iterate_key_paths(child.content, ())}
    return Document(_merge_values(base.content, child.content), base.source_locations | child_locations)


def _merge_values(base: Any, update: Any) -> Any:
    if isinstance(base, dict) and isinstance(update, dict):
        return base | {key: _merge_values(base.get(key), value) for key, value in update.items()}
    return update


def _iterate_key_paths(value: Any, path: KeyPath) -> Iterator[KeyPath]:
    """Yield `path`, and the path of every value nested in `value`."""
    yield path
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield from _iterate_key_paths(item, (*path, key))
