"""SSMT's spike interval-guided alignment as published: eq. 5 and 6, with a modulated deformable convolution."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor, nn

from spikeline.stages.networks.clip_features import SubclipFeatures, center_rates
from spikeline.stages.networks.layers import Conv
from spikeline.stages.networks.warping import warp_image

TAP_OFFSETS = [(x, y) for y, x in product((-1, 0, 1), repeat=2)]


class DeformableConv(nn.Module):
    """A 3x3 convolution with an offset and a mask for each tap (Zhu et al. 2019).

    The taps are accumulated in turn, so only one warped copy of the input is in memory.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.taps = nn.ModuleList(Conv(width, width, 1, bias=tap == (0, 0), gain=1 / 3) for tap in TAP_OFFSETS)

    def forward(self, x: Tensor, offsets: Tensor, masks: Tensor) -> Tensor:
        """Convolve `x`, with `offsets` of shape (batch, tap, 2, y, x), in pixels, and `masks` (batch, tap, 1, y, x)."""
        # Compute `TAP_OFFSETS` on the device, because a CUDA graph cannot capture a copy from the host.
        axis_offsets = torch.arange(-1, 2, device=x.device)
        flows = offsets + torch.cartesian_prod(axis_offsets, axis_offsets).flip(1)[..., None, None]
        total = None
        for conv, flow, mask in zip(self.taps, flows.unbind(1), masks.unbind(1), strict=True):
            total = conv(warp_image(x, flow) * mask, total)
        assert total is not None
        return total


class DeformableAlignment(nn.Module):
    """Aligns subclips with a `DeformableConv`. If `guided`, its offsets also depend on the subclips' rates."""

    def __init__(self, *, width: int, guided: bool) -> None:
        super().__init__()
        self.guided = guided
        self.estimate = nn.Sequential(
            Conv(2 * width + 2 * guided, width, relu=True, gain=1.4), Conv(width, 3 * len(TAP_OFFSETS), gain=0.05)
        )
        self.convolve = DeformableConv(width)

    def forward(self, middle: SubclipFeatures, *sides: SubclipFeatures) -> tuple[list[Tensor], list[Tensor]]:
        """Return the features of each of `sides` aligned to `middle`, and its taps' mean offsets, in pixels."""
        aligned_features, mean_offsets = [], []
        for side in sides:
            guides = [center_rates(side.guide), center_rates(middle.guide)] if self.guided else []
            estimate = self.estimate(torch.cat([side.features, middle.features, *guides], 1))
            offsets, mask_logits = estimate.float().unflatten(1, (len(TAP_OFFSETS), 3)).split([2, 1], 2)
            aligned_features.append(self.convolve(side.features, offsets, mask_logits.sigmoid()))
            mean_offsets.append(offsets.mean(1))
        return aligned_features, mean_offsets
