"""Builds a network whose weights will be loaded, without allocating or initializing its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _SkipInitialization(TorchFunctionMode):
    """Skips the functions of `torch.nn.init`. On the meta device they import SymPy, which takes 0.4 s."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs and getattr(function, "__module__", None) == torch.nn.init.__name__:
            return kwargs["tensor"]
        return function(*args, **(kwargs or {}))


@contextmanager
def create_empty_parameters() -> Iterator[None]:
    """Return a context in which modules are built on the meta device."""
    with torch.device("meta"), _SkipInitialization():
        yield
