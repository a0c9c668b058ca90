"""Refines a flow on three consecutive images, from coarse to fine."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from spikeline.stages.kernels.cpu.planes import downsample_planes
from spikeline.stages.optical_flow.pyramid_level import PyramidLevel, estimate_pixel_noise, repeat_pixels


class LevelSchedule(NamedTuple):
    """The variational steps at one level of the pyramid."""

    step_count: int  # each step warps the images again
    iteration_count: int  # of the linear solver, in each step
    solve_offset: bool  # whether the offset is refined too, which doubles the solver's time


SCHEDULES = (  # from full resolution to 1/8
    LevelSchedule(1, 10, False),
    LevelSchedule(2, 16, True),
    LevelSchedule(2, 24, True),
    LevelSchedule(2, 30, True),
)
MIN_LEVEL_SIDE = 12  # pixels
MIN_MEAN_RATE = 1e-4  # spikes per read-out


def refine_flow(
    flow: np.ndarray, image: np.ndarray, previous_image: np.ndarray, next_image: np.ndarray | None = None
) -> np.ndarray:
    """Return an accurate flow from `image` to `previous_image`. The result does not depend on the thread count.

    Args:
        flow: A first estimate of shape (y, x, 2): the x and y displacement in pixels. It must be roughly right.
        image: Firing rates of shape (y, x).
        previous_image: The image that the flow points to. For a flow backward in time, it is the later image.
        next_image: The image on the other side of `image`, at the same distance in time. It shows the pixels that are
            occluded in `previous_image`.

    Returns:
        float32 of shape (y, x, 2), in pixels.

    Raises:
        ValueError: The shapes do not match, or a value is not finite.
    """
    images = np.stack([image, previous_image, *([] if next_image is None else [next_image])], dtype=np.float32)
    if image.ndim != 2 or flow.shape != (*image.shape, 2):
        raise ValueError(f"flow has shape {flow.shape} and image has {image.shape}; expected (y, x, 2) and (y, x)")
    planes = np.ascontiguousarray(flow.transpose(2, 0, 1), np.float32)
    if not (np.isfinite(planes).all() and np.isfinite(images).all()):
        raise ValueError("flow or an image holds NaN or infinity")
    return np.ascontiguousarray(refine_planes(planes, images).transpose(1, 2, 0))


def refine_planes(flow: np.ndarray, images: np.ndarray, *, first_index: int = 0) -> np.ndarray:
    """Refine a flow as `refine_flow` does, in the layout of the kernels.

    Args:
        flow: The first estimate, contiguous float32 (2, y, x), in pixels.
        images: float32 (image, y, x): the current image, the previous one, and optionally the next one.
        first_index: The index of the pyramid level that the inputs belong to; 0 is the sensor's resolution.

    Returns:
        float32 (2, y, x), in pixels.
    """
    images = images / max(images[0].mean(), MIN_MEAN_RATE)
    pattern_noise = 0 if first_index else estimate_pixel_noise(images[0])
    pyramid = [(images, flow)]
    while first_index + len(pyramid) < len(SCHEDULES) and min(images.shape[1:]) >= 2 * MIN_LEVEL_SIDE:
        images, flow = downsample_planes(images), downsample_planes(flow) / 2
        pyramid.append((images, flow))
    motion, gains = np.concatenate([flow, np.zeros_like(flow)]), np.ones((len(images), 1, 1), np.float32)
    for index, (images, flow) in reversed(list(enumerate(pyramid, first_index))):
        level, schedule = PyramidLevel(images / gains, index, pattern_noise), SCHEDULES[index]
        if index - first_index + 1 < len(pyramid):
            motion = repeat_pixels(2 * motion, 2, level.shape)
        else:
            motion = level.solve_variational(motion, schedule.iteration_count, solve_offset=schedule.solve_offset)
        motion = level.select_motions(motion, flow)
        for _ in range(schedule.step_count):
            motion = level.solve_variational(motion, schedule.iteration_count, solve_offset=schedule.solve_offset)
        if index > first_index:
            gains *= level.measure_gains(motion)  # cancels the flicker of a lamp
    if first_index == 0:
        motion = level.apply_dominant_motion(motion)
    return motion[:2] + motion[2:]
