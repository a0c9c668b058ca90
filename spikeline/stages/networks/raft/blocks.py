"""Blocks that the small and the full-size RAFT share.

A cell is one pixel of the feature maps. "Motion" is the flow at the resolution of the cells, measured in cells.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.networks.layers import Conv, depth_to_space, matmul_float32

FEATURE_STRIDE = 8  # the height and width of a cell, in pixels


class ClipEncoding(NamedTuple):
    """The encoder's outputs, each of shape (batch, channel, y / 8, x / 8)."""

    features: Tensor  # float32, for the correlations
    context: Tensor  # an input of the GRU at every iteration
    hidden: Tensor  # the GRU's initial state


class ConvGRU(nn.Module):
    """A convolutional GRU with `width` hidden channels, whose inputs have `in_channels` channels in total."""

    def __init__(self, *, in_channels: int, width: int, kernel_size: tuple[int, int] = (3, 3)) -> None:
        super().__init__()
        self.gates = Conv(width + in_channels, 2 * width, kernel_size)
        self.candidate = Conv(width + in_channels, width, kernel_size)

    def forward(self, hidden: Tensor, *inputs: Tensor) -> Tensor:
        update, reset = self.gates(torch.cat([hidden, *inputs], 1)).sigmoid().chunk(2, 1)
        return hidden.lerp(self.candidate(torch.cat([reset * hidden, *inputs], 1)).tanh(), update)


class ConvexUpsampler(nn.Module):
    """Computes each pixel's flow as a learned convex combination of the motion of the 3x3 cells around it."""

    def __init__(self, *, in_channels: int, width: int) -> None:
        super().__init__()
        self.weigh = nn.Sequential(
            Conv(in_channels, width, relu=True, gain=1.4), Conv(width, 9 * FEATURE_STRIDE**2, 1, gain=0.1)
        )

    def forward(self, motion: Tensor, features: Tensor) -> Tensor:
        """Upsample `motion` to a flow of shape (batch, 2, y, x), in pixels, with weights predicted from `features`."""
        batch_size, _, height, width = motion.shape
        weights = self.weigh(features).permute(0, 2, 3, 1).unflatten(3, (9, FEATURE_STRIDE**2)).float().softmax(3)
        neighbors = F.pad(motion * FEATURE_STRIDE, (1, 1, 1, 1), "replicate").unfold(2, 3, 1).unfold(3, 3, 1)
        cell_flows = matmul_float32(neighbors.flatten(4).permute(0, 2, 3, 1, 4), weights)
        return depth_to_space(cell_flows.mT.reshape(batch_size, height, width, -1).permute(0, 3, 1, 2), FEATURE_STRIDE)
