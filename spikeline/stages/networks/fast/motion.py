"""Estimates each pixel's velocity from a pyramid of rates, coarse to fine. It has no trained parameters."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.stages.kernels.cpu import fast_motion
from spikeline.stages.kernels.dispatch import register_kernels
from spikeline.stages.networks.fast.rate_blocks import LEVEL_COUNT, RatePyramid
from spikeline.stages.networks.fast.trajectories import Window, blur

# Sigmas are in pixels of the level.
WINDOW_SIGMA = 1.75  # the Lucas-Kanade window
PRIOR_SIGMA = 3.0  # the neighborhood whose mean velocity is the prior
COST_SIGMA = 1.0  # the window in which candidate velocities are compared
OUTLIER_THRESHOLD = 0.3
MIN_SIDE_WEIGHT = 1e-3  # of a window that is outside the frame or the recording
MIN_COST = 1e-3  # candidates whose relative change is smaller get similar weights
MIN_RATE = 1e-4  # spikes per read-out; it keeps divisions finite


def _get_windows(span: int) -> tuple[Window, ...]:
    return (-2 * span, -span, 0), (-span, 0, span), (0, span, 2 * span)


@register_kernels(fast_motion.compute_normal_terms)
def compute_normal_terms(
    means: Tensor, coverage: Tensor, velocity: Tensor, span: int, outlier_threshold: float, min_rate: float
) -> Tensor:
    """Return each pixel's weighted terms xx, yy, xy, bx and by of the Lucas-Kanade equations, as (5, y, x).

    Args:
        means: The rates along `velocity` at -`span`, 0 and `span` read-outs, (3, y, x).
        coverage: The coverage of `means`.
        velocity: (2, y, x), in pixels per read-out.
        span: Read-outs.
        outlier_threshold: The temporal change, as a fraction of the rate, that halves the weight of a pixel.
        min_rate: Spikes per read-out.
    """
    image, change = (means * coverage).sum(0) / coverage.sum(0), means[2] - means[0]
    padded = F.pad(image[None], (1, 1, 1, 1), "replicate")[0]
    gradient = torch.stack([padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1]]) / 2
    # Dividing by the squared rate makes the step independent of the illumination.
    weight = (coverage[0] * coverage[2]) ** 2 / (image**2 + (change / outlier_threshold) ** 2 + min_rate**2)
    target, weighted = (gradient * velocity).sum(0) - change / (2 * span), gradient * weight
    return torch.cat([weighted * gradient, weighted[:1] * gradient[1:], weighted * target])


@register_kernels(fast_motion.solve_normal_equations)
def solve_normal_equations(sums: Tensor, prior: Tensor, damping: float) -> Tensor:
    """Solve [[xx, xy], [xy, yy]] v = [bx, by] at each pixel of `sums`, with v damped toward `prior`, (2, y, x)."""
    (xx, yy), xy, (bx, by) = sums[:2] + damping, sums[2], sums[3:] + damping * prior
    return torch.stack([yy * bx - xy * by, xx * by - xy * bx]) / (xx * yy - xy * xy).clamp(min=damping**2)


@register_kernels(fast_motion.compute_relative_change)
def compute_relative_change(means: Tensor, coverage: Tensor, min_weight: float, min_rate: float) -> Tensor:
    """Return (y, x): the mean difference of the outer two of `means` (3, y, x) from the middle one, relative to it."""
    side_weights = coverage[::2] ** 4 + min_weight
    return ((means[::2] - means[1]).abs() * side_weights).sum(0) / side_weights.sum(0) / (means[1] + min_rate)


def _refine_velocity(pyramid: RatePyramid, level: int, velocity: Tensor, *, span: int, damping: float) -> Tensor:
    """Take one damped Lucas-Kanade step, which compares the rates `span` read-outs before and after the image."""
    means, coverage = pyramid.average(level, velocity, _get_windows(span))
    terms = compute_normal_terms(means, coverage, velocity, span, OUTLIER_THRESHOLD, MIN_RATE)
    return solve_normal_equations(blur(terms, WINDOW_SIGMA), blur(velocity, PRIOR_SIGMA), damping)


def _propagate_velocity(pyramid: RatePyramid, level: int, velocity: Tensor, *, span: int, distance: int) -> Tensor:
    """Let each pixel take the velocity of a neighbor `distance` pixels away, if the rates change less along it.

    This moves the boundaries between motions, which the Lucas-Kanade window blurs, back to the objects' outlines.
    """
    _, height, width = velocity.shape
    padded = F.pad(velocity, [distance] * 4, "replicate")
    corners = [(distance * row, distance * column) for row, column in ((1, 1), (1, 0), (1, 2), (0, 1), (2, 1))]
    candidates = torch.stack([padded[:, top : top + height, left : left + width] for top, left in corners])
    costs = [
        compute_relative_change(*pyramid.average(level, candidate, _get_windows(span)), MIN_SIDE_WEIGHT, MIN_RATE)
        for candidate in candidates
    ]
    cost = blur(torch.stack(costs), COST_SIGMA) + MIN_COST
    weights = (cost.amin(0) / cost).square().square().square()  # a soft minimum
    return (candidates * weights[:, None]).sum(0) / weights.sum(0)


# The steps at 1/8, 1/4 and 1/2 of the frame's size. A short span captures fast motion; a long one resolves slow motion.
STEPS_BY_LEVEL = {
    3: [partial(_refine_velocity, span=span, damping=3e-3) for span in (4, 4, 6)],
    2: [
        partial(_refine_velocity, span=6, damping=3e-3),
        partial(_propagate_velocity, span=6, distance=4),
        partial(_refine_velocity, span=10, damping=3e-3),
    ],
    1: [
        partial(_refine_velocity, span=12, damping=5e-4),
        partial(_propagate_velocity, span=6, distance=4),
        partial(_refine_velocity, span=22, damping=5e-4),
    ],
}


def estimate_velocity(pyramid: RatePyramid) -> Tensor:
    """Return float32 (2, y, x) at the frame's size: the x and y velocity at the image, in pixels per read-out."""
    coarsest = pyramid.get_planes(LEVEL_COUNT - 1)[0]
    velocity = coarsest.new_zeros(2, *coarsest.shape[1:])
    for level, steps in STEPS_BY_LEVEL.items():
        for step in steps:
            velocity = step(pyramid, level, velocity)
        velocity = F.interpolate(2 * velocity[None], scale_factor=2, mode="bilinear")[0]
    return velocity
