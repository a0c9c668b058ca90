"""Loads untrusted YAML with size limits and YAML 1.2 scalars, and records the line number of every key."""

from __future__ import annotations

import re
from typing import Any

import yaml

from spikeline.core.units import format_bytes
from spikeline.errors import ConfigError

MAX_YAML_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUE_COUNT = 100_000  # with every alias expanded

type KeyPath = tuple[str | int, ...]  # the mapping keys and list indices that lead to a value


class _Yaml12Loader(yaml.SafeLoader):
    """Resolves scalars as YAML 1.2 does. In PyYAML's default, YAML 1.1, 1e-3 is text, 010 is 8 and `no` is false."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d+",
    "float": r"[-+]?(\.\d+|\d+(\.\d*)?)([eE][-+]?\d+)?",
    "merge": r"<<",
}.items():
    _Yaml12Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
_Yaml12Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def load_yaml(text: bytes | str, source_name: str) -> tuple[Any, dict[KeyPath, int]]:
    """Parse one YAML document.

    Args:
        text: The document. Bytes may be UTF-8 or UTF-16.
        source_name: The file or parameter that `text` came from, for error messages.

    Returns:
        The content, and the line number of each key and list item by its key path.

    Raises:
        ConfigError: `text` is malformed, exceeds a limit, or has a duplicate key or a custom tag.
    """
    if len(text) > MAX_YAML_BYTES:
        raise ConfigError(f"{source_name} is larger than the limit of {format_bytes(MAX_YAML_BYTES)}")
    line_numbers: dict[KeyPath, int] = {(): 1}
    remaining_value_count = MAX_VALUE_COUNT

    def make_error(node: yaml.Node, problem: str) -> ConfigError:
        return ConfigError(f"{source_name}:{node.start_mark.line + 1}: {problem}")

    def collect_entries(node: yaml.MappingNode, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Return the key node and the value node by key, with `<<` merge keys expanded."""
        explicit: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        inherited: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            check_limits(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                raise make_error(key, "a key must be a scalar")
            if key.tag.endswith(":merge") and isinstance(value, yaml.MappingNode):
                inherited |= collect_entries(value, depth + 1)
            elif key.value in explicit:
                first_line = explicit[key.value][0].start_mark.line + 1
                raise make_error(key, f"duplicate key {key.value!r}, first on line {first_line}")
            else:
                explicit[key.value] = key, value
        return inherited | explicit

    def check_limits(node: yaml.Node, depth: int) -> None:
        nonlocal remaining_value_count
        remaining_value_count -= 1
        if depth > MAX_DEPTH:
            raise make_error(node, f"nested deeper than the limit of {MAX_DEPTH}")
        if remaining_value_count < 0:
            raise make_error(node, f"more than the limit of {MAX_VALUE_COUNT:,} values, with aliases expanded")

    def construct_value(node: yaml.Node, path: KeyPath, key_node: yaml.Node) -> Any:
        check_limits(node, len(path))
        line_numbers[path] = key_node.start_mark.line + 1
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise make_error(node, f"the tag {node.tag} is not allowed")
        if isinstance(node, yaml.MappingNode):
            items = collect_entries(node, len(path)).items()
            return {key: construct_value(value, (*path, key), key_node) for key, (key_node, value) in items}
        if isinstance(node, yaml.SequenceNode):
            return [construct_value(item, (*path, index), item) for index, item in enumerate(node.value)]
        return loader.construct_object(node)

    try:
        loader = _Yaml12Loader(text)
        root = loader.get_single_node()
        return (construct_value(root, (), root) if root else None), line_numbers
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{source_name}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        raise ConfigError(f"{source_name} is not YAML text: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise ConfigError(f"{source_name} is nested deeper than the limit of {MAX_DEPTH}") from None
