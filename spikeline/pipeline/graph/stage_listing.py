"""Describes the registered stages: as text for `spikeline stages`, and as a JSON Schema for editors."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from spikeline.core.series import COLOR_IMAGE, RECORDING, Kind
from spikeline.pipeline.graph.schema import GraphConfig
from spikeline.stages.base import Stage
from spikeline.stages.registry import find_stage, get_registered_stages


def describe_stage(name: str) -> str:
    """Return the signature, the first docstring line and the parameters of the stage type `name`."""
    stage_class = find_stage(name, Path.cwd())
    signature = f"{name}({_format_ports(stage_class.inputs)}) -> {_format_ports(stage_class.get_output_kinds())}"
    tags = [tag for tag, applies in (("stateful", stage_class.stateful), ("GPU", stage_class.uses_gpu)) if applies]
    summary = inspect.cleandoc(stage_class.__doc__ or "").partition("\n")[0]
    lines = [f"{signature}  [{', '.join(tags)}]" if tags else signature, f"    {summary}"]
    for key, field in stage_class.model_fields.items():
        default = " (required)" if field.is_required() else f" = {field.get_default(call_default_factory=True)}"
        lines.append(f"    {key}{default}{f': {field.description}' if field.description else ''}")
    return "\n".join(lines)


def build_graph_schema() -> dict[str, Any]:
    """Return the JSON Schema of a graph file, with the inputs and parameters of every registered stage.

    No key is required, because a graph that extends another gives only the values that differ.
    """
    schema = GraphConfig.model_json_schema()
    stage_classes = {name: find_stage(name, Path.cwd()) for name in get_registered_stages()}
    entry_schema = schema["$defs"]["StageConfig"]
    del schema["required"], entry_schema["required"]
    entry_schema["properties"]["type"] |= {"anyOf": [{"enum": list(stage_classes)}, {"pattern": ":"}]}
    entry_schema["allOf"] = [
        {
            "if": {"properties": {"type": {"const": name}}, "required": ["type"]},
            "then": _build_stage_schema(stage_class, schema["$defs"]),
        }
        for name, stage_class in stage_classes.items()
    ]
    nullable_entry = {"anyOf": [{"$ref": "#/$defs/StageConfig"}, {"type": "null"}]}  # null removes an inherited stage
    schema["properties"]["stages"] = {"type": "object", "additionalProperties": nullable_entry}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema | {"title": "spikeline graph"}


def _build_stage_schema(stage_class: type[Stage], definitions: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of the stage's `params` and `inputs`, and add its nested models to `definitions`."""
    params = stage_class.model_json_schema()
    params.pop("required", None)
    definitions |= params.pop("$defs", {})
    ports = {
        port: {"type": "string", "description": kind.name}
        for port, kind in stage_class.inputs.items()
        if kind != RECORDING
    }
    return {"properties": {"params": params, "inputs": {"properties": ports, "additionalProperties": False}}}


def _format_ports(kinds: dict[str, Kind]) -> str:
    labels = {port: str(kind) if kind == COLOR_IMAGE else kind.name for port, kind in kinds.items()}
    return ", ".join(label if port in ("", label) else f"{port}: {label}" for port, label in labels.items())
