"""Backward warping, always computed in float32. A flow has shape (batch, 2, y, x), in pixels, with x first."""

from __future__ import annotations

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.stages.kernels.cpu import sampling
from spikeline.stages.kernels.dispatch import register_kernels
from spikeline.stages.networks.layers import depth_to_space, space_to_depth

type InterpolationMode = Literal["bilinear", "bicubic"]


def compute_target_coordinates(flow: Tensor) -> tuple[Tensor, Tensor]:
    """Return the x and y coordinates that `flow` points to, each of shape (batch, y, x), in pixels."""
    rows, columns = (torch.arange(size, device=flow.device) for size in flow.shape[2:])
    return flow[:, 0] + columns, flow[:, 1] + rows[:, None]


@register_kernels(sampling.warp_image, "sampling")
def warp_image(image: Tensor, flow: Tensor, mode: InterpolationMode = "bilinear") -> Tensor:
    """Sample `image`, (batch, channel, y, x), at the coordinates that `flow` points to, with border padding."""
    height, width = image.shape[2:]
    x, y = compute_target_coordinates(flow)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    return F.grid_sample(image.float(), grid, mode, "border", align_corners=False)


@register_kernels(sampling.warp_packed_features, "sampling")
def warp_packed_features(features: Tensor, flow: Tensor, mask: Tensor) -> Tensor:
    """Warp and mask, at full resolution, features that are in `space_to_depth` layout.

    Args:
        features: Shape (batch, 4 * channel, y / 2, x / 2). The result has the same shape and dtype.
        flow: Shape (batch, 2, y, x).
        mask: Shape (batch, 1, y, x). It multiplies the warped features.
    """
    return space_to_depth(warp_image(depth_to_space(features), flow) * mask).to(features.dtype)


@register_kernels(sampling.warp_channels, "sampling")
def warp_channels(images: Tensor, flow: Tensor, flow_scales: Tensor) -> Tensor:
    """Warp channel `c` of `images`, (batch, channel, y, x), by `flow * flow_scales[c]`."""
    channel_flows = flow[:, None] * flow_scales[:, None, None, None]
    return warp_image(images.flatten(0, 1)[:, None], channel_flows.flatten(0, 1)).view_as(images)
