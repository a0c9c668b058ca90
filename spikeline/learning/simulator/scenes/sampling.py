"""Interpolation of an image at arbitrary points, which is most of the cost of rendering a scene."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.core.compile_cache import compile_cached
from spikeline.stages.networks.warping import InterpolationMode

CUBIC_COEFFICIENT = np.float32(-0.75)  # that of `grid_sample`


def sample_image(image: Tensor, points: Tensor, mode: InterpolationMode) -> Tensor:
    """Interpolate `image`, which is extended by reflection.

    Args:
        image: float32 (y, x).
        points: complex64 (time, y, x): x + iy, in pixels from the center of `image`.
        mode: The interpolation.

    Returns:
        float32 with the shape of `points`.
    """
    if not image.is_cpu:
        return sample_image_with_torch(image, points, mode)
    values = torch.empty(points.shape)
    kernel = _sample_bicubic if mode == "bicubic" else _sample_bilinear
    kernel(image.contiguous().numpy(), points.contiguous().view(-1).numpy(), values.view(-1).numpy())
    return values


def sample_image_with_torch(
    image: Tensor, points: Tensor, mode: InterpolationMode, padding: str = "reflection"
) -> Tensor:
    """Compute `sample_image` on any device, with any `padding` mode of `grid_sample`."""
    height, width = image.shape
    grid = torch.view_as_real(points) * image.new_tensor([2 / width, 2 / height])
    return F.grid_sample(image.expand(len(grid), 1, -1, -1), grid, mode, padding, align_corners=False)[:, 0]


@compile_cached(inline="always")
def _reflect_index(index: int, size: int) -> np.uint64:
    if not 0 <= index < size:
        index %= 2 * size
        index = min(index, 2 * size - 1 - index)
    return np.uint64(index)


@compile_cached(inline="always")
def _split_coordinate(coordinate: np.float32, size: int) -> tuple[int, np.float32]:
    """Return the index of the last pixel at or before a `coordinate` from the center, and the distance from it."""
    position = abs(coordinate + np.float32(size / 2))  # reflection about the first edge is exact for the interpolant
    if position > size:
        period = np.float32(2 * size)
        position = abs(position - period * np.floor(position / period + np.float32(0.5)))
    position -= np.float32(0.5)
    floor = np.floor(position)
    return int(floor), position - floor


@compile_cached(inline="always")
def _compute_cubic_weights(fraction: np.float32) -> tuple[np.float32, ...]:
    one, a = np.float32(1), CUBIC_COEFFICIENT
    rest = one - fraction
    first, last = a * fraction * rest * rest, a * rest * fraction * fraction
    second = ((a + np.float32(2)) * fraction - (a + np.float32(3))) * fraction * fraction + one
    return first, second, one - first - second - last, last


@compile_cached(nogil=True, fastmath=True, error_model="numpy")
def _sample_bilinear(image: np.ndarray, points: np.ndarray, values: np.ndarray) -> None:
    height, width = image.shape
    for index, point in enumerate(points):
        (x, x_fraction), (y, y_fraction) = _split_coordinate(point.real, width), _split_coordinate(point.imag, height)
        left, right = _reflect_index(x, width), _reflect_index(x + 1, width)
        top, bottom = _reflect_index(y, height), _reflect_index(y + 1, height)
        upper = image[top, left] + x_fraction * (image[top, right] - image[top, left])
        lower = image[bottom, left] + x_fraction * (image[bottom, right] - image[bottom, left])
        values[index] = upper + y_fraction * (lower - upper)


@compile_cached(nogil=True, fastmath=True, error_model="numpy")
def _sample_bicubic(image: np.ndarray, points: np.ndarray, values: np.ndarray) -> None:
    height, width = image.shape
    for index, point in enumerate(points):
        (x, x_fraction), (y, y_fraction) = _split_coordinate(point.real, width), _split_coordinate(point.imag, height)
        x_weights, y_weights = _compute_cubic_weights(x_fraction), _compute_cubic_weights(y_fraction)
        a, b = _reflect_index(x - 1, width), _reflect_index(x, width)
        c, d = _reflect_index(x + 1, width), _reflect_index(x + 2, width)
        total = np.float32(0)
        for tap in range(4):
            row = _reflect_index(y + tap - 1, height)
            total += y_weights[tap] * (
                x_weights[0] * image[row, a]
                + x_weights[1] * image[row, b]
                + x_weights[2] * image[row, c]
                + x_weights[3] * image[row, d]
            )
        values[index] = total
