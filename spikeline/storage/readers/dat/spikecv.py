"""Reads the frame size from SpikeCV's `config.yaml`, which is in a dataset's root directory."""

from __future__ import annotations

from typing import Any

from spikeline.config.yaml_loader import MAX_YAML_BYTES, load_yaml
from spikeline.core.units import parse_size
from spikeline.errors import InputError, SpikelineError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location

MAX_SEARCH_DEPTH = 4  # directories, from the one that holds the recording upward
SIZE_KEYS = ("spike_w", "spike_h")


def read_configured_size(file: Location) -> tuple[tuple[int, int], Location] | None:
    """Return the (width, height) in the nearest `config.yaml` above `file` and its location, or None.

    Files of that name that belong to other programs are skipped.
    """
    directory = file
    for _ in range(MAX_SEARCH_DEPTH):
        directory = directory.parent
        if bool(directory.local_path) != bool(file.local_path):  # above a URL's bucket or host
            break
        config = directory / "config.yaml"
        try:
            file_info = config.stat()
            if not file_info or file_info.is_directory or file_info.size > MAX_YAML_BYTES:
                continue
            document, _ = load_yaml(config.read(), str(config))
        except SpikelineError:  # unreadable, or another program's file: the size is then detected from the content
            continue
        if isinstance(document, dict) and document.keys() & SIZE_KEYS:
            return _parse_configured_size(document, config), config
    return None


def _parse_configured_size(document: dict[str, Any], config: Location) -> tuple[int, int]:
    try:
        if not all(key in document for key in SIZE_KEYS):
            raise InputError(f"it needs both {' and '.join(SIZE_KEYS)}")
        return parse_size("x".join(str(document[key]).removesuffix(".0") for key in SIZE_KEYS))
    except SpikelineError as error:
        raise InputError(
            f"cannot read the frame size from {config}: {error}. Correct the file, or give {format_parameter('size')}"
        ) from None
