"""A spiking saliency network, based on SOTA (Liu et al., IJCAI 2025).

Feature maps are real-valued currents of shape (step * batch, channel, y, x). A spiking layer passes them through
`LIFNeurons` and convolves the spikes.
"""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.networks.layers import (
    Conv,
    check_size_multiple,
    depth_to_space,
    space_to_depth,
    to_channels_last,
    upsample_bilinear,
)
from spikeline.stages.networks.settings import SaliencySettings
from spikeline.stages.networks.sota.motion_head import MotionHead
from spikeline.stages.networks.sota.neurons import LIFNeurons, compute_moving_average

MAX_STRIDE = 32  # of the coarsest pyramid level, in pixels
MOTION_SCALE = 16  # brings the motion input's standard deviation close to that of the other inputs
PRIOR_LOGIT = -0.7  # about a third of an image is salient


def standardize_rates(rates: Tensor) -> Tensor:
    """Standardize the square root of each map in `rates`, (..., y, x), to remove the dependence on the light level."""
    sqrt_rates = rates.clamp_min(0).sqrt()
    std, mean = torch.std_mean(sqrt_rates, (-2, -1), keepdim=True)
    return (sqrt_rates - mean) / (std + 0.05 * mean + 1e-6)


def resize_maps(maps: Tensor, size: int) -> Tensor:
    """Resize `maps` from (step, y, x) to (step, 1, size, size), with antialiasing."""
    return F.interpolate(maps[:, None], (size, size), mode="bilinear", antialias=True)


def compute_residual_motion(maps: Tensor, moving_averages: Tensor) -> Tensor:
    """Return the magnitude of the part of `maps - moving_averages` that a global translation does not explain.

    Both inputs have shape (batch, 1, y, x). The result has half the height and width, and zero mean.
    """
    change, background = F.avg_pool2d(maps - moving_averages, 2), F.avg_pool2d(moving_averages, 2)
    for gradient in torch.gradient(background, dim=(2, 3)):
        shift = (change * gradient).mean((2, 3), keepdim=True) / (gradient.square().mean((2, 3), keepdim=True) + 1e-6)
        change = change - shift * gradient
    change = change.abs()
    return MOTION_SCALE * (change - change.mean((2, 3), keepdim=True))


class SpikingConvs(nn.Module):
    """`depth` residual layers, each of neurons, a convolution of `width` channels and batch norm."""

    def __init__(self, *, width: int, depth: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(Conv(width, width, norm=True, gain=0.4) for _ in range(depth))

    def forward(self, x: Tensor, neurons: LIFNeurons) -> Tensor:
        for conv in self.convs:
            x = conv(neurons(x), x)
        return x


class PyramidLevel(nn.Module):
    """One level of the paper's CBS pyramid (eq. 7). It halves the resolution, and outputs `width` channels."""

    def __init__(self, *, in_channels: int, width: int, depth: int, spiking_only: bool) -> None:
        super().__init__()
        self.shortcut = None if spiking_only else Conv(in_channels, width, 1, norm=True, gain=0.7)
        self.widen = Conv(in_channels, width, norm=True, gain=0.7)
        self.body = SpikingConvs(width=width, depth=depth)

    def forward(self, x: Tensor, neurons: LIFNeurons) -> Tensor:
        if self.shortcut is None:
            return self.body(self.widen(F.max_pool2d(neurons(x), 2)), neurons)
        x = F.max_pool2d(x, 2)
        return self.body(self.widen(neurons(x), self.shortcut(x)), neurons)


class MicroDebias(nn.Module):
    """A transformer block in which each time step attends to the next, and the last step to itself (eq. 8 to 10)."""

    def __init__(self, settings: SaliencySettings) -> None:
        super().__init__()
        self.settings, width = settings, settings.widths[-1]
        self.input_repeats = 3 if settings.depthwise == "separate" else 1
        channels = self.input_repeats * width
        self.depthwise = (
            nn.Identity() if settings.depthwise == "none" else Conv(channels, channels, groups=channels, bias=False)
        )
        self.qkv = Conv(channels, 3 * width, 1, groups=self.input_repeats, norm=True)
        self.bypass = Conv(width, width, 1, norm=True) if settings.fusion == "project" else None
        self.project = Conv(width, width, 1, norm=True, gain=0.2)
        self.expand = Conv(width, 2 * width, 1, norm=True)
        self.reduce = Conv(2 * width, width, 1, norm=True, gain=0.2)

    def forward(self, x: Tensor, neurons: LIFNeurons) -> Tensor:
        spikes = neurons(x)
        attention = self._compute_attention(spikes, neurons)
        if self.settings.fusion == "or":
            attention_spikes = neurons(self.project(attention))
            x = spikes + attention_spikes - spikes * attention_spikes
        else:
            x = self.project(attention, x if self.bypass is None else self.bypass(spikes))
        return self.reduce(neurons(self.expand(neurons(x))), x)

    def _compute_attention(self, spikes: Tensor, neurons: LIFNeurons) -> Tensor:
        batch_size = len(spikes) // neurons.steps
        projected = neurons(self.qkv(self.depthwise(torch.cat([spikes] * self.input_repeats, 1))))
        query, key, value = projected.flatten(2).unflatten(1, (3 * self.settings.heads, -1)).mT.chunk(3, 1)
        key, value = (torch.cat([tensor[batch_size:], tensor[-batch_size:]]) for tensor in (key, value))
        if not self.settings.spiking_only:
            return to_channels_last(((query @ key.mT / 2).softmax(-1) @ value).mT.reshape(spikes.shape))
        # Spiking self-attention (Zhou et al. 2023) has no softmax, so the small product `key.mT @ value` can be first.
        currents = query @ (key.mT @ value * query.shape[-1] ** -0.5)
        return neurons(to_channels_last(currents.mT.reshape(spikes.shape)))


class Refinement(nn.Module):
    """A decoder block. It doubles the resolution, and adds a pyramid level that is gated by the global context."""

    def __init__(self, *, in_channels: int, width: int, depth: int, context_channels: int) -> None:
        super().__init__()
        self.narrow = Conv(in_channels, width, 1, norm=True)
        self.gate = Conv(context_channels, width, 1)
        self.body = SpikingConvs(width=width, depth=depth)

    def forward(self, x: Tensor, skip_features: Tensor, context: Tensor, neurons: LIFNeurons) -> Tensor:
        x = upsample_bilinear(self.narrow(x), 2).to(skip_features.dtype)
        return self.body(x.addcmul(skip_features, self.gate(context).sigmoid()), neurons)


def _make_logit_conv(in_channels: int, out_channels: int, kernel_size: int) -> Conv:
    """Return a convolution whose output is `PRIOR_LOGIT` until it is trained."""
    conv = Conv(in_channels, out_channels, kernel_size, gain=0)
    assert conv.bias is not None
    nn.init.constant_(conv.bias, PRIOR_LOGIT)
    return conv


class SaliencyNet(nn.Module):
    """A spiking encoder and decoder, with attention across time steps at the coarsest level."""

    def __init__(self, settings: SaliencySettings) -> None:
        super().__init__()
        self.settings, widths = settings, settings.widths
        decoder_widths = widths[:0:-1]
        self.stem = Conv(1 if settings.spiking_only else 4 * 2 + settings.motion, widths[0], norm=True)
        self.pyramid = nn.ModuleList(
            PyramidLevel(in_channels=in_channels, width=width, depth=depth, spiking_only=settings.spiking_only)
            for (in_channels, width), depth in zip(pairwise(widths), settings.pyramid_depths, strict=True)
        )
        self.debias = nn.ModuleList(MicroDebias(settings) for _ in range(settings.debias_blocks))
        self.refinements = nn.ModuleList(
            Refinement(in_channels=in_channels, width=width, depth=depth, context_channels=widths[-1])
            for (in_channels, width), depth in zip(pairwise(decoder_widths), settings.refine_depths, strict=True)
        )
        self.side_outputs = nn.ModuleList(_make_logit_conv(width, 1, 1) for width in decoder_widths[:-1])
        self.read_out = _make_logit_conv(widths[1], 4, 3)
        self.motion_head = (
            MotionHead(feature_channels=widths[1], width=settings.motion_head) if settings.motion_head else None
        )

    def forward(self, rates: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Predict saliency logits for each time step. No state is kept between calls.

        Args:
            rates: Shape (step, batch, 1, y, x), in spikes per read-out.

        Returns:
            The float32 logits, in the shape of `rates`, and the coarse logits of each decoder level for the training
            loss, (step * batch, 1, level y, level x). The last step has integrated the most input.
        """
        check_size_multiple(rates, MAX_STRIDE)
        step_count, batch_size = rates.shape[:2]
        neurons, spiking_only = LIFNeurons(step_count, self.settings.decay), self.settings.spiking_only
        x = self.stem(to_channels_last(rates.flatten(0, 1)) if spiking_only else self._compute_stem_inputs(rates))
        pyramid_features = []
        for level in self.pyramid:
            x = level(x, neurons)
            pyramid_features.append(x)
        for block in self.debias:
            x = block(x, neurons)
        context = neurons(x).mean((2, 3), keepdim=True)

        activation = neurons if spiking_only else lambda currents: currents
        coarse_logits = []
        decoder_levels = zip(self.refinements, self.side_outputs, pyramid_features[-2::-1], strict=True)
        for refinement, side_output, skip_features in decoder_levels:
            x = activation(x)
            coarse_logits.append(side_output(x).float())
            x = refinement(x, skip_features, context, neurons)
        logits = depth_to_space(self.read_out(activation(x))).float()
        logits = compute_moving_average(logits.unflatten(0, (step_count, -1)))
        if self.motion_head is not None:
            maps = standardize_rates(rates)[:, :, 0].transpose(0, 1)
            correction = self.motion_head(maps, logits[-1], x[-batch_size:])
            logits = torch.cat([logits[:-1], (logits[-1] + correction)[None]])
        logits = logits.flatten(0, 1)
        return (logits if spiking_only else upsample_bilinear(logits, 2)).view_as(rates), coarse_logits

    def _compute_stem_inputs(self, rates: Tensor) -> Tensor:
        maps = standardize_rates(rates)
        maps, moving_averages = maps.flatten(0, 1), compute_moving_average(maps).flatten(0, 1)
        x = space_to_depth(torch.cat([maps, moving_averages], 1))
        if not self.settings.motion:
            return x
        return to_channels_last(torch.cat([x, compute_residual_motion(maps, moving_averages)], 1))
