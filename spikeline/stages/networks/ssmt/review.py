"""The review head, which decides how much the memory contributes to the output image.

The memory is stale where a scene's fine detail changes between images. Such change is indistinguishable from sensor
noise in one pixel, but not in a few thousand, so the head pools its features over a wide window.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.networks.layers import (
    Conv,
    ResidualBlock,
    concat_space_to_depth,
    depth_to_space,
    to_channels_last,
    upsample_bilinear,
)

CELL_SIZE = 4  # the height and width of a cell, in pixels of the feature map
WINDOW_SIZE = 9  # the height and width of the pooling window, in cells
SIGNED_CHANNELS = 4  # the leading residual channels, which can be added to the image; the other two are magnitudes
RESIDUAL_CHANNELS = SIGNED_CHANNELS + 2
CANDIDATE_COUNT = 3  # with look-ahead: the warped next image, and the short and the long static mean
GATE_SLOPE = 4
GATE_OFFSETS = (-1.5, -3.0, -3.0)  # the logit of each candidate's weight in an untrained head


class ReviewInputs(NamedTuple):
    """The arguments of `ReviewHead.forward`. `residuals` is divided by `scale`."""

    image: Tensor  # (batch, 1, y, x): the unreviewed image, in spikes per read-out
    scale: Tensor  # (batch, 1, y, x), from `compute_brightness_scale`
    features: Tensor  # (batch, feature_channels, y / 2, x / 2): the last hidden layer of `MemoryNet`
    # (batch, 6, y, x), from `compute_residual_features`. With look-ahead, four channels follow: each candidate minus
    # the image, and the last channel of `compute_static_means`.
    residuals: Tensor


def compute_residual_features(image: Tensor, initial: Tensor, memory_residual: Tensor, bin_residuals: Tensor) -> Tensor:
    """Return the review head's per-pixel input, (batch, 6, y, x). Channel 0 is `image - initial`.

    Args:
        image: The unreviewed image, (batch, 1, y, x).
        initial: The image of the clip alone, of the same shape.
        memory_residual: The warped previous image minus `initial`, of the same shape.
        bin_residuals: The clip's rates, aligned along the flow, minus `initial`: (batch, bin, y, x).
    """
    half = bin_residuals.shape[1] // 2
    early, late = bin_residuals[:, :half].mean(1, keepdim=True), bin_residuals[:, -half:].mean(1, keepdim=True)
    deviation = bin_residuals.abs().mean(1, keepdim=True)
    return torch.cat(
        [image - initial, memory_residual, (early + late) / 2, (early - late) / 2, deviation, initial.abs()], 1
    )


class ReviewHead(nn.Module):
    """Predicts a correction of the image as a per-pixel weighted sum of the signed residuals, plus an offset.

    With `look_ahead`, it then blends the result with each candidate image in turn.
    """

    def __init__(self, *, feature_channels: int, width: int, look_ahead: bool) -> None:
        super().__init__()
        self.from_features = Conv(feature_channels, width, 1, gain=0.5)
        self.from_evidence = Conv(4 * (2 * SIGNED_CHANNELS + 2), width, 1, bias=False)
        self.near = ResidualBlock(width)
        self.wide = nn.Sequential(Conv(2 * width, 2 * width, 1, relu=True, gain=1.4), Conv(2 * width, width, 1))
        self.decide = nn.Sequential(ResidualBlock(width), Conv(width, 4 * (SIGNED_CHANNELS + 1), 1, gain=0.005))
        self.look_ahead = look_ahead
        if look_ahead:
            self.from_candidates = Conv(4 * (2 * CANDIDATE_COUNT + 2), width, 1, bias=False, gain=0.1)
            self.gates = Conv(width, 4 * CANDIDATE_COUNT, 1, gain=0.02)
            self.gate_offsets = nn.Parameter(torch.tensor(GATE_OFFSETS).view(-1, 1, 1))

    def forward(self, image: Tensor, scale: Tensor, features: Tensor, residuals: Tensor) -> Tensor:
        """Return the reviewed image, float32 (batch, 1, y, x). `ReviewInputs` describes the arguments."""
        residuals, candidates = residuals[:, :RESIDUAL_CHANNELS].float(), residuals[:, RESIDUAL_CHANNELS:].float()
        signed_residuals = residuals[:, :SIGNED_CHANNELS]
        x = self.from_evidence(encode_residuals(signed_residuals, residuals), self.from_features(features))
        if self.look_ahead:
            x = self.from_candidates(encode_residuals(candidates, candidates), x)
        x = self.near(x)
        hidden = self.decide[0](x + upsample_bilinear(self.wide(pool_window(x)), CELL_SIZE).to(x.dtype))
        prediction = depth_to_space(self.decide[1](hidden)).float()
        weights, offset = prediction[:, :SIGNED_CHANNELS], prediction[:, SIGNED_CHANNELS:]
        correction = (weights * signed_residuals).sum(1, keepdim=True) + offset / 128
        if self.look_ahead:
            gates = (depth_to_space(self.gates(hidden)).float() * GATE_SLOPE + self.gate_offsets).sigmoid()
            correction = correction + gates[:, :1] * candidates[:, :1]
            for index in range(1, CANDIDATE_COUNT):
                correction = correction.lerp(candidates[:, index, None], gates[:, index, None])
        return image + correction * scale


def encode_residuals(signed_residuals: Tensor, residuals: Tensor) -> Tensor:
    """Return `signed_residuals` and the log magnitudes of `residuals` as features at half resolution."""
    return concat_space_to_depth(signed_residuals * 32, (residuals.abs() + 5e-4).log() / 1.5 + 3)


def pool_window(x: Tensor) -> Tensor:
    """Average `x` and its magnitude over a wide window, giving twice the channels and one value for each cell."""
    cell_means = F.avg_pool2d(torch.cat([x, x.abs()], 1).float(), CELL_SIZE)
    return to_channels_last(F.avg_pool2d(cell_means, WINDOW_SIZE, 1, WINDOW_SIZE // 2, count_include_pad=False))
