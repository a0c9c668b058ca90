"""Motion-compensated interpolation between video frames. A cross-fade would show each moving object twice."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.stages.networks.ssmt.flow_head import (
    CELL_SIZE,
    SMALL_WINDOW,
    compute_moments,
    compute_window_mean,
    solve_lucas_kanade,
)
from spikeline.stages.networks.warping import warp_image

MIN_LEVEL_SIZE = 3 * CELL_SIZE  # pixels on the shorter side; a smaller pyramid level has zero flow
ITERATIONS_PER_LEVEL = 3


def estimate_flow(first: Tensor, second: Tensor) -> Tensor:
    """Estimate the motion between two frames by pyramidal Lucas-Kanade.

    Args:
        first: float32 (y, x), 0 to 1.
        second: The next frame.

    Returns:
        float32 (1, 2, y, x): the displacement from `first` to `second` in pixels, on the grid halfway between them.
    """
    shape = first.shape
    if min(shape) < MIN_LEVEL_SIZE:
        return first.new_zeros(1, 2, *shape)
    downsampled = F.avg_pool2d(torch.stack([first, second]), 2)
    flow = 2 * F.interpolate(estimate_flow(*downsampled), shape, mode="bilinear")
    for _ in range(ITERATIONS_PER_LEVEL):
        moments = compute_moments(warp_image(first[None, None], -flow / 2), warp_image(second[None, None], flow / 2))
        flow = flow + F.interpolate(
            solve_lucas_kanade(compute_window_mean(moments, SMALL_WINDOW))[0], shape, mode="bilinear"
        )
    return flow


def interpolate_frames(first: Tensor, second: Tensor, flow: Tensor, fractions: Tensor) -> Tensor:
    """Interpolate between two frames along their flow.

    Args:
        first: float32 (y, x) or (component, y, x), 0 to 1.
        second: The next frame.
        flow: float32 (1, 2, y, x): the displacement from `first` to `second`, in pixels.
        fractions: float32 (time,): 0 is the time of `first`, and 1 that of `second`.

    Returns:
        float32 (time, *first.shape), 0 to 1.
    """
    fractions = fractions[:, None, None, None]
    shape = len(fractions), first.shape[:-2].numel(), -1, -1
    earlier = warp_image(first.expand(shape), -fractions * flow, "bicubic")
    later = warp_image(second.expand(shape), (1 - fractions) * flow, "bicubic")
    return earlier.lerp(later, fractions).view(-1, *first.shape).clamp(0, 1)
