"""Kernels of the variational flow refinement. Each runs on one thread, and all arrays are contiguous float32.

A motion field has shape (4, y, x): the x and y of the velocity, then the x and y of the offset. The flow to the
previous image is offset + velocity, and the flow to the next image is offset - velocity, both in pixels.
"""

from __future__ import annotations

import numpy as np

from spikeline.core.compile_cache import compile_cached

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
EPSILON = np.float32(1e-12)
OUTSIDE = np.float32(1e6)  # a residual that is so large that robust weights ignore it

# Python's error model checks each divisor for zero, which prevents vectorization.
float_kernel = compile_cached(nogil=True, error_model="numpy", fastmath={"contract"})


@float_kernel
def compute_residuals(images: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Return the previous and the next image, warped by `motion`, minus the current image.

    Args:
        images: (image, y, x): the current image, the previous one, and optionally the next one.
        motion: The motion field, (4, y, x).

    Returns:
        (image - 1, y, x). It is `OUTSIDE` where a flow ends outside the frame.
    """
    image_count, height, width = images.shape
    residuals = np.empty((image_count - 1, height, width), np.float32)
    corners, scratch = np.empty(width, np.uint32), np.empty((6, width), np.float32)
    for index in range(image_count - 1):
        sign, plane = np.float32(1 - 2 * index), images[index + 1]
        for y in range(height):
            for component in range(2):
                for x in range(width):
                    scratch[component, x] = motion[2 + component, y, x] + sign * motion[component, y, x]
            _sample_row(plane, y, corners, scratch)
            for x in range(width):
                residual = scratch[2, x] - images[0, y, x]
                residuals[index, y, x] = residual if scratch[3, x] > 0 else OUTSIDE
    return residuals


@float_kernel
def average_along_flow(planes: np.ndarray, flow: np.ndarray, scales: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of `planes`, each sampled at every pixel plus its scale times `flow`, as (y, x).

    Args:
        planes: (plane, y, x).
        flow: (2, y, x), in pixels.
        scales: (plane,). One must be 0, because samples outside the frame are omitted.
        weights: (plane,).
    """
    plane_count, height, width = planes.shape
    means, totals = np.zeros((height, width), np.float32), np.empty(width, np.float32)
    corners, scratch = np.empty(width, np.uint32), np.empty((6, width), np.float32)
    for y in range(height):
        totals.fill(0)
        for index in range(plane_count):
            scale, weight = scales[index], weights[index]
            for component in range(2):
                for x in range(width):
                    scratch[component, x] = scale * flow[component, y, x]
            _sample_row(planes[index], y, corners, scratch)
            for x in range(width):
                means[y, x] += weight * scratch[3, x] * scratch[2, x]
                totals[x] += weight * scratch[3, x]
        for x in range(width):
            means[y, x] /= totals[x]
    return means


@float_kernel
def _sample_row(plane: np.ndarray, y: int, corners: np.ndarray, scratch: np.ndarray) -> None:
    """Sample `plane` bilinearly at the pixels of row `y`, displaced by the x and y in rows 0 and 1 of `scratch`.

    Row 2 of `scratch` receives the samples, and row 3 is 1 inside the frame and 0 outside it.
    """
    height, width = plane.shape
    last_column, last_row = np.float32(width - 1), np.float32(height - 1)
    for x in range(width):  # separate from the gathers, so that LLVM vectorizes it
        target_x, target_y = np.float32(np.int32(x)) + scratch[0, x], np.float32(y) + scratch[1, x]
        column, row = min(max(ZERO, target_x), last_column), min(max(ZERO, target_y), last_row)
        left, top = np.floor(max(min(column, last_column - ONE), ZERO)), np.floor(max(min(row, last_row - ONE), ZERO))
        corners[x] = np.int32(top) * np.int32(width) + np.int32(left)
        scratch[3, x] = ONE if abs(target_x - column) + abs(target_y - row) < HALF else ZERO
        scratch[4, x], scratch[5, x] = column - left, row - top
    flat_plane, x_step, y_step = plane.reshape(-1), np.uintp(width > 1), np.uintp(width * (height > 1))
    for x in range(width):
        corner = np.uintp(corners[x])
        upper, lower = flat_plane[corner], flat_plane[corner + y_step]
        upper += scratch[4, x] * (flat_plane[corner + x_step] - upper)
        lower += scratch[4, x] * (flat_plane[corner + y_step + x_step] - lower)
        scratch[2, x] = upper + scratch[5, x] * (lower - upper)


@float_kernel
def compute_link_weights(image: np.ndarray, motion: np.ndarray, step: int, scales: np.ndarray) -> np.ndarray:
    """Return the smoothness weight between each pixel and the pixel `step` later in the flattened frame.

    Args:
        image: The flattened image.
        motion: The flattened motion field, (4, pixel).
        step: 1 for horizontal links, or the width for vertical links.
        scales: The reciprocal squares of three differences: of velocity at which the penalty becomes linear, of
            velocity at which a link breaks, and of the image at which it counts as an edge.
    """
    weights = np.zeros_like(image)
    linear_scale, break_scale, edge_scale = scales[0], scales[1], scales[2]
    velocity_x, velocity_y = motion[0], motion[1]
    other_x, other_y, other_image = velocity_x[step:], velocity_y[step:], image[step:]
    for index in range(len(other_image)):
        x, y = other_x[index] - velocity_x[index], other_y[index] - velocity_y[index]
        edge = other_image[index] - image[index]
        jump = (x * x + y * y) * (ONE + edge_scale * edge * edge)
        weights[index] = ONE / (np.sqrt(ONE + linear_scale * jump) * (ONE + break_scale * jump))
    return weights


@float_kernel
def solve_field(
    field: np.ndarray,
    gradient: np.ndarray,
    residual: np.ndarray,
    data_weight: np.ndarray,
    links: np.ndarray,
    iteration_count: int,
    relaxation: np.float32,
) -> np.ndarray:
    """Minimize a weighted Horn-Schunck energy by Jacobi iterations with momentum, and return the new field.

    The energy is the sum of `data_weight * (residual + gradient . (result - field))**2` over the pixels, and of the
    link weight times the squared difference of the result over the pairs of adjacent pixels.

    Args:
        field: The initial vectors, (2, y, x).
        gradient: The x and y derivatives of the image, (2, y, x).
        residual: The brightness error at `field`, (y, x).
        data_weight: (y, x).
        links: (2, y, x): the weights to the right and the lower neighbor, which are 0 at the frame's border.
        iteration_count: The number of iterations.
        relaxation: The over-relaxation factor, from 1 to below 2.
    """
    _, height, width = field.shape
    size = height * width
    # Flattened planes with a row of zeros before and after, so that the loops need no border cases.
    padded = np.zeros((6, size + 2 * width), np.float32)
    for component in range(2):
        _copy(field[component].reshape(-1), padded[component, width:])
        _copy(field[component].reshape(-1), padded[2 + component, width:])
        _copy(links[component].reshape(-1), padded[4 + component, width:])
    left, right, up, down = padded[4, width - 1 :], padded[4, width:], padded[5], padded[5, width:]
    dx, dy = gradient[0].reshape(-1), gradient[1].reshape(-1)
    errors, weights = residual.reshape(-1), data_weight.reshape(-1)
    normalizers, gains, targets = np.empty(size, np.float32), np.empty(size, np.float32), np.empty(size, np.float32)
    field_x, field_y = field[0].reshape(-1), field[1].reshape(-1)
    for i in range(size):
        normalizers[i] = ONE / (left[i] + right[i] + up[i] + down[i] + EPSILON)
    for i in range(size):
        weight = weights[i] * normalizers[i]
        gains[i] = weight / (ONE + weight * (dx[i] * dx[i] + dy[i] * dy[i]))
        targets[i] = dx[i] * field_x[i] + dy[i] * field_y[i] - errors[i]
    source = 0
    for iteration in range(iteration_count):
        # The last iteration uses no momentum, which would leave a checkerboard pattern.
        factor = relaxation if 0 < iteration < iteration_count - 1 else ONE
        x_up, y_up = padded[source], padded[source + 1]
        x_left, x_right, x_down = x_up[width - 1 :], x_up[width + 1 :], x_up[2 * width :]
        y_left, y_right, y_down = y_up[width - 1 :], y_up[width + 1 :], y_up[2 * width :]
        source = 2 - source
        out_x, out_y = padded[source, width:], padded[source + 1, width:]
        for i in range(size):
            x = (left[i] * x_left[i] + right[i] * x_right[i] + up[i] * x_up[i] + down[i] * x_down[i]) * normalizers[i]
            y = (left[i] * y_left[i] + right[i] * y_right[i] + up[i] * y_up[i] + down[i] * y_down[i]) * normalizers[i]
            correction = gains[i] * (targets[i] - dx[i] * x - dy[i] * y)
            new_x, new_y = x + correction * dx[i], y + correction * dy[i]
            out_x[i], out_y[i] = out_x[i] + factor * (new_x - out_x[i]), out_y[i] + factor * (new_y - out_y[i])
    result = np.empty_like(field)
    for component in range(2):
        _copy(padded[source + component, width : width + size], result[component].reshape(-1))
    return result


@float_kernel
def sum_affine_equations(samples: np.ndarray, affine: np.ndarray, radius: float, flow_weight: float) -> np.ndarray:
    """Return the normal equations of one reweighted least-squares fit of an affine flow, as float64 (6, 7).

    Args:
        samples: (sample, 8): x, y, the flow's x and y, the gradient's x and y, the residual and the data weight.
        affine: The current fit, float64 (2, 3): the coefficients of x, y and 1 for each component of the flow.
        radius: The distance from the fit, in pixels, at which a sample's weight is a quarter.
        flow_weight: The weight of the squared distance from a sample's flow, which decides where there is no texture.
    """
    equations, row = np.zeros((6, 7)), np.empty(7)
    for sample in samples:
        x, y, flow_x, flow_y = sample[0], sample[1], sample[2], sample[3]
        error_x = affine[0, 0] * x + affine[0, 1] * y + affine[0, 2] - flow_x
        error_y = affine[1, 0] * x + affine[1, 1] * y + affine[1, 2] - flow_y
        inlier_weight = 1 / (1 + (error_x * error_x + error_y * error_y) / (radius * radius)) ** 2
        constraints = (sample[4], sample[5], sample[6]), (ONE, ZERO, ZERO), (ZERO, ONE, ZERO)
        for index, (dx, dy, residual) in enumerate(constraints):
            weight = inlier_weight * (flow_weight if index else sample[7])
            row[0], row[1], row[2], row[3], row[4], row[5] = dx * x, dx * y, dx, dy * x, dy * y, dy
            row[6] = dx * flow_x + dy * flow_y - residual
            for i in range(6):
                for j in range(7):
                    equations[i, j] += weight * row[i] * row[j]
    return equations


@float_kernel
def _copy(source: np.ndarray, destination: np.ndarray) -> None:
    """Copy `source` to the start of `destination`. Slice assignment is slower to compile and to run."""
    for index in range(len(source)):
        destination[index] = source[index]
