"""Hashes Python values reproducibly across processes. A pickle would depend on object identity and the hash seed."""

from __future__ import annotations

import copyreg
import hashlib
import io
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from spikeline.core.hashing import hash_file, hash_json

_SCALAR_TYPES = (type(None), type(...), bool, int, float, complex, str, range)
# The content of these types cannot affect a result.
_RESOURCE_TYPES = (type(threading.Lock()), type(threading.RLock()), threading.local, Executor)


class OpaqueValueError(Exception):
    """A value's content cannot be read."""


def is_code(value: object) -> bool:
    """Return whether `value` is a module, a class, a function, or a wrapper such as a Numba dispatcher."""
    return isinstance(value, ModuleType | type | FunctionType) or "__wrapped__" in getattr(value, "__dict__", ())


class ValueHasher:
    """Hashes values by their content.

    Args:
        describe_code: Returns the string that represents a value for which `is_code` is true.
    """

    def __init__(self, describe_code: Callable[[Any], str]) -> None:
        self._describe_code = describe_code
        self._digests: dict[int, tuple[object, str]] = {}  # by id; holding the value keeps its id from being reused

    def hash_value(self, value: Any) -> str:
        """Return the digest of `value`. A `Path` that names a file is hashed by that file's content.

        Raises:
            OpaqueValueError: `value` holds an object that cannot be pickled.
        """
        if type(value) in _SCALAR_TYPES:
            return repr(value)
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "cycle"
            self._digests[id(value)] = value, hash_json([type(value).__qualname__, self._describe_content(value)])
        return self._digests[id(value)][1]

    def _describe_content(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if is_code(value):
            return self._describe_code(value)
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(value).hexdigest()
        if type(value) in (list, tuple):
            return [self.hash_value(item) for item in value]
        if type(value) in (set, frozenset):
            return sorted(map(self.hash_value, value))
        if type(value) in (dict, MappingProxyType, np.lib.npyio.NpzFile):
            return self.hash_value(list(value.items()))
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.ravel().view(np.uint8)).hexdigest()]
        if isinstance(value, Path):
            return hash_file(value) if value.is_file() else str(value)
        if isinstance(value, _RESOURCE_TYPES) or (isinstance(value, io.IOBase) and not value.readable()):
            return None
        try:
            if torch and isinstance(value, torch.Tensor):
                content = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
                return [str(value.dtype), list(value.shape), self.hash_value(content)]
            if torch and isinstance(value, torch.jit.ScriptModule):
                return [str(value.inlined_graph), self.hash_value(list(value.state_dict().items()))]
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:  # each library raises its own exception types
            raise OpaqueValueError(type(value).__qualname__) from error
        if isinstance(reduced, str):
            return reduced
        return [self.hash_value(list(part) if isinstance(part, Iterator) else part) for part in reduced]
