"""Image and flow metrics, per item of a batch. They are differentiable, so they also serve as losses."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_PSNR = 100  # dB; the score of identical images, so that means stay finite
SSIM_WINDOW = 7


def normalize_rates(rates: Tensor, gain: float | Tensor) -> Tensor:
    """Divide `rates` by `gain`, both in spikes per read-out, and clip to 0 (black) to 1 (white)."""
    return (rates / gain).clamp(0, 1)


def compute_psnr(images: Tensor, target: Tensor) -> Tensor:
    """Return the PSNR in dB of `images` against `target`, both (..., y, x) from 0 to 1."""
    return -10 * (images - target).square().mean((-2, -1)).clamp(min=10 ** (-MAX_PSNR / 10)).log10()


def compute_ssim(images: Tensor, target: Tensor) -> Tensor:
    """Return the SSIM (Wang et al. 2004) of `images` against `target`, both (..., y, x) from 0 to 1.

    It has scikit-image's defaults: a uniform window, evaluated only where it lies inside the frame.
    """
    moments = torch.stack([images, target, images * images + target * target, images * target])
    planes = moments.reshape(-1, 1, *images.shape[-2:])
    means = F.avg_pool2d(F.avg_pool2d(planes, (SSIM_WINDOW, 1), 1), (1, SSIM_WINDOW), 1)
    x, y, squares, product = means.view(*moments.shape[:-2], *means.shape[-2:])
    bessel_correction = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    luminance = (2 * x * y + 0.01**2) / (x * x + y * y + 0.01**2)
    structure = (2 * bessel_correction * (product - x * y) + 0.03**2) / (
        bessel_correction * (squares - x * x - y * y) + 0.03**2
    )
    return (luminance * structure).mean((-2, -1))


def compute_end_point_error(flow: Tensor, target: Tensor, epsilon: float = 0) -> Tensor:
    """Return the mean distance between `flow` and `target`, both (..., component, y, x) in pixels.

    A loss needs a positive `epsilon`, in pixels, to have a finite gradient at zero error.
    """
    return ((flow - target).square().sum(-3) + epsilon**2).sqrt().mean((-2, -1))
