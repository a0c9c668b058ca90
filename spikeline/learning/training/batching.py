"""Builds a batch from examples that are named tuples of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def concatenate_examples[Example: tuple[Any, ...]](examples: Sequence[Example], device: str) -> Example:
    """Concatenate each tensor of `examples` along its first axis, on `device`. A field may be a named tuple too."""
    fields = [
        concatenate_examples(values, device) if isinstance(values[0], tuple) else torch.cat(values).to(device)
        for values in zip(*examples, strict=True)
    ]
    return type(examples[0])(*fields)
