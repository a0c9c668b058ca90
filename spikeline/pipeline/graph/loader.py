"""Reads a graph, and applies `extends` and the overrides. The result is not yet validated."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from spikeline.config.documents import Document, DocumentRegistry, DocumentSource, merge_documents
from spikeline.errors import ParameterError, make_unknown_name_error
from spikeline.parameters import format_parameter

BUILT_IN_GRAPHS = DocumentRegistry("graph", Path(__file__).parents[2] / "graphs")

list_built_in_graphs = BUILT_IN_GRAPHS.list_names

type GraphSource = DocumentSource


def read_graph(
    source: GraphSource, overrides: Mapping[str, Any], save: Iterable[str] | None = None
) -> tuple[Document, set[str]]:
    """Read a graph without validating it.

    Args:
        source: The name of a built-in graph, the path of a YAML file, or a mapping of the same form.
        overrides: Values by `STAGE.PARAM` or `STAGE.resources.NAME`. More dots select a key within a parameter.
        save: If not None, the edges that replace the graph's `save`.

    Returns:
        The merged document, and the names of the stages that `source` itself mentions rather than inherits.
    """
    chain = BUILT_IN_GRAPHS.read_extends_chain(source)
    declared_stage_names = set(_get_stage_entries(chain[-1]))
    document = reduce(_extend_graph, chain)
    for key, value in overrides.items():
        _apply_stage_override(document, key, value)
    if save is not None:
        document.apply_override(("save",), list(save), format_parameter("save"))
    return document, declared_stage_names


def _extend_graph(base: Document, child: Document) -> Document:
    """Merge two graphs. In `child`, a new `type` replaces the whole stage, and `null` removes it."""
    base_entries = _get_stage_entries(base)
    for name, entry in _get_stage_entries(child).items():
        base_entry = base_entries.get(name)
        has_type = isinstance(entry, dict) and "type" in entry
        if has_type and isinstance(base_entry, dict) and entry["type"] != base_entry.get("type"):
            del base_entries[name]  # the inputs and parameters of the old type do not apply to the new type
    if child.content.get("stages") is None:
        child.content.pop("stages", None)
    merged = merge_documents(base, child)
    if entries := _get_stage_entries(merged):
        merged.content["stages"] = {name: entry for name, entry in entries.items() if entry is not None}
    return merged


def _apply_stage_override(document: Document, key: str, value: Any) -> None:
    stage_name, *keys = key.split(".")
    label, entries = format_parameter("set", key), _get_stage_entries(document)
    if not keys:
        raise ParameterError(f"{label}: write STAGE.PARAM=VALUE")
    if stage_name not in entries:
        raise ParameterError(f"{label}: {make_unknown_name_error('stage', stage_name, entries)}")
    if keys[0] != "resources":
        keys.insert(0, "params")
    document.apply_override(("stages", stage_name, *keys), value, label)


def _get_stage_entries(document: Document) -> dict[str, Any]:
    """Return `stages`, or an empty dict if it is missing or not a mapping, which validation reports later."""
    entries = document.content.get("stages")
    return entries if isinstance(entries, dict) else {}
