"""Estimates each pixel's velocity by coarse-to-fine Lucas-Kanade steps on motion-compensated mean rates."""

from __future__ import annotations

import numpy as np

from spikeline.stages.kernels.cpu.lucas_kanade import compute_normal_terms, solve_normal_equations
from spikeline.stages.kernels.cpu.maf import average_along_trajectories, blur_planes, build_pyramid

# (spans, damping) for the pyramid levels at 1/2, 1/4 and 1/8 of the frame size. Each span is one step, which compares
# the rates that many read-outs before and after. A short span captures fast motion; a long one resolves slow motion.
PYRAMID_LEVELS = (((11, 14), 5e-4), ((7, 9), 3e-3), ((5, 6), 3e-3))
WINDOW_SIGMA = 1.25  # the Lucas-Kanade window, in pixels of the level
PRIOR_SIGMA = 3.0  # the neighborhood whose mean velocity is the prior, in pixels of the level
OUTLIER_THRESHOLD = 0.15  # the temporal change, as a fraction of the rate, that halves the weight of a pixel


def estimate_velocity(rates: np.ndarray, center_index: int, pyramid: list[np.ndarray] | None = None) -> np.ndarray:
    """Estimate the velocity of each pixel at one read-out.

    Args:
        rates: Contiguous float32 array of shape (read-out, y, x), in spikes per read-out.
        center_index: The index in `rates` of the read-out.
        pyramid: The result of `build_pyramid(rates, len(PYRAMID_LEVELS))`, if several calls share it.

    Returns:
        float32 array of shape (2, y, x): the x and y velocity in pixels per read-out.
    """
    pyramid = pyramid or build_pyramid(rates, len(PYRAMID_LEVELS))
    velocity = np.zeros((2, *pyramid[-1].shape[1:]), np.float32)
    for index, (spans, damping) in reversed(list(enumerate(PYRAMID_LEVELS))):
        for span in spans:
            means, coverage = average_along_trajectories(pyramid[index + 1], center_index, velocity, span, 1)
            velocity = _refine_velocity(velocity, means, coverage, span, damping)
        _, height, width = pyramid[index].shape
        velocity = blur_planes((2 * velocity).repeat(2, 2).repeat(2, 1)[:, :height, :width], 0.8)
    return velocity


def _refine_velocity(
    velocity: np.ndarray, means: np.ndarray, coverage: np.ndarray, span: int, damping: float
) -> np.ndarray:
    """Take one damped Lucas-Kanade step. Where there is little texture, the result is the neighborhood's velocity.

    `means` and `coverage` have shape (3, y, x), for the time windows at -`span`, 0 and `span` read-outs.
    """
    terms = compute_normal_terms(means, coverage, velocity, span, OUTLIER_THRESHOLD, min_rate=0)
    return solve_normal_equations(blur_planes(terms, WINDOW_SIGMA), blur_planes(velocity, PRIOR_SIGMA), damping)
