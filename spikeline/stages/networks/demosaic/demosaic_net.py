"""The `demosaic` network, which corrects a linear interpolation with the rates along the motion."""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.kernels.cpu import demosaic as cpu_demosaic
from spikeline.stages.kernels.dispatch import register_kernels
from spikeline.stages.networks.demosaic.features import WINDOWS, MosaicFeatures
from spikeline.stages.networks.demosaic.settings import DemosaicSettings
from spikeline.stages.networks.fast.motion import MIN_RATE
from spikeline.stages.networks.fast.trajectories import blur
from spikeline.stages.networks.layers import Conv, ResidualBlock

CELL_COMPONENTS = (0, 1, 1, 2)  # the index of R, G or B at each pixel of a cell
# The index in (pixel, component) of the color that each (parity, pixel) samples.
SAMPLED_INDICES = [3 * pixel + CELL_COMPONENTS[parity ^ pixel] for parity in range(4) for pixel in range(4)]
DETAIL_COUNT = 4 * 3 + 4  # of each pixel: the detail of R, G and B, and the difference between two directions
DIFFERENCE_COUNT = 16 * len(WINDOWS) + DETAIL_COUNT
CONTEXT_COUNT = 4 * len(WINDOWS) + 10
MIN_WEIGHT = 0.03  # samples with a smaller total weight are attenuated
MIN_RELATIVE_SCALE = 2e-3  # of the local rate
SMOOTHING_SIGMA = 1.0  # cells


class DemosaicNet(nn.Module):
    """Predicts a weight for each sample's difference from a linear interpolation, and from those the correction.

    As in `BlendNet`, the convolutions see differences that are divided by their local magnitude, and the correction is
    multiplied by it. So a uniform color keeps its rates, at any brightness.
    """

    def __init__(self, settings: DemosaicSettings) -> None:
        super().__init__()
        width = settings.width
        self.stem = Conv(DIFFERENCE_COUNT, width, 1)
        self.context_stem = Conv(CONTEXT_COUNT, width, 1, gain=0.5)
        self.encoder = nn.Sequential(*(ResidualBlock(width) for _ in range(settings.encoder_blocks)))
        self.gate = Conv(width, width, relu=True, gain=1.4)
        self.weight_head = Conv(width, DIFFERENCE_COUNT, 1, gain=0.3)
        self.blend = Conv(DIFFERENCE_COUNT, width, 1)
        self.decoder = nn.Sequential(*(ResidualBlock(width, dilation=2) for _ in range(settings.decoder_blocks)))
        self.head = Conv(width, 4 * 3, 1, gain=0.02)

    def forward(self, features: MosaicFeatures) -> Tensor:
        """Return float32 (batch, y, x, pixel, RGB) for each cell, in spikes per read-out."""
        with torch.autocast(features.mosaic.device.type, enabled=False):
            inputs = _compute_inputs(features)
        # Autograd cannot save an inference tensor.
        base, differences, context, scale = inputs if torch.is_inference_mode_enabled() else map(torch.clone, inputs)
        differences, context = differences.permute(0, 3, 1, 2), context.permute(0, 3, 1, 2)
        hidden = self.encoder(self.stem(differences, self.context_stem(context)))
        hidden = self.blend(self.weight_head(self.gate(hidden)) * differences, hidden)
        correction = self.head(self.decoder(hidden)).permute(0, 2, 3, 1).float()
        return torch.addcmul(base, correction, scale).unflatten(3, (4, 3))


def interpolate_cells(mosaic: Tensor) -> Tensor:
    """Filter `mosaic`, (batch, y, x, pixel), linearly.

    Returns:
        (batch, y, x, 16): R, G and B of each pixel, by the filters of Malvar, He and Cutler (2004), and then for each
        pixel the difference between a horizontal and a vertical estimate of green, which shows an edge's direction.
    """
    padded = F.pad(mosaic.permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate")
    return F.conv2d(padded, _get_cell_filters(mosaic.device)).permute(0, 2, 3, 1)


@cache
@torch.inference_mode(False)
def _get_cell_filters(device: torch.device) -> Tensor:
    """Return the 5x5 filters of `interpolate_cells` as weights of shape (16, pixel, 3, 3)."""
    near, far, center = torch.tensor([[0.0, 1, 0, 1, 0], [1, 0, 0, 0, 1], [0, 0, 1, 0, 0]])
    own, diagonal, near_x, far_x = center.outer(center), near.outer(near), center.outer(near), center.outer(far)
    green = (4 * own + 2 * (near_x + near_x.T) - far_x - far_x.T) / 8
    opposite = (6 * own + 2 * diagonal - 1.5 * (far_x + far_x.T)) / 8
    beside = (5 * own + 4 * near_x - far_x - diagonal + far_x.T / 2) / 8
    horizontal = near_x / 2 - far_x / 4
    filters = [own, green, opposite, beside, own, beside.T, beside.T, own, beside, opposite, green, own]
    # The neighbors of a green pixel have two colors, so they would not cancel in a uniform scene.
    filters += [taps - taps.T for taps in (horizontal, -far_x / 4, -far_x / 4, horizontal)]
    pixels = [pixel for pixel in range(4) for _ in range(3)] + list(range(4))
    shifted = [
        F.pad(taps, (pixel % 2, 1 - pixel % 2, pixel // 2, 1 - pixel // 2))
        for taps, pixel in zip(filters, pixels, strict=True)
    ]
    return F.pixel_unshuffle(torch.stack(shifted)[:, None], 2).contiguous(memory_format=torch.channels_last).to(device)


@register_kernels(cpu_demosaic.compute_differences)
def compute_differences(sums: Tensor, weights: Tensor, references: Tensor, min_weight: float) -> tuple[Tensor, Tensor]:
    """Return the `DIFFERENCE_COUNT` differences of each cell, and the sum of their squares, (batch, y, x, 1).

    Args:
        sums: That of `MosaicFeatures`.
        weights: That of `MosaicFeatures`.
        references: (batch, y, x, 32): the interpolated rate of each (parity, pixel), and then the details.
        min_weight: Added to each weight that a difference is divided by.
    """
    expected, details = references.chunk(2, 3)
    residuals = (sums - weights[..., None] * expected.unflatten(3, (1, 4, 4))) / (weights[..., None] + min_weight)
    differences = torch.cat([residuals.flatten(3), details], 3)
    return differences, differences.square().sum(3, keepdim=True)


@torch.inference_mode()  # selects the kernels in training too
def _compute_inputs(features: MosaicFeatures) -> tuple[Tensor, ...]:
    """Return the linear interpolation, the normalized differences, the context and the scale, channels last."""
    mosaic, sums, weights, velocity = features
    filtered, identity = interpolate_cells(mosaic), torch.eye(DETAIL_COUNT, device=mosaic.device)
    red, first_green, second_green, blue = mosaic.unbind(3)
    motion = velocity.movedim(3, 0).contiguous()
    smooth = blur(torch.stack([red, (first_green + second_green) / 2, blue, *motion]), SMOOTHING_SIGMA)
    colors = smooth[:3]
    # Matrix products select channels much faster than indexing does.
    references = filtered.flatten(0, 2) @ torch.cat([identity[:, SAMPLED_INDICES], identity], 1)
    references.addmm_(colors.flatten(1).T, F.pad(identity[:3, :3].repeat(1, 4), (16, 4)), alpha=-1)
    differences, power = compute_differences(sums, weights, references.unflatten(0, mosaic.shape[:3]), MIN_WEIGHT)

    rate = colors.mean(0) + MIN_RATE
    scale = (blur(power[..., 0], SMOOTHING_SIGMA) / DIFFERENCE_COUNT + (MIN_RELATIVE_SCALE * rate).square()).sqrt()
    speed, saturated = motion.square().sum(0).sqrt(), motion / (motion.abs() + 0.04)
    # The constants bring each value to a range of about -2 to 2.
    planes = [
        0.6 * rate.log() + 1,
        0.6 * (scale / rate).log() + 2,
        *(2 * colors[::2] / rate - 2),
        0.6 * (speed + 0.003).log() + 1.5,
        *(2 * saturated.abs() - 1),
        2 * saturated[0] * saturated[1],
        0.5 * (speed / rate + 0.1).log(),
        0.4 * ((motion - smooth[3:]).square().sum(0) + 1e-6).log() + 4,
    ]
    context = torch.cat([4 * weights.flatten(3) - 1, torch.stack(planes).movedim(0, 3)], 3)
    return filtered[..., :12], differences.div_(scale[..., None]), context, scale[..., None]
