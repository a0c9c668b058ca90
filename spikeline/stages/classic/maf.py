"""Motion-aligned filtering, based on MAF (Zhao et al. 2020). The constants were tuned on simulated scenes."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from spikeline.core.series import IMAGE, INTERVALS, Kind
from spikeline.stages.base import ClipStage, Context
from spikeline.stages.classic.maf_motion import PYRAMID_LEVELS, estimate_velocity
from spikeline.stages.classic.maf_windows import WINDOW_SPACING, WINDOWS_PER_SIDE, merge_windows
from spikeline.stages.data.spikes import RATE_TABLE, Intervals
from spikeline.stages.kernels.cpu.maf import average_along_trajectories, blur_planes, build_pyramid
from spikeline.stages.runtime.threads import parallel_for

CONTEXT_RADIUS = (WINDOWS_PER_SIDE + 1) * WINDOW_SPACING - 1  # read-outs
# The images of a batch share their rates, because their contexts overlap.
BATCH_RATE_COUNT = 2**25  # pixels times read-outs
MIN_BATCH_SPAN, MAX_BATCH_SPAN = 120, 320  # read-outs
# Relative values are fractions of the rate, and absolute values are in spikes per read-out.
RELATIVE_NOISE, ABSOLUTE_NOISE = 0.015, 0.0007  # the standard deviation of the mean of one window
SHARPENING_GAIN = 0.75  # the fraction of moving detail that is added back
HALF_SHARPENING_SPEED = 0.03  # pixels per read-out at which half of `SHARPENING_GAIN` applies
# The NumPy operations on one image use a single thread, so a second image keeps the other cores busy.
CONCURRENT_IMAGE_COUNT = 2


class MAF(ClipStage):
    """The reciprocal of the spike interval, averaged along each pixel's estimated trajectory."""

    inputs: ClassVar[dict[str, Kind]] = {"intervals": INTERVALS}
    output = IMAGE
    supports_any_stride = True
    spatial_context = 32
    seconds_per_pixel = 3e-7
    scratch_per_pixel = 2400

    def context(self) -> dict[str, Context]:
        return {"intervals": (CONTEXT_RADIUS, CONTEXT_RADIUS)}

    def run(self, readouts: range, intervals: Intervals) -> np.ndarray:
        images = np.empty((len(readouts), *intervals.shape), np.float32)
        batch_span = min(max(BATCH_RATE_COUNT // images[0].size, MIN_BATCH_SPAN), MAX_BATCH_SPAN)
        batch_length = max(batch_span // readouts.step, 1)
        for start in range(0, len(readouts), batch_length):
            batch = slice(start, start + batch_length)
            _reconstruct_batch(intervals, readouts[batch], images[batch])
        return images


def _reconstruct_batch(intervals: Intervals, readouts: range, images: np.ndarray) -> None:
    """Write the images at `readouts` to `images`: float32 of shape (image, y, x), in spikes per read-out."""
    context = intervals.between(readouts[0] - CONTEXT_RADIUS, readouts[-1] + CONTEXT_RADIUS)
    rates = np.ascontiguousarray(context.look_up(RATE_TABLE))
    if context.spikes.calibration:
        for plane in rates:  # in place, to limit the size of the temporary arrays
            plane[:] = context.spikes.calibrated(plane)
    pyramid = build_pyramid(rates, len(PYRAMID_LEVELS))

    def compute_partitions(start: int, stop: int) -> None:
        for index in range(*(len(readouts) * bound // CONCURRENT_IMAGE_COUNT for bound in (start, stop))):
            center_index = context.readouts.index(readouts[index])
            velocity = estimate_velocity(rates, center_index, pyramid)
            windows = average_along_trajectories(rates, center_index, velocity, WINDOW_SPACING, WINDOWS_PER_SIDE)
            image, variance_ratio = merge_windows(*windows)
            images[index] = _filter_detail(image[None], variance_ratio, np.sqrt(velocity[0] ** 2 + velocity[1] ** 2))[0]

    parallel_for(compute_partitions, CONCURRENT_IMAGE_COUNT)


def _filter_detail(image: np.ndarray, variance_ratio: np.ndarray, speed: np.ndarray) -> np.ndarray:
    """Apply a Wiener filter to fine detail, and sharpen moving regions to compensate for interpolation blur.

    Args:
        image: Rates of shape (1, y, x).
        variance_ratio: The noise variance of `image` relative to that of one window, of shape (y, x).
        speed: Pixels per read-out, of shape (y, x).
    """
    smooth = blur_planes(image, 1)
    detail = image - smooth
    power = blur_planes(detail**2, 1)
    noise = variance_ratio * (RELATIVE_NOISE * smooth + ABSOLUTE_NOISE) ** 2
    return smooth + detail * (1 + SHARPENING_GAIN * speed / (speed + HALF_SHARPENING_SPEED)) * power / (power + noise)
