"""Fused CPU kernels of `networks/fast/motion.py`, which has their references. Each uses one thread."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from spikeline.stages.kernels.cpu import lucas_kanade
from spikeline.stages.kernels.cpu.simd import jit_kernel
from spikeline.stages.kernels.dispatch import check_shape, to_nchw_array


def compute_normal_terms(
    means: Tensor, coverage: Tensor, velocity: Tensor, span: int, outlier_threshold: float, min_rate: float
) -> Tensor:
    """Return the five products of each pixel's Lucas-Kanade equation."""
    shape = means.shape[1:]
    for planes, plane_count in ((means, 3), (coverage, 3), (velocity, 2)):
        check_shape(planes, plane_count, *shape)
    arrays = to_nchw_array(means), to_nchw_array(coverage), to_nchw_array(velocity)
    return torch.from_numpy(lucas_kanade.compute_normal_terms(*arrays, span, outlier_threshold, min_rate))


def solve_normal_equations(sums: Tensor, prior: Tensor, damping: float) -> Tensor:
    """Return the velocity that solves each pixel's damped 2x2 system."""
    check_shape(sums, 5, *prior.shape[1:])
    check_shape(prior, 2, *sums.shape[1:])
    return torch.from_numpy(lucas_kanade.solve_normal_equations(to_nchw_array(sums), to_nchw_array(prior), damping))


def compute_relative_change(means: Tensor, coverage: Tensor, min_weight: float, min_rate: float) -> Tensor:
    """Return the change of the rate along each trajectory, as a fraction of the rate."""
    for planes in (means, coverage):
        check_shape(planes, 3, *means.shape[1:])
    out = torch.empty(means.shape[1:])
    arrays = (to_nchw_array(planes).reshape(3, -1) for planes in (means, coverage))
    _relative_change_kernel(*arrays, np.float32(min_weight), np.float32(min_rate), out.numpy().reshape(-1))
    return out


@jit_kernel
def _relative_change_kernel(
    means: np.ndarray, coverage: np.ndarray, min_weight: np.float32, min_rate: np.float32, out: np.ndarray
) -> None:
    for pixel in range(len(out)):
        past, future = coverage[0, pixel] * coverage[0, pixel], coverage[2, pixel] * coverage[2, pixel]
        past_weight, future_weight, rate = past * past + min_weight, future * future + min_weight, means[1, pixel]
        change = abs(means[0, pixel] - rate) * past_weight + abs(means[2, pixel] - rate) * future_weight
        out[pixel] = change / ((past_weight + future_weight) * (rate + min_rate))
