"""Merges the images of a forward and a backward pass of the memory."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from spikeline.stages.networks.clip_features import center_rates
from spikeline.stages.networks.layers import (
    Conv,
    ResidualBlock,
    concat_space_to_depth,
    depth_to_space,
    upsample_bilinear,
)
from spikeline.stages.networks.normalization import compute_brightness_scale
from spikeline.stages.networks.settings import MergeSettings
from spikeline.stages.networks.ssmt.review import CELL_SIZE, encode_residuals, pool_window


class MergeNet(nn.Module):
    """Weights the two passes at each pixel, by how each departs from the clip's own image."""

    def __init__(self, settings: MergeSettings) -> None:
        super().__init__()
        width = settings.width
        self.from_image = Conv(4 * 4, width, gain=0.5)
        self.from_residuals = Conv(4 * 2 * 2, width, bias=False)
        self.near = nn.Sequential(*(ResidualBlock(width) for _ in range(settings.blocks)))
        self.wide = nn.Sequential(Conv(2 * width, 2 * width, 1, relu=True, gain=1.4), Conv(2 * width, width, 1))
        self.decide = nn.Sequential(ResidualBlock(width), Conv(width, 4, 1, gain=0.005))

    def forward(self, past: Tensor, future: Tensor, initial: Tensor) -> Tensor:
        """Return the merged image. All four are float32 (batch, 1, y, x), in spikes per read-out."""
        mean = (past + future) / 2
        scale = compute_brightness_scale(mean)
        residuals = (torch.cat([future - mean, mean - initial], 1) / scale).clamp(-1, 1)
        # A pass that the clip contradicts departs further from `initial`, which makes this product nonzero.
        disagreement = (residuals.prod(1, keepdim=True) * 2e4).asinh()
        image_features = concat_space_to_depth(
            center_rates(mean / scale), _compute_detail(mean / scale) * 16, disagreement, scale.log() / 2
        )
        x = self.near(self.from_residuals(encode_residuals(residuals, residuals), self.from_image(image_features)))
        x = self.decide(x + upsample_bilinear(self.wide(pool_window(x)), CELL_SIZE).to(x.dtype))
        return mean + depth_to_space(x).float().tanh() * (future - mean)


def _compute_detail(image: Tensor) -> Tensor:
    """Return `image` minus the mean of its four nearest neighbors."""
    padded = nn.functional.pad(image, (1, 1, 1, 1), "replicate")
    neighbors = padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:] + padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1]
    return image - neighbors / 4
