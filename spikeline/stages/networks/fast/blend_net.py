"""The `fast` network, which blends motion-compensated mean rates and then filters the blend."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.kernels.cpu import fast_blend
from spikeline.stages.kernels.dispatch import register_kernels
from spikeline.stages.networks.fast.features import Features
from spikeline.stages.networks.fast.motion import MIN_RATE
from spikeline.stages.networks.fast.trajectories import blur, downsample
from spikeline.stages.networks.layers import Conv, ResidualBlock, concat_space_to_depth, depth_to_space, matmul_float32
from spikeline.stages.networks.settings import FastSettings

# Factors that give the planes of `Features.temporal` similar magnitudes.
TEMPORAL_GAINS = (0.3, 0.8, 1.5, 0.8, 1.0, 0.8, 1.0)
SPATIAL_PLANE_COUNT = 6  # those of `Features.spatial`, and the fine detail of the base image
CONTEXT_PLANE_COUNT = 3  # each holds four values for a block of 2x2 pixels
PLANE_COUNT = len(TEMPORAL_GAINS) + SPATIAL_PLANE_COUNT + CONTEXT_PLANE_COUNT
SELECTION = (
    (1,) * len(TEMPORAL_GAINS) + (0,) * (SPATIAL_PLANE_COUNT + CONTEXT_PLANE_COUNT),
    (0,) * len(TEMPORAL_GAINS) + (1,) * SPATIAL_PLANE_COUNT + (0,) * CONTEXT_PLANE_COUNT,
)
NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (1, 1), (1, -1))  # the (y, x) directions of the predicted 3x3 filter
MIN_RELATIVE_SCALE = 1e-3  # of the local rate
# The network can restore a highlight that was mistaken for a hot pixel, up to this multiple of the base image. Without
# a limit, a small error in that weight would leave a speck in a dim scene.
MAX_RELATIVE_DEFECT = 3.0
SCALE_SIGMA = 1.0  # pixels at half size


class BlendNet(nn.Module):
    """Predicts a weight for each feature plane at each pixel, and then a 3x3 filter and a residual for their blend.

    The convolutions see differences from the base image, divided by their local magnitude, and their outputs are
    multiplied by that magnitude. So the correction vanishes with the differences, at any brightness.
    """

    def __init__(self, settings: FastSettings) -> None:
        super().__init__()
        width, coarse_width, input_width = settings.width, settings.coarse_width, 4 * PLANE_COUNT
        self.stem = nn.Sequential(
            Conv(input_width, input_width, 1, relu=True, gain=1.4), Conv(input_width, width, 1, gain=1.4)
        )
        self.encoder = Conv(width, width, relu=True, gain=1.4)
        self.coarse = nn.Sequential(
            Conv(width, coarse_width, 2, stride=2),
            *(ResidualBlock(coarse_width) for _ in range(settings.coarse_blocks)),
            Conv(coarse_width, 4 * width, 1, gain=0.5),
        )
        self.decoder = Conv(width, width, relu=True)
        self.weight_head = Conv(width, input_width, 1, gain=0.02)
        self.blend_input = Conv(input_width, width, 1, gain=2.0)
        self.blocks = nn.Sequential(*(ResidualBlock(width) for _ in range(settings.blocks)))
        self.filter_head = Conv(width, 4 * (len(NEIGHBOR_OFFSETS) + 2), 1, gain=0.02)

    def forward(self, features: Features) -> Tensor:
        """Return float32 (batch, 1, y, x), in spikes per read-out. The height and width are multiples of 4."""
        return self.blend(features.base, *normalize_features(features))

    def blend(self, base: Tensor, inputs: Tensor, scales: Tensor, sharpening: Tensor) -> Tensor:
        """Compute `forward` from the base image and the results of `normalize_features`."""
        shallow = self.stem(inputs)
        hidden = self.encoder(shallow)
        hidden = self.decoder(_add_upsampled(hidden, self.coarse(hidden)), shallow)
        selection = _get_constant(SELECTION, base.device)
        products, image = blend_planes(self.weight_head(hidden), inputs, base, scales, selection)
        outputs = self.filter_head(self.blocks(self.blend_input(products, hidden)))
        return apply_predicted_filter(outputs, image, scales, sharpening)


@register_kernels(fast_blend.blend_planes)
def blend_planes(
    weights: Tensor, inputs: Tensor, base: Tensor, scales: Tensor, selection: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `weights * inputs`, and `base` plus the sum of those products at their original scale.

    Args:
        weights: (batch, 4 * `PLANE_COUNT`, y / 2, x / 2).
        inputs: The same shape.
        base: (batch, 1, y, x).
        scales: (batch, 2, y, x).
        selection: (2, `PLANE_COUNT`): 1 for the planes that were divided by each of `scales`, and otherwise 0.
    """
    products = weights.float() * inputs
    sums = matmul_float32(products.permute(0, 2, 3, 1), torch.block_diag(*[selection.T] * 4))
    return products, base + (depth_to_space(sums.permute(0, 3, 1, 2)) * scales).sum(1, keepdim=True)


@register_kernels(fast_blend.apply_predicted_filter)
def apply_predicted_filter(outputs: Tensor, image: Tensor, scales: Tensor, sharpening: Tensor) -> Tensor:
    """Add second differences of `image`, (batch, 1, y, x), and two residuals to it.

    Args:
        outputs: (batch, 4 * 6, y / 2, x / 2): a coefficient for each of `NEIGHBOR_OFFSETS`, and a residual for each
            of `scales`.
        image: The blend.
        scales: (batch, 2, y, x).
        sharpening: (batch, 1, y, x): the gain of all terms except the temporal residual.
    """
    *coefficients, temporal_residual, spatial_residual = depth_to_space(outputs.float()).split(1, 1)
    padded, (height, width) = F.pad(image, (1, 1, 1, 1), "replicate"), image.shape[2:]
    correction, doubled = spatial_residual * scales[:, 1:], 2 * image
    for coefficient, (y, x) in zip(coefficients, NEIGHBOR_OFFSETS, strict=True):
        first, second = (padded[..., 1 + sign * y :, 1 + sign * x :][..., :height, :width] for sign in (1, -1))
        correction = correction + coefficient * (first + second - doubled)
    return image + sharpening * correction + temporal_residual * scales[:, :1]


@cache  # a CUDA graph cannot capture the copy from the host
@torch.inference_mode(False)  # autograd cannot save an inference tensor
def _get_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def _add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    """Return `fine + depth_to_space(coarse)`, in one pass and in channels-last memory format."""
    batch_size, _, height, width = coarse.shape
    blocks = coarse.permute(0, 2, 3, 1).unflatten(3, (2, -1)).transpose(2, 3)
    total = fine.permute(0, 2, 3, 1).reshape(blocks.shape) + blocks
    return total.reshape(batch_size, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)


@torch.inference_mode()  # selects the kernels in training too
def _compute_inputs(features: Features) -> tuple[Tensor, Tensor, Tensor]:
    base = features.base
    temporal = features.temporal * _get_constant(TEMPORAL_GAINS, base.device)[:, None, None]
    defects = features.spatial[:, -1:].minimum(MAX_RELATIVE_DEFECT * base)
    spatial = torch.cat([features.spatial[:, :-1], defects, 2 * (base - blur(base, 1.0))], 1)
    powers = [planes.square().mean(1, keepdim=True) for planes in (temporal, spatial)]
    rate, *powers = blur(downsample(torch.cat([base, *powers], 1)), SCALE_SIGMA).split(1, 1)
    rate = rate + MIN_RATE
    half_scales = (torch.cat(powers, 1) + (MIN_RELATIVE_SCALE * rate).square()).sqrt()
    velocity = downsample(features.velocity)
    speed = velocity.square().sum(1, keepdim=True).sqrt()
    deviation = velocity - blur(velocity, 2.0)
    # Bilinear sampling blurs each axis along which the trajectory moves by more than a fraction of a pixel.
    saturated_velocity = velocity / (velocity.abs() + 0.04)
    # The constants bring each value to a range of about -2 to 2.
    context = torch.cat(
        [
            0.6 * rate.log() + 1,
            0.6 * (half_scales / rate).log() + 2,
            0.6 * (speed + 0.003).log() + 1.5,
            saturated_velocity,
            2 * saturated_velocity.abs() - 1,
            2 - 2 * downsample(features.coverage),
            0.5 * (speed / rate + 0.1).log(),
            0.5 * (deviation.square().sum(1, keepdim=True) + 1e-6).log() + 5,
        ],
        1,
    )
    sharpening = speed / (speed + 0.04) + 0.15
    upsampled = F.interpolate(torch.cat([half_scales, sharpening], 1), scale_factor=2, mode="bilinear")
    scales = upsampled[:, :2]
    inputs = concat_space_to_depth(temporal.div_(scales[:, :1]), spatial.div_(scales[:, 1:]), depth_to_space(context))
    return inputs, 0.5 * scales, 0.3 * upsampled[:, 2:]


def normalize_features(features: Features) -> tuple[Tensor, ...]:
    """Return the tensors that `BlendNet.blend` needs besides the base image. They have no gradient.

    Returns:
        The input of the convolutions, (batch, 4 * `PLANE_COUNT`, y / 2, x / 2); the local magnitudes of the temporal
        and the spatial planes, (batch, 2, y, x); and the gain of the final filter, (batch, 1, y, x).
    """
    tensors = _compute_inputs(features)
    # Autograd cannot save an inference tensor.
    return tensors if torch.is_inference_mode_enabled() else tuple(tensor.clone() for tensor in tensors)
