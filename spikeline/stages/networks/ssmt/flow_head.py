"""SSMT's learnable flow head: a learned blend of two Lucas-Kanade steps between an image and the previous one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.kernels.dispatch import register_kernels
from spikeline.stages.networks.clip_features import center_rates
from spikeline.stages.networks.layers import Conv, ResidualBlock, space_to_depth, to_channels_last, upsample_bilinear
from spikeline.stages.networks.warping import warp_image

CELL_SIZE = 4  # the height and width of a cell, in pixels
SMALL_WINDOW, LARGE_WINDOW = 3, 7  # the height and width of the least-squares windows, in cells
MAX_STEP_PIXELS = 2  # the linearization is invalid for larger steps
ERROR_SCALE = 16  # of the photometric error, as an input of the network


@register_kernels(gpu="lucas_kanade")
def compute_moments(image: Tensor, warped: Tensor) -> Tensor:
    """Average the products of the gradients x and y and the error e = `image - warped` over each cell.

    Both inputs have shape (batch, 1, y, x). The result is (batch, 6, y / 4, x / 4): xx, xy, yy, xe, ye and ee.
    """
    mean = F.pad((image + warped) / 2, (1, 1, 1, 1), "replicate")
    x = (mean[..., 1:-1, 2:] - mean[..., 1:-1, :-2]) / 2
    y = (mean[..., 2:, 1:-1] - mean[..., :-2, 1:-1]) / 2
    e = image - warped
    return F.avg_pool2d(torch.cat([x * x, x * y, y * y, x * e, y * e, e * e], 1), CELL_SIZE)


def compute_window_mean(x: Tensor, window_size: int) -> Tensor:
    """Average `x` over a square of odd `window_size` around each element, with zero padding."""
    row_means = F.avg_pool2d(to_channels_last(x), (1, window_size), 1, (0, window_size // 2))
    return F.avg_pool2d(row_means, (window_size, 1), 1, (window_size // 2, 0)).contiguous()


@register_kernels(gpu="lucas_kanade")
def solve_lucas_kanade(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the damped least-squares problem of each cell, given the `moments` from `compute_moments`.

    Returns:
        The flow step in pixels, and its confidence features: the scaled logarithms of the squared gradient and of the
        squared error. Both have two channels, at the resolution of `moments`.
    """
    xx, xy, yy, xe, ye, ee = moments.split(1, 1)
    damping = 1e-6 + 0.1 * ee + 0.01 * (xx + yy)
    xx, yy = xx + damping, yy + damping
    step = torch.cat([yy * xe - xy * ye, xx * ye - xy * xe], 1) / (xx * yy - xy * xy)
    return step.clamp(-MAX_STEP_PIXELS, MAX_STEP_PIXELS), torch.cat([xx + yy, ee + 1e-6], 1).log() / 4 + 2


class FlowHead(nn.Module):
    """Refines a flow with a weighted sum of the Lucas-Kanade steps of a small and a large window."""

    def __init__(self, *, width: int = 48) -> None:
        super().__init__()
        self.weigh = nn.Sequential(
            Conv(8 + 2 * CELL_SIZE**2, width, relu=True, gain=1.4),
            ResidualBlock(width, dilation=2),
            Conv(width, 4, gain=0.05),
        )

    def forward(self, image: Tensor, previous_image: Tensor, flow: Tensor) -> Tensor:
        """Refine `flow`, (batch, 2, y, x), in pixels, from `image` to `previous_image`, both (batch, 1, y, x)."""
        warped = warp_image(previous_image, flow)
        moments = compute_moments(image, warped)
        fine_step, fine_confidence = solve_lucas_kanade(compute_window_mean(moments, SMALL_WINDOW))
        coarse_step, coarse_confidence = solve_lucas_kanade(compute_window_mean(moments, LARGE_WINDOW))
        input_features = [
            fine_step,
            coarse_step,
            fine_confidence,
            coarse_confidence,
            space_to_depth((image - warped) * ERROR_SCALE, CELL_SIZE),
            space_to_depth(center_rates(image), CELL_SIZE),
        ]
        prediction = self.weigh(to_channels_last(torch.cat(input_features, 1))).float()
        fine_weight, coarse_weight, residual = prediction.split([1, 1, 2], 1)
        step = fine_step * (fine_weight + 0.25) + coarse_step * (coarse_weight + 0.5) + residual / 2
        return flow + upsample_bilinear(step, CELL_SIZE)
