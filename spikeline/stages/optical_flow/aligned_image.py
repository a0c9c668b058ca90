"""An inexpensive image from one clip, which is the mean of its rates along the estimated motion."""

from __future__ import annotations

import numpy as np

from spikeline.core.series import CLIP_STRIDE
from spikeline.stages.data.spikes import RATE_TABLE, Intervals
from spikeline.stages.kernels.cpu.flow_variational import average_along_flow
from spikeline.stages.kernels.cpu.planes import downsample_planes
from spikeline.stages.optical_flow.pyramid_level import repeat_pixels
from spikeline.stages.optical_flow.refinement import refine_planes

BIN_LENGTH, BINS_PER_SIDE = 3, 5  # read-outs in a bin, and bins on each side of the central one
WINDOW_SIGMA = 8.0  # of the Gaussian weights of the bins, in read-outs
# The motion within a clip is measured between images that are close in time, so that even fast motion is small.
MOTION_LEVEL, MOTION_BIN_STEP = 2, 2  # the pyramid level, and the bins from one of those images to the next


def compute_aligned_image(
    intervals: Intervals, readout: int, flow: np.ndarray, *, backward: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Correct `flow` with the motion within one clip, and average the clip's rates along the result.

    Args:
        intervals: The intervals of at least the clip.
        readout: The center of the clip.
        flow: A first estimate of the flow to the previous image: float32 (2, y, x), in pixels.
        backward: Whether the previous image is the later one.

    Returns:
        The image, float32 (y, x) in spikes per read-out, and the corrected flow.
    """
    radius = BINS_PER_SIDE * BIN_LENGTH + BIN_LENGTH // 2
    rates = intervals.between(readout - radius, readout + radius).look_up(RATE_TABLE)
    bins = intervals.spikes.calibrated(rates.reshape(-1, BIN_LENGTH, *intervals.shape).sum(1) / BIN_LENGTH)
    bins = np.ascontiguousarray(bins[::-1] if backward else bins)
    flow = _correct_flow(bins, flow)
    ages = BIN_LENGTH * np.arange(BINS_PER_SIDE, -BINS_PER_SIDE - 1, -1, dtype=np.float32)
    return average_along_flow(bins, flow, ages / CLIP_STRIDE, np.exp(-0.5 * (ages / WINDOW_SIGMA) ** 2)), flow


def _correct_flow(bins: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Refine `flow`, (2, y, x), at a low resolution on three short windows of `bins`, (bin, y, x)."""
    shape, time_fraction = flow.shape[1:], MOTION_BIN_STEP * BIN_LENGTH / CLIP_STRIDE
    for _ in range(MOTION_LEVEL):
        bins, flow = downsample_planes(bins), downsample_planes(flow)
    centers = BINS_PER_SIDE + MOTION_BIN_STEP * np.array([0, -1, 1])
    images = bins[centers - 1] + 2 * bins[centers] + bins[centers + 1]
    scale = time_fraction / 2**MOTION_LEVEL
    flow = refine_planes(flow * scale, images, first_index=MOTION_LEVEL)
    return repeat_pixels(flow / scale, 2**MOTION_LEVEL, shape)
