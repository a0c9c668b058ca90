"""Operations on stacks of planes, (plane, y, x): means along straight trajectories, Gaussian blur and downsampling."""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.stages.kernels.cpu import trajectories as cpu_trajectories
from spikeline.stages.kernels.dispatch import register_kernels

# The start, peak and end of a triangular window, in read-outs from the image.
type Window = tuple[int, int, int]


@register_kernels(cpu_trajectories.average_along_trajectories, "trajectories")
def average_along_trajectories(
    velocity: Tensor, blocks: tuple[Tensor, ...], times: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample each plane bilinearly at `pixel + time * velocity`, and return weighted means over the planes.

    A sample's mask falls from 1 to 0 within one pixel outside the frame.

    Args:
        velocity: float32 (2, y, x), in pixels per unit of `times`, x first. Both sides are at least 2 pixels.
        blocks: float32 (plane, y, x), all of one shape. They are concatenated along the first axis.
        times: float32 (plane,).
        weights: float32 (window, plane).

    Returns:
        The means of the masked samples, and the coverage: the weighted sums of the masks. Both are (window, y, x).
    """
    _, height, width = velocity.shape
    axes = (torch.arange(side, device=velocity.device) for side in (width, height))
    pixels = torch.stack(torch.meshgrid(*axes, indexing="xy"))
    limits = velocity.new_tensor([width - 1, height - 1])[:, None, None]
    sums, coverage = velocity.new_zeros(2, len(weights), height, width)
    for planes, block_times, block_weights in zip(
        blocks, times.chunk(len(blocks)), weights.chunk(len(blocks), 1), strict=True
    ):
        targets = pixels + block_times[:, None, None, None] * velocity
        clamped = targets.clamp(min=0).minimum(limits)
        mask = (1 - (targets - clamped).abs().sum(1)).clamp(min=0)
        grid = (2 * clamped / limits - 1).permute(0, 2, 3, 1)
        samples = F.grid_sample(planes[:, None], grid, padding_mode="border", align_corners=True)[:, 0]
        sums += torch.tensordot(block_weights, samples * mask, 1)
        coverage += torch.tensordot(block_weights, mask, 1)
    return sums / coverage.clamp(min=cpu_trajectories.MIN_COVERAGE), coverage


@cache
def get_window_weights(windows: tuple[Window, ...], times: range, recorded_times: range, device: str) -> Tensor:
    """Return float32 (window, time): weights that sum to 1 over `times`, then set to 0 outside `recorded_times`."""
    start, peak, end = torch.tensor(windows).T[..., None]
    time = torch.tensor(times)
    weights = torch.minimum((time - start) / (peak - start), (end - time) / (end - peak)).clamp(min=0)
    is_recorded = (time >= recorded_times.start) & (time < recorded_times.stop)
    return (weights / weights.sum(1, keepdim=True) * is_recorded).to(device)


@register_kernels(cpu_trajectories.downsample)
def downsample(planes: Tensor) -> Tensor:
    """Return the mean of each 2x2 block of pixels of float32 `planes` (..., y, x), whose sides are even."""
    return F.avg_pool2d(planes, 2)


def blur(planes: Tensor, sigma: float) -> Tensor:
    """Blur float32 `planes` (..., y, x) with a Gaussian of `sigma` pixels, replicating the edges."""
    return _filter_separably(planes.reshape(-1, *planes.shape[-2:]), _get_taps(sigma, planes.device)).view(planes.shape)


@cache
def _get_taps(sigma: float, device: torch.device) -> Tensor:
    radius = int(2.5 * sigma)
    return (-0.5 * (torch.arange(-radius, radius + 1, device=device) / sigma) ** 2).softmax(0)


@register_kernels(cpu_trajectories.filter_separably)
def _filter_separably(planes: Tensor, taps: Tensor) -> Tensor:
    padded = F.pad(planes[:, None], [len(taps) // 2] * 4, "replicate")
    return F.conv2d(F.conv2d(padded, taps.view(1, 1, -1, 1)), taps.view(1, 1, 1, -1))[:, 0]
