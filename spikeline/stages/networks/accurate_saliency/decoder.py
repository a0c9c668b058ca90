"""The decoder that turns the backbone's tokens, the image and its flow into a saliency map."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.networks.accurate_saliency.backbone import LAYER_COUNT
from spikeline.stages.networks.accurate_saliency.settings import AccurateSaliencySettings
from spikeline.stages.networks.layers import (
    Conv,
    ResidualBlock,
    depth_to_space,
    make_downsampling_conv,
    space_to_depth,
    to_channels_last,
    upsample_bilinear,
)

HEAD_COUNT = 4
SPEED_SCALE = 0.004  # frame sides per image: about the slowest motion that is distinct from the flow's error
FIT_ITERATIONS = 3


def resize_decoder_inputs(images: Tensor, flow: Tensor, settings: AccurateSaliencySettings) -> tuple[Tensor, Tensor]:
    """Resize `images` and `flow`, both (batch, channel, y, x), to the sizes that `SaliencyDecoder` takes."""
    return (
        F.interpolate(images, settings.output_side, mode="bilinear", antialias=True),
        F.interpolate(flow, settings.output_side // 2, mode="bilinear", antialias=True),
    )


def fit_background_flow(flow: Tensor, weights: Tensor) -> Tensor:
    """Return the affine flow that fits most of `flow`, by iteratively reweighted least squares from the median.

    Args:
        flow: Shape (batch, 2, y, x), in frame sides. The result has the same shape and unit.
        weights: Shape (batch, 1, y, x): the prior probability that each pixel is background.
    """
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, side, device=flow.device) for side in flow.shape[2:]), indexing="ij")
    basis, vectors, weights = torch.stack([torch.ones_like(x), x, y]).flatten(1), flow.flatten(2), weights.flatten(2)
    sorted_vectors, order = vectors.sort(2)
    cumulative_weights = weights.expand_as(vectors).gather(2, order).cumsum(2)
    fit = sorted_vectors.gather(2, (cumulative_weights < cumulative_weights[..., -1:] / 2).sum(2, keepdim=True))
    for _ in range(FIT_ITERATIONS):
        weighted_basis = basis * weights / (1 + (vectors - fit).square().sum(1, keepdim=True) / SPEED_SCALE**2)
        normal_matrix = weighted_basis @ basis.T + 1e-4 * torch.eye(3, device=flow.device)
        fit = torch.linalg.solve(normal_matrix, weighted_basis @ vectors.mT).mT @ basis
    return fit.view_as(flow)


def compute_motion_features(flow: Tensor, logits: Tensor) -> Tensor:
    """Return the log speeds relative to the background and of the background, (batch, 2, y, x).

    Args:
        flow: Shape (batch, 2, y, x), in frame sides.
        logits: The saliency from appearance alone, (batch, 1, any y, any x). Without it, an object that fills most of
            the frame would be fitted as the background.
    """
    with torch.autocast(flow.device.type, enabled=False):
        weights = F.interpolate(-logits.float(), flow.shape[2:], mode="bilinear").sigmoid().square() + 0.01
        background = fit_background_flow(flow, weights)
    speeds = torch.stack([flow - background, background], 1).square().sum(2).sqrt()
    return (speeds / SPEED_SCALE).log1p()


class SaliencyDecoder(nn.Module):
    """A small transformer over the backbone's tokens, and a U-Net that adds the image's edges and the motion."""

    def __init__(self, settings: AccurateSaliencySettings) -> None:
        super().__init__()
        self.settings, width = settings, settings.width
        coarse_width, middle_width, fine_width = width // 2, width // 3, width // 6
        self.embed = nn.Linear(LAYER_COUNT * settings.backbone_width, width)
        self.positions = nn.Parameter(torch.zeros(1, 1 + settings.grid_side**2, width))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, HEAD_COUNT, 2 * width, 0, batch_first=True, norm_first=True)
                for _ in range(settings.blocks)
            ),
            nn.LayerNorm(width),
        )
        self.coarse_output = Conv(width, 1, 1, gain=0.1)
        self.from_tokens = Conv(width, coarse_width, 1)
        self.stem = nn.Sequential(
            Conv(4 + 2, fine_width, relu=True, gain=1.4), Conv(fine_width, fine_width, relu=True, gain=1.4)
        )
        self.to_middle = make_downsampling_conv(fine_width, middle_width, relu=True)
        self.to_coarse = make_downsampling_conv(middle_width, coarse_width, gain=0.3)
        self.coarse = nn.Sequential(ResidualBlock(coarse_width), Conv(coarse_width, middle_width, 1))
        self.middle = nn.Sequential(ResidualBlock(middle_width), Conv(middle_width, fine_width, 1))
        self.fine = nn.Sequential(ResidualBlock(fine_width), Conv(fine_width, 4, gain=0.1))

    def forward(self, tokens: Tensor, images: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        """Predict saliency logits. Below, `side` is `settings.output_side`.

        Args:
            tokens: The result of `compute_tokens`.
            images: The result of `normalize_exposure`, resized to (batch, 1, side, side).
            flow: Shape (batch, 2, side / 2, side / 2), in frame sides per image.

        Returns:
            The float32 logits in the shape of `images`, and the logits of each patch from appearance alone.
        """
        patches = self.blocks(self.embed(tokens) + self.positions)[:, 1:]
        patches = patches.unflatten(1, (self.settings.grid_side, -1)).permute(0, 3, 1, 2)
        coarse_logits = 2 * self.coarse_output(patches).float()
        motion = compute_motion_features(flow, coarse_logits.detach())
        fine = self.stem(to_channels_last(torch.cat([space_to_depth(4 * images - 2), motion], 1)))
        middle = self.to_middle(fine)
        x = self.coarse(self.to_coarse(middle, self.from_tokens(patches)))
        x = self.middle(upsample_bilinear(x, 2) + middle)
        detail = depth_to_space(self.fine(upsample_bilinear(x, 2) + fine)).float()
        return 2 * detail + F.interpolate(coarse_logits, images.shape[2:], mode="bilinear"), coarse_logits
