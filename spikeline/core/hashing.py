"""Hashes of files and of JSON values, from which fingerprints are built."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from spikeline.errors import InputError


def map_paths(value: Any, transform: Callable[[Path], Any]) -> Any:
    """Return a copy of `value` with `transform` applied to every `Path`, including those in containers and models."""
    if isinstance(value, Path):
        return transform(value)
    if isinstance(value, BaseModel):
        return value.model_copy(update=map_paths(dict(value), transform))
    if isinstance(value, dict):
        return {key: map_paths(item, transform) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map_paths(item, transform) for item in value)
    return value


def hash_file(path: Path) -> str:
    """Return "sha256:" and the hex digest of the file at `path`.

    Raises:
        InputError: The file cannot be read.
    """
    try:
        status = path.stat()
        return _hash_file_version(path.resolve(), status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@lru_cache(64)
def _hash_file_version(path: Path, size: int, mtime_ns: int) -> str:
    """Hash the file. `size` and `mtime_ns` are cache keys only, so that a modified file is hashed again."""
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: Any) -> str:
    """Return 32 hex digits of the SHA-256 of `value` as JSON with sorted keys. Stores hold these hashes."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
