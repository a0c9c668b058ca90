"""Conversion of arrays and tensors, without importing torch."""

from __future__ import annotations

from typing import Any

import numpy as np


def to_numpy(values: Any) -> np.ndarray:
    """Return `values`, an array-like or a tensor on any device, as a NumPy array."""
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def sort_neighbors(image: np.ndarray) -> np.ndarray:
    """Return the values of each pixel's eight neighbors in ascending order, with shape (8, y, x)."""
    padded, (height, width) = np.pad(image, 1, "reflect"), image.shape
    shifted = [padded[y : y + height, x : x + width] for y in range(3) for x in range(3) if (y, x) != (1, 1)]
    return np.moveaxis(np.sort(np.stack(shifted, axis=-1)), -1, 0)
