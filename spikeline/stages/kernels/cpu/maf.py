"""Kernels of the MAF stage, on float32 stacks of planes, (plane, y, x). No result depends on the thread count."""

from __future__ import annotations

import numpy as np

from spikeline.stages.kernels.cpu.maf_trajectories import average_rows
from spikeline.stages.kernels.cpu.planes import downsample_planes, filter_planes
from spikeline.stages.runtime.threads import parallel_for


def build_pyramid(planes: np.ndarray, level_count: int) -> list[np.ndarray]:
    """Return `planes`, followed by `level_count` copies that each have half the height and width of the last."""
    pyramid = [planes]
    for _ in range(level_count):
        pyramid.append(downsample_planes(pyramid[-1], parallel_for))
    return pyramid


def blur_planes(planes: np.ndarray, sigma: float) -> np.ndarray:
    """Blur each plane with a Gaussian, replicating the edges.

    Args:
        planes: float32 (plane, y, x).
        sigma: Standard deviation in pixels.

    Returns:
        float32, with the shape of `planes`.
    """
    radius = int(2.5 * sigma) + 1
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return filter_planes(planes, (taps / taps.sum()).astype(np.float32), parallel_for)


def average_along_trajectories(
    rates: np.ndarray, center_index: int, velocity: np.ndarray, spacing: int, windows_per_side: int
) -> tuple[np.ndarray, np.ndarray]:
    """Average `rates` along each pixel's straight trajectory, in triangular windows of time.

    Args:
        rates: float32 (read-out, y, x), in spikes per read-out.
        center_index: Index of the read-out at which each trajectory passes through its own pixel.
        velocity: float32 (2, y, x), in pixels per read-out, x first.
        spacing: Read-outs between the peaks of adjacent windows.
        windows_per_side: Number of windows before, and after, the one that peaks at `center_index`.

    Returns:
        The mean rates, and the fraction of each window that is inside the frame and the recording. Both are float32
        (2 * windows_per_side + 1, y, x).
    """
    means, coverage = np.empty((2, 2 * windows_per_side + 1, *rates.shape[1:]), np.float32)
    if min(rates.shape[1:]) < 2:  # interpolation reads two rows and two columns
        rates = np.pad(rates, [(0, 0), *((0, int(side < 2)) for side in rates.shape[1:])], "edge")
    rates = np.ascontiguousarray(rates, np.float32)
    parallel_for(average_rows, means.shape[1], rates, center_index, velocity, spacing, means, coverage)
    return means, coverage
