"""The inputs of the `fast` network: several estimates of one image, each with other errors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.stages.data.spikes import Intervals
from spikeline.stages.networks.fast.motion import MIN_RATE, estimate_velocity
from spikeline.stages.networks.fast.rate_blocks import RatePyramid, iterate_pyramids
from spikeline.stages.networks.fast.trajectories import Window, average_along_trajectories, blur

# Windows along the motion. The first gives the base image. The one-sided ones avoid an occlusion or a cut.
CENTERED_WINDOWS: tuple[Window, ...] = ((-22, 0, 22), (-4, 0, 4), (-10, 0, 10), (-50, 0, 50))
PAST_WINDOWS: tuple[Window, ...] = ((-18, -4, 4), (-50, -6, 4))
FUTURE_WINDOWS: tuple[Window, ...] = tuple((-end, -peak, -start) for start, peak, end in PAST_WINDOWS)
ALIGNED_WINDOWS = CENTERED_WINDOWS + PAST_WINDOWS + FUTURE_WINDOWS
# Windows at a fixed pixel, for a still background beside a moving object, and for the sensor's pattern.
STATIC_WINDOWS: tuple[Window, ...] = ((-14, 0, 14), (-50, 0, 50))
MAX_INTERVAL_BLUR = 8.0  # pixels
# Second differences at half and all of the distance that the scene moves in one interval.
DEBLUR_TIMES = (-1.0, -0.5, 0.0, 0.5, 1.0)
DEBLUR_WEIGHTS = ((0.0, 0.5, 0.0, 0.5, 0.0), (0.5, 0.0, 0.0, 0.0, 0.5))


class Features(NamedTuple):
    """The inputs for a batch of images. Each is float32 (batch, channel, y, x), and rates are in spikes per read-out.

    Attributes:
        base: The mean rate in the first of `ALIGNED_WINDOWS`.
        temporal: The means in the other `ALIGNED_WINDOWS`, minus `base`.
        spatial: The means in `STATIC_WINDOWS` minus `base`, two second differences of `base` along the motion, and
            the rate that was removed from defective pixels.
        coverage: The fraction of the longest past and future window that is inside the frame and the recording.
        velocity: The x and y velocity, in pixels per read-out.
    """

    base: Tensor
    temporal: Tensor
    spatial: Tensor
    coverage: Tensor
    velocity: Tensor

    @staticmethod
    def from_planes(planes: Tensor) -> Features:
        """Invert `torch.cat(features, 1)`."""
        return Features(*planes.split([1, len(ALIGNED_WINDOWS) - 1, len(STATIC_WINDOWS) + 3, 2, 2], 1))


def iterate_features(intervals: Intervals, readouts: range, device: str) -> Iterator[Features]:
    """Yield the features of the image at each of `readouts`. The arguments are those of `iterate_pyramids`."""
    return map(compute_features, iterate_pyramids(intervals, readouts, device))


def compute_features(pyramid: RatePyramid) -> Features:
    """Return the features of one image, as a batch of one."""
    velocity = estimate_velocity(pyramid)
    means, coverage = pyramid.average(0, velocity, ALIGNED_WINDOWS)
    base = means[:1]
    static_weights = F.normalize(pyramid.get_weights(STATIC_WINDOWS), p=1).chunk(len(pyramid.blocks), 1)
    static_means = base.expand(len(STATIC_WINDOWS), -1, -1).flatten(1).neg()
    for weights, planes in zip(static_weights, pyramid.get_planes(0), strict=True):
        static_means.addmm_(weights, planes.flatten(1))
    defects = pyramid.blocks[len(pyramid.blocks) // 2].defects
    spatial = torch.cat(
        [static_means.view(-1, *defects.shape), _differentiate_along_motion(base, velocity), defects[None]]
    )
    longest_past = len(CENTERED_WINDOWS + PAST_WINDOWS) - 1
    side_coverage = coverage[longest_past :: len(FUTURE_WINDOWS)]
    return Features(*(planes[None] for planes in (base, means[1:] - base, spatial, side_coverage, velocity)))


def _differentiate_along_motion(image: Tensor, velocity: Tensor) -> Tensor:
    """Return second differences of `image` (1, y, x) that can undo the motion blur within one spike interval."""
    speed = velocity.square().sum(0).sqrt()
    step = velocity / torch.maximum(blur(image, 1.5) + MIN_RATE, speed / MAX_INTERVAL_BLUR)
    times, weights = image.new_tensor(DEBLUR_TIMES), image.new_tensor(DEBLUR_WEIGHTS)
    means, coverage = average_along_trajectories(step, (image,) * len(times), times, weights)
    return means.sub_(image).mul_(coverage)
