"""Finds the one flow that aligns a set of pixels with the previous and the next image."""

from __future__ import annotations

import numpy as np

from spikeline.core.compile_cache import compile_cached


@compile_cached(nogil=True, error_model="numpy")
def search_translation(images: np.ndarray, y: np.ndarray, x: np.ndarray, radius: int) -> np.ndarray:
    """Return the flow of whole pixels, float64 (2,), with the least absolute brightness error at `y` and `x`.

    Args:
        images: (image, y, x): the current image, the previous one, and optionally the next one. The edges are
            replicated.
        y: The row of each pixel.
        x: The column of each pixel.
        radius: The largest flow along each axis, in pixels.
    """
    image_count, height, width = images.shape
    best_flow, best_error = np.zeros(2), np.inf
    for flow_y in range(-radius, radius + 1):
        for flow_x in range(-radius, radius + 1):
            error = 0.0
            for pixel in range(len(y)):
                for index in range(1, image_count):
                    sign = 3 - 2 * index
                    row = min(max(y[pixel] + sign * flow_y, 0), height - 1)
                    column = min(max(x[pixel] + sign * flow_x, 0), width - 1)
                    error += abs(images[index, row, column] - images[0, y[pixel], x[pixel]])
                if error >= best_error:
                    break
            if error < best_error:
                best_flow[0], best_flow[1], best_error = flow_x, flow_y, error
    return best_flow


@compile_cached(nogil=True, error_model="numpy")
def sum_translation_equations(
    images: np.ndarray, y: np.ndarray, x: np.ndarray, weights: np.ndarray, flow: np.ndarray, tolerances: np.ndarray
) -> np.ndarray:
    """Return the normal equations of one robust Lucas-Kanade step for a flow that all given pixels share.

    Args:
        images: (image, y, x): the current image, the previous one, and optionally the next one.
        y: The row of each pixel.
        x: The column of each pixel.
        weights: The weight of each pixel.
        flow: (2,): the current estimate of the flow to the previous image, in pixels.
        tolerances: (2,): the brightness error and the misalignment in pixels at which a pixel becomes an outlier.

    Returns:
        (2, 3): the matrix and the right-hand side, whose solution is the correction of `flow`.
    """
    image_count, height, width = images.shape
    equations = np.zeros((2, 3))
    for pixel in range(len(weights)):
        row, column = y[pixel], x[pixel]
        if not (0 < row < height - 1 and 0 < column < width - 1):
            continue
        change = squared_error = 0.0
        for index in range(1, image_count):
            sign = 3 - 2 * index
            sample_x, sample_y = column + sign * flow[0], row + sign * flow[1]
            if not (0 <= sample_x < width - 1 and 0 <= sample_y < height - 1):
                squared_error = np.inf
                break
            left, top = int(sample_x), int(sample_y)
            x_weight, y_weight = sample_x - left, sample_y - top
            upper = images[index, top, left] * (1 - x_weight) + images[index, top, left + 1] * x_weight
            lower = images[index, top + 1, left] * (1 - x_weight) + images[index, top + 1, left + 1] * x_weight
            residual = upper + (lower - upper) * y_weight - images[0, row, column]
            change += sign * residual / (image_count - 1)
            squared_error += residual * residual
        dx = (images[0, row, column + 1] - images[0, row, column - 1]) / 2
        dy = (images[0, row + 1, column] - images[0, row - 1, column]) / 2
        squared_tolerance = tolerances[0] ** 2 + tolerances[1] ** 2 * (dx * dx + dy * dy)
        weight = weights[pixel] * (squared_tolerance / (squared_tolerance + squared_error)) ** 2
        for axis, derivative in enumerate((dx, dy)):
            equations[axis, 0] += weight * derivative * dx
            equations[axis, 1] += weight * derivative * dy
            equations[axis, 2] -= weight * derivative * change
    return equations
