"""The Lucas-Kanade equations of `maf` and `fast`, on contiguous float32 arrays. This module does not import torch.

`networks/fast/motion.py` has the references, which describe the arguments. Each function uses one thread.
"""

from __future__ import annotations

import numpy as np

from spikeline.stages.kernels.cpu.simd import jit_kernel

HALF = np.float32(0.5)


def compute_normal_terms(
    means: np.ndarray, coverage: np.ndarray, velocity: np.ndarray, span: int, outlier_threshold: float, min_rate: float
) -> np.ndarray:
    """Return the five products of each pixel's equation, as (5, y, x)."""
    out = np.empty((5, *means.shape[1:]), np.float32)
    constants = map(np.float32, (0.5 / span, outlier_threshold**-2, min_rate**2))
    _normal_terms_kernel(means, coverage, velocity, *constants, out)
    return out


def solve_normal_equations(sums: np.ndarray, prior: np.ndarray, damping: float) -> np.ndarray:
    """Return the velocity, (2, y, x), that solves each pixel's damped 2x2 system."""
    out = np.empty(prior.shape, np.float32)
    _solve_kernel(np.float32(damping), *(planes.reshape(len(planes), -1) for planes in (sums, prior, out)))
    return out


@jit_kernel
def _normal_terms_kernel(
    means: np.ndarray,
    coverage: np.ndarray,
    velocity: np.ndarray,
    time_factor: np.float32,
    outlier_factor: np.float32,
    min_square: np.float32,
    out: np.ndarray,
) -> None:
    _, height, width = means.shape
    image = np.empty((height, width + 2), np.float32)  # with the first and the last column repeated
    for y in range(height):
        for x in range(width):
            past, present, future = coverage[0, y, x], coverage[1, y, x], coverage[2, y, x]
            total = means[0, y, x] * past + means[1, y, x] * present + means[2, y, x] * future
            image[y, x + 1] = total / (past + present + future)
        image[y, 0], image[y, width + 1] = image[y, 1], image[y, width]
    for y in range(height):
        above, below = max(y - 1, 0), min(y + 1, height - 1)
        for x in range(width):
            dx, dy = HALF * (image[y, x + 2] - image[y, x]), HALF * (image[below, x + 1] - image[above, x + 1])
            rate, change = image[y, x + 1], means[2, y, x] - means[0, y, x]
            overlap = coverage[0, y, x] * coverage[2, y, x]
            weight = overlap * overlap / (rate * rate + outlier_factor * change * change + min_square)
            target = dx * velocity[0, y, x] + dy * velocity[1, y, x] - change * time_factor
            out[0, y, x], out[1, y, x], out[2, y, x] = weight * dx * dx, weight * dy * dy, weight * dx * dy
            out[3, y, x], out[4, y, x] = weight * dx * target, weight * dy * target


@jit_kernel
def _solve_kernel(damping: np.float32, sums: np.ndarray, prior: np.ndarray, out: np.ndarray) -> None:
    for pixel in range(sums.shape[1]):
        xx, yy, xy = sums[0, pixel] + damping, sums[1, pixel] + damping, sums[2, pixel]
        bx, by = sums[3, pixel] + damping * prior[0, pixel], sums[4, pixel] + damping * prior[1, pixel]
        determinant = max(xx * yy - xy * xy, damping * damping)
        out[0, pixel], out[1, pixel] = (yy * bx - xy * by) / determinant, (xx * by - xy * bx) / determinant
