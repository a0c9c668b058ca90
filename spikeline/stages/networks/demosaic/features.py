"""The inputs of the `demosaic` network: each color's rates along the motion.

A *cell* is 2x2 pixels of the pattern RGGB, and all arrays here have one element for each cell. A pixel that is
displaced by whole pixels meets a filter whose color depends only on the *parity* of the displacement along y and x. So
the four pixels of a cell, which share one velocity, also share the weight of each of the four parities.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spikeline.core.bayer import BayerPattern, get_red_position
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.kernels.cpu import demosaic as cpu_demosaic
from spikeline.stages.kernels.dispatch import register_kernels
from spikeline.stages.networks.fast.motion import estimate_velocity
from spikeline.stages.networks.fast.rate_blocks import (
    MIN_SIDE,
    SIDE_MULTIPLE,
    RateBlock,
    build_levels,
    compute_bins,
    get_bin_times,
    iterate_pyramids,
)
from spikeline.stages.networks.fast.trajectories import Window, downsample

# In a symmetric window, the samples' distances from the trajectory cancel, and so does an error of the velocity.
WINDOWS: tuple[Window, ...] = ((-6, 0, 6), (-14, 0, 14), (-34, 0, 34))


class MosaicFeatures(NamedTuple):
    """The inputs for a batch of images. Each is float32, and rates are in spikes per read-out.

    Attributes:
        mosaic: The reconstructed image, (batch, y, x, pixel).
        sums: The weighted sums of the rates along the motion, (batch, y, x, window, parity, pixel).
        weights: The sums of their weights, (batch, y, x, window, parity). A still cell has 1 for the first parity.
        velocity: (batch, y, x, 2), in pixels per read-out, x first.
    """

    mosaic: Tensor
    sums: Tensor
    weights: Tensor
    velocity: Tensor


def iterate_features(
    image: Frames, intervals: Intervals, readouts: range, pattern: BayerPattern, device: str
) -> Iterator[MosaicFeatures]:
    """Yield the features of `image` at each of `readouts`, as a batch of one, for the frame of `pad_mosaic`."""
    pyramids = iterate_pyramids(intervals, readouts, device, partial(_compute_block, pattern=pattern))
    times = get_bin_times(torch.device(device))
    for readout, pyramid in zip(readouts, pyramids, strict=True):
        velocity = downsample(estimate_velocity(pyramid))  # it reads only the means of cells, which are the luminance
        sums, weights = sum_along_trajectories(velocity, pyramid.get_planes(0), times, pyramid.get_weights(WINDOWS))
        mosaic = split_cells(pad_mosaic(image.between(readout, readout).tensor(device), pattern)[..., None])
        yield MosaicFeatures(mosaic[..., 0], sums[None], weights[None], velocity.permute(1, 2, 0)[None])


def _compute_block(intervals: Intervals, start: int, device: str, *, pattern: BayerPattern) -> RateBlock:
    """Unlike the block of `fast`, this one keeps defective pixels: a saturated color looks like a grid of them."""
    bins = pad_mosaic(compute_bins(intervals, start, device), pattern)
    return RateBlock(build_levels(bins), bins.new_zeros(()))


def pad_mosaic(planes: Tensor, pattern: BayerPattern) -> Tensor:
    """Extend `planes` (..., y, x) to a size that a pyramid supports, so that they start with a red pixel.

    The first pixel moves to `get_red_position(pattern)`. A new pixel repeats the nearest one of its color.
    """
    (top, left), (height, width) = get_red_position(pattern), planes.shape[-2:]
    shape = (max(side + -side % SIDE_MULTIPLE, MIN_SIDE) for side in (top + height, left + width))
    padded = planes.new_empty(*planes.shape[:-2], *shape)
    padded[..., top : top + height, left : left + width] = planes
    for view, start, stop in ((padded[..., top : top + height, :], left, left + width), (padded.mT, top, top + height)):
        view[..., :start] = view[..., 2 : 2 + start]
        for index in range(stop, view.shape[-1]):
            view[..., index] = view[..., index - 2]
    return padded


def split_cells(image: Tensor) -> Tensor:
    """Rearrange `image` from (batch, y, x, component) to (batch, y / 2, x / 2, pixel, component)."""
    return image.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3, 4)


def merge_cells(cells: Tensor) -> Tensor:
    """Invert `split_cells`."""
    return cells.unflatten(3, (2, 2)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


@register_kernels(cpu_demosaic.sum_along_trajectories)
def sum_along_trajectories(
    velocity: Tensor, blocks: tuple[Tensor, ...], times: Tensor, window_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Sum the rates at the four whole displacements around `time * velocity`, separately for each parity.

    The weight of a sample is its squared bilinear weight, and is 0 if the displaced cell is not inside the frame.

    Args:
        velocity: float32 (2, y / 2, x / 2), in pixels per unit of `times`, x first.
        blocks: float32 (plane, y, x), all of one shape. They are concatenated along the first axis.
        times: float32 (plane,).
        window_weights: float32 (window, plane).

    Returns:
        The sums, (y / 2, x / 2, window, parity, pixel), and the sums of the weights, (y / 2, x / 2, window, parity).
    """
    planes, device = torch.cat(blocks), velocity.device
    _, height, width = planes.shape
    pair = torch.arange(2, device=device)
    origins = (
        torch.arange(0, width, 2, device=device)[:, None],
        torch.arange(0, height, 2, device=device)[:, None, None],
    )
    pixel_offsets = (pair[:, None] * width + pair).flatten()
    sums = velocity.new_zeros(*velocity.shape[1:], len(window_weights), 4, 4)
    totals = velocity.new_zeros(sums.shape[:-1])
    for plane, time, plane_weights in zip(planes, times, window_weights.T, strict=True):
        axes = []
        for shift, origin, side in zip(time * velocity[..., None], origins, (width, height), strict=True):
            displacement = shift.floor().long()
            displacement = displacement + (displacement + pair) % 2  # the nearest even one, and the nearest odd one
            position = (origin + displacement).clamp(0, side - 2)
            axes.append((position, (1 - (shift - displacement).abs()).square() * (position == origin + displacement)))
        (x, x_weights), (y, y_weights) = axes
        weights = (y_weights[..., None] * x_weights[..., None, :]).flatten(2)[:, :, None] * plane_weights[:, None]
        indices = (y[..., None] * width + x[..., None, :]).flatten(2)
        sums += weights[..., None] * plane.flatten()[indices[:, :, None, :, None] + pixel_offsets]
        totals += weights
    return sums, totals
