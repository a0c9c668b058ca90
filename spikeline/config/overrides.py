"""Parses a `KEY=VALUE` override of a graph or a training config."""

from __future__ import annotations

import re
from typing import Any

from spikeline.config.yaml_loader import load_yaml
from spikeline.errors import ParameterError
from spikeline.parameters import format_parameter

# A value is parsed as YAML if it starts with a bracket or a quote, or is one word or number.
# Any other value is literal text, so that a path may contain "#".
_YAML_VALUE = re.compile(r"""[\[{'"].*|[-+.]*\w[-+.\w]*|~|""", re.DOTALL)


def parse_override(override: str) -> tuple[str, Any]:
    """Split one override into its key and its value.

    Args:
        override: `KEY=VALUE`. Spaces around the key and the value are dropped.

    Returns:
        The dotted key, and the value: a number, a boolean, None, a list, a mapping or quoted text as in a YAML
        file, and otherwise the text as it was typed.

    Raises:
        ParameterError: The key or the `=` is missing.
        ConfigError: A value in brackets or quotes is not valid YAML.
    """
    key, separator, text = (part.strip() for part in override.partition("="))
    if not key or not separator:
        raise ParameterError(
            f"{format_parameter('set', override)} is not KEY=VALUE, such as STAGE.PARAM=VALUE for a graph"
        )
    return key, load_yaml(text, format_parameter("set", key))[0] if _YAML_VALUE.fullmatch(text) else text
