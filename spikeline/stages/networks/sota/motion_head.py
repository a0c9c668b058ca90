"""A head that corrects a saliency map with the motion relative to the background. It is not part of SOTA or SSMT."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.networks.layers import (
    Conv,
    ResidualBlock,
    depth_to_space,
    make_downsampling_conv,
    space_to_depth,
    upsample_bilinear,
)
from spikeline.stages.networks.ssmt.flow_head import (
    SMALL_WINDOW,
    compute_moments,
    compute_window_mean,
    solve_lucas_kanade,
)
from spikeline.stages.networks.warping import warp_channels

CAMERA_MOTION_ITERATIONS = 4
PIXEL_FEATURE_CHANNELS, CELL_FEATURE_CHANNELS = 6, 3


def estimate_local_motion(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate each cell's flow to the previous time step, over all steps of `maps`, (batch, step, y, x).

    Returns:
        The flow in pixels and its confidence features, as from `solve_lucas_kanade`: each (batch, 2, y / 4, x / 4).
    """
    later, earlier = (steps.flatten(0, 1)[:, None] for steps in (maps[:, 1:], maps[:, :-1]))
    moments = compute_moments(later, earlier).unflatten(0, (len(maps), -1)).mean(1)
    return solve_lucas_kanade(compute_window_mean(moments, SMALL_WINDOW))


def estimate_global_motion(maps: Tensor) -> Tensor:
    """Return the weighted median of the cells' flow in `maps`, (batch, step, y, x), as (batch, 2), in pixels.

    Cells with strong gradients and a small error have the most weight. Otherwise a large object would bias the median.
    """
    flow, confidence = (tensor.flatten(2) for tensor in estimate_local_motion(maps))
    flow, order = flow.sort(2)
    weights = (4 * (confidence[:, :1] - confidence[:, 1:])).softmax(2)
    cumulative_weights = weights.expand_as(flow).gather(2, order).cumsum(2)
    return flow.gather(2, (cumulative_weights < 0.5).sum(2, keepdim=True))[..., 0]


def remove_camera_motion(maps: Tensor) -> Tensor:
    """Align all steps of `maps`, (batch, step, y, x), to the last by a translation, and halve the height and width."""
    ages = torch.arange(maps.shape[1] - 1, -1, -1, device=maps.device, dtype=maps.dtype)
    translation, aligned = maps.new_zeros(len(maps), 2), F.avg_pool2d(maps, 2)
    for _ in range(CAMERA_MOTION_ITERATIONS if len(ages) > 1 else 0):
        translation = translation + 2 * estimate_global_motion(aligned)
        # Warp before pooling: the interpolation blur differs between steps, and would be mistaken for motion.
        flow = translation[..., None, None].expand(-1, -1, *maps.shape[2:])
        aligned = F.avg_pool2d(warp_channels(maps, flow, ages), 2)
    return aligned


class MotionHead(nn.Module):
    """Predicts a correction of the saliency logits from the changes that remain after removing camera motion."""

    def __init__(self, *, feature_channels: int, width: int) -> None:
        super().__init__()
        inner_width = width * 3 // 2
        self.from_features = Conv(feature_channels, width, 1, gain=0.2)
        self.from_cues = Conv(4 * PIXEL_FEATURE_CHANNELS + CELL_FEATURE_CHANNELS, width, bias=False)
        self.near = ResidualBlock(width)
        self.wide = nn.Sequential(
            make_downsampling_conv(width, inner_width, gain=1),
            ResidualBlock(inner_width),
            ResidualBlock(inner_width, dilation=2),
            Conv(inner_width, width, 1),
        )
        self.decide = nn.Sequential(ResidualBlock(width), Conv(width, 4, gain=0.01))

    def forward(self, maps: Tensor, logits: Tensor, features: Tensor) -> Tensor:
        """Return the float32 correction to add to `logits`.

        Args:
            maps: Standardized rates, (batch, step, y, x).
            logits: The last step's logits, (batch, 1, y / 2, x / 2).
            features: The last step's decoder features, (batch, feature_channels, y / 4, x / 4).
        """
        step_count = max(2, maps.shape[1])  # a single step is repeated, so that differences exist
        maps = remove_camera_motion(maps).expand(-1, step_count, -1, -1)
        half, last_map = step_count // 2, maps[:, -1:]
        trend = maps[:, -half:].mean(1, keepdim=True) - maps[:, :half].mean(1, keepdim=True)
        variation = maps.diff(dim=1).abs().mean(1, keepdim=True)
        changes = torch.cat([trend, variation, last_map - maps[:, -2:-1]], 1)
        pixel_features = [last_map, (logits / 3).tanh() * 2, logits.sigmoid() * 2 - 1, (changes.abs() * 16).log1p() - 1]
        flow, confidence = estimate_local_motion(maps)
        log_speed = (flow.square().sum(1, keepdim=True).sqrt() * 20).log1p()
        cell_features = torch.cat([log_speed * 2 - 1, confidence], 1)
        input_features = [space_to_depth(torch.cat(pixel_features, 1)), upsample_bilinear(cell_features, 2)]
        x = self.near(self.from_cues(torch.cat(input_features, 1), self.from_features(features)))
        return 4 * depth_to_space(self.decide(x + upsample_bilinear(self.wide(x), 2).to(x.dtype))).float()
