"""Per-pixel factors that bring a network's input into the range it was trained on: no outliers, and enough light.

Images are (batch, 1, y, x), in spikes per read-out. The height and width are multiples of `CELL_SIZE`.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.stages.networks.layers import upsample_bilinear

CELL_SIZE = 8  # pixels
MIN_NORMALIZED_RATE = 0.06  # spikes per read-out; dimmer regions are amplified to this level
MIN_RATE = 1e-5  # below the rate of a pixel that never fires
# A pixel is replaced gradually between the two ratios, so that rounding cannot change the result abruptly.
HOT_RATIOS = 1.5, 1.9  # of a pixel's rate to that of its brightest neighbor plus the range of all its neighbors
DEAD_RATIOS = 5.0, 8.0  # of the darkest neighbor's rate, at most `DEAD_NEIGHBOR_RATE`, to the pixel's rate
DEAD_NEIGHBOR_RATE = 0.002  # so a dead pixel has next to no spikes, unlike a dark detail
DEAD_CONTRASTS = 0.25, 0.4  # of the darkest neighbor's rate to the brightest's; at a stronger edge, black is plausible


def compute_repair_gains(mean_rates: Tensor) -> Tensor:
    """Return the factor that gives each isolated hot or dead pixel the mean rate of its four nearest neighbors.

    The factor of all other pixels is 1.
    """
    rates = mean_rates.clamp(min=MIN_RATE)
    padded = F.pad(rates, (1, 1, 1, 1), "reflect")
    left, right, center = padded[..., :-2], padded[..., 2:], padded[..., 1:-1]
    extremes = []
    for select in (torch.maximum, torch.minimum):
        sides = select(left, right)
        rows = select(sides, center)
        extremes.append(select(sides[..., 1:-1, :], select(rows[..., :-2, :], rows[..., 2:, :])))
    neighbor_mean = (left[..., 1:-1, :] + right[..., 1:-1, :] + center[..., :-2, :] + center[..., 2:, :]) / 4
    brightest, darkest = extremes
    hot_weight = compute_ramp(rates / (2 * brightest - darkest), HOT_RATIOS)
    dead_weight = compute_ramp(darkest.clamp(max=DEAD_NEIGHBOR_RATE) / rates, DEAD_RATIOS)
    weight = hot_weight + dead_weight * compute_ramp(darkest / brightest, DEAD_CONTRASTS)
    return 1 + weight * (neighbor_mean / rates - 1)


def compute_ramp(values: Tensor, limits: tuple[float, float]) -> Tensor:
    """Return 0 for `values` up to the first of `limits`, 1 from the second on, and a linear ramp between them."""
    return ((values - limits[0]) / (limits[1] - limits[0])).clamp(0, 1)


def compute_brightness_scale(image: Tensor) -> Tensor:
    """Return a smooth divisor for `image`: 1 where it is bright, and proportional to its local level where it is dim.

    A network that reads the quotient and whose output is multiplied by the divisor has the same relative accuracy at
    any level of light. The level is the greatest RMS of the adjacent cells, which bounds the quotient beside a lamp.
    """
    levels = F.max_pool2d(F.avg_pool2d(image.float().square(), CELL_SIZE), 3, 1, 1).sqrt()
    scale = levels.clamp(MIN_RATE, MIN_NORMALIZED_RATE) / MIN_NORMALIZED_RATE
    return upsample_bilinear(F.avg_pool2d(scale, 3, 1, 1, count_include_pad=False), CELL_SIZE)
