"""NIQE (Mittal, Soundararajan and Bovik 2013): the distance of an image's statistics from those of natural images."""

from __future__ import annotations

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

PATCH_SIDE = 96  # pixels
WINDOW_RADIUS, WINDOW_SIGMA = 3, 7 / 6  # pixels, of the Gaussian window of the local mean and contrast
NEIGHBOR_SHIFTS = ((0, 1), (1, 0), (1, 1), (1, -1))
LUMA_WEIGHTS = (0.2989360, 0.5870431, 0.1140209)  # of MATLAB's rgb2gray, with which the model was fitted


def compute_niqe(image: Tensor, natural_mean: Tensor, natural_covariance: Tensor) -> float:
    """Return the NIQE of `image`, or NaN if it has fewer than two patches with texture.

    Args:
        image: RGB, (component, y, x), from 0 to 1. Its luma is rounded to 8 bits.
        natural_mean: The model's mean of the features: float64, (36,).
        natural_covariance: Their covariance: float64, (36, 36).
    """
    height, width = (side // PATCH_SIDE * PATCH_SIDE for side in image.shape[1:])
    if not height or not width:
        return math.nan
    luma = torch.einsum("c,cyx->yx", torch.tensor(LUMA_WEIGHTS).double(), image[:, :height, :width].double())
    luma = (255 * luma).round()[None, None]
    features = torch.cat([_compute_features(luma, PATCH_SIDE), _compute_features(_halve(luma), PATCH_SIDE // 2)], 1)
    complete_features = features[features.isfinite().all(1)]
    if len(complete_features) < 2:
        return math.nan
    offset = natural_mean - features.nanmean(0)
    precision = torch.linalg.pinv((natural_covariance + complete_features.T.cov()) / 2)
    return (offset @ precision @ offset).sqrt().item()


def _halve(luma: Tensor) -> Tensor:
    """Downsample (1, 1, y, x) as MATLAB's imresize does: bicubic with antialiasing, and with mirrored edges."""
    margin = 4
    for axis in (2, 3):
        first, last = luma.narrow(axis, 0, margin), luma.narrow(axis, -margin, margin)
        luma = torch.cat([first.flip(axis), luma, last.flip(axis)], axis)
    halved = F.interpolate(luma, scale_factor=0.5, mode="bicubic", antialias=True)
    return halved[..., margin // 2 : -margin // 2, margin // 2 : -margin // 2]


def _compute_features(luma: Tensor, patch_side: int) -> Tensor:
    """Return the features of each patch of `luma` (1, 1, y, x), as (patch, 18)."""
    taps = (-((torch.arange(-WINDOW_RADIUS, WINDOW_RADIUS + 1).double() / WINDOW_SIGMA) ** 2) / 2).softmax(0)
    moments = F.pad(torch.cat([luma, luma * luma]), [WINDOW_RADIUS] * 4, "replicate")
    mean, mean_square = F.conv2d(moments, torch.outer(taps, taps)[None, None])[:, 0]
    coefficients = (luma[0, 0] - mean) / ((mean_square - mean * mean).abs().sqrt() + 1)
    patches = coefficients.unfold(0, patch_side, patch_side).unfold(1, patch_side, patch_side).flatten(0, 1)
    shape, left_scale, right_scale = _fit_distribution(patches)
    features = [shape, (left_scale + right_scale) / 2]
    for shift in NEIGHBOR_SHIFTS:
        shape, left_scale, right_scale = _fit_distribution(patches * patches.roll(shift, (1, 2)))
        center = (right_scale - left_scale) * _divide_gammas(2 / shape, 1 / shape)
        features += [shape, center, left_scale, right_scale]
    return torch.stack(features, 1)


def _fit_distribution(patches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit an asymmetric generalized Gaussian to each of `patches`. Return its shape, left scale and right scale."""
    values = patches.flatten(1)
    squares = values * values
    left, right = (((squares * mask).sum(1) / mask.sum(1)).sqrt() for mask in (values < 0, values > 0))
    skew = left / right
    moment_ratio = values.abs().mean(1) ** 2 / squares.mean(1) * (skew**3 + 1) * (skew + 1) / (skew**2 + 1) ** 2
    shapes, moment_ratios = _build_shape_table()
    shape = shapes[(moment_ratios - moment_ratio[:, None]).abs().argmin(1)]
    scale_factor = _divide_gammas(1 / shape, 3 / shape).sqrt()
    return shape, left * scale_factor, right * scale_factor


@cache
def _build_shape_table() -> tuple[Tensor, Tensor]:
    """Return the shapes that the published code searches, and the ratio of the moments of each."""
    shapes = torch.arange(200, 10_001).double() / 1000
    return shapes, _divide_gammas(2 / shapes, 1 / shapes) * _divide_gammas(2 / shapes, 3 / shapes)


def _divide_gammas(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator.lgamma() - denominator.lgamma()).exp()
