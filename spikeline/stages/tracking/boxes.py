"""Geometry of boxes, which are float64 arrays of left, top, right and bottom, in pixels."""

from __future__ import annotations

import numpy as np

OUTWARD = np.array([-1.0, -1, 1, 1])  # the sign of the direction in which each edge makes a box larger


def compute_area(box: np.ndarray) -> float:
    """Return the area of `box`, or 0 if it is empty."""
    left, top, right, bottom = box.tolist()
    return max(right - left, 0) * max(bottom - top, 0)


def intersect_boxes(box: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the box that is inside both. It may be empty."""
    return np.minimum(box * OUTWARD, other * OUTWARD) * OUTWARD


def enclose_boxes(boxes: list[np.ndarray]) -> np.ndarray:
    """Return the smallest box that contains all of `boxes`."""
    return (np.array(boxes) * OUTWARD).max(0) * OUTWARD


def compute_coverage(box: np.ndarray, cover: np.ndarray) -> float:
    """Return the fraction of `box` that is inside `cover`, or 0 if `box` is empty."""
    area = compute_area(box)
    return area and compute_area(intersect_boxes(box, cover)) / area
