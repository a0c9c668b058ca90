"""Optical flow from a clip to the previous one: eq. 9 to 11 of SSMT (Dong et al.), a RAFT (Teed and Deng) on rates."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.networks.clip_features import BIN_COUNT, bin_rates
from spikeline.stages.networks.layers import (
    Conv,
    ResidualBlock,
    check_size_multiple,
    make_downsampling_conv,
    to_channels_last,
    upsample_bilinear,
)
from spikeline.stages.networks.raft import correlation, full_size
from spikeline.stages.networks.raft.blocks import FEATURE_STRIDE, ClipEncoding, ConvexUpsampler, ConvGRU
from spikeline.stages.networks.settings import FlowSettings

CORRELATION_SCALE = 3  # of the small design, whose features have unit length
CHANNEL_REPEATS = 3  # an input with few channels is repeated, so that inputs with many channels do not dominate it


def compute_log_rate_features(bins: Tensor) -> Tensor:
    """Return the log of `bins` minus its local mean, followed by `CHANNEL_REPEATS` channels of that mean.

    Subtracting the mean makes dark scenes match as well as bright ones. `bins` has shape (batch, BIN_COUNT, y, x).
    """
    log_rates = (bins + 0.02).log()
    local_mean = upsample_bilinear(F.avg_pool2d(log_rates.mean(1, keepdim=True), FEATURE_STRIDE), FEATURE_STRIDE)
    return torch.cat([(log_rates - local_mean) * 3, *[local_mean / 2 + 1] * CHANNEL_REPEATS], 1)


class FlowEncoder(nn.Module):
    """The small design's encoder. It encodes each clip alone, so both pairs that contain a clip share its encoding."""

    def __init__(self, *, width: int) -> None:
        super().__init__()
        inner_width = width * 3 // 2
        self.layers = nn.Sequential(
            make_downsampling_conv(BIN_COUNT + CHANNEL_REPEATS, width // 2, relu=True),
            make_downsampling_conv(width // 2, width),
            ResidualBlock(width),
            make_downsampling_conv(width, inner_width),
            ResidualBlock(inner_width),
            ResidualBlock(inner_width),
            Conv(inner_width, 3 * width, 1),
        )

    def extract_clips(self, sequence: Tensor) -> Tensor:
        """Convert a `sequence` of rates or spikes, (batch, read-out, y, x), to the input of `forward`."""
        return bin_rates(sequence.float())

    def forward(self, bins: Tensor) -> ClipEncoding:
        """Encode `bins` of shape (batch * clip, BIN_COUNT, y, x)."""
        check_size_multiple(bins, FEATURE_STRIDE)
        features, context, hidden = self.layers(to_channels_last(compute_log_rate_features(bins))).chunk(3, 1)
        return ClipEncoding(to_channels_last(F.normalize(features.float(), dim=1)), context.relu(), hidden.tanh())


class FlowNet(nn.Module):
    """RAFT's iterative update, starting from the previous pair's motion. Create it with `build_flow_net`.

    Args:
        settings: The architecture.
        encoder: Computes a `ClipEncoding` for each clip.
        motion_encoder: Encodes the correlations and the current motion for `gru`.
        gru: Updates the hidden state from the encoded motion and the context.
        flow_head: Predicts the change of the motion from the hidden state.
        upsampler: Converts the final motion to a flow at full resolution.
        correlation_scale: The factor applied to the correlations.
        motion_repeats: The number of copies of the motion in the input of `motion_encoder`.
        upsample_with_context: Whether `upsampler` reads the context in addition to the hidden state.
    """

    def __init__(
        self,
        settings: FlowSettings,
        *,
        encoder: FlowEncoder | full_size.RaftEncoder,
        motion_encoder: nn.Module,
        gru: nn.Module,
        flow_head: nn.Module,
        upsampler: ConvexUpsampler,
        correlation_scale: float,
        motion_repeats: int,
        upsample_with_context: bool,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.encoder = encoder
        self.motion_encoder = motion_encoder
        self.gru = gru
        self.step = flow_head
        self.upsampler = upsampler
        self.correlation_scale = correlation_scale
        self.motion_repeats = motion_repeats
        self.upsample_with_context = upsample_with_context

    def encode_sequence(self, sequence: Tensor) -> ClipEncoding:
        """Encode each clip of `sequence`, (batch, read-out, y, x), which holds what `settings.reads` names."""
        return self.encoder(self.encoder.extract_clips(sequence))

    def forward(
        self, clip: ClipEncoding, previous_features: Tensor, motion: Tensor, iteration_count: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Estimate the flow from `clip` to the previous clip.

        Args:
            clip: The current clip's encoding.
            previous_features: The `features` of the previous clip's encoding.
            motion: The previous pair's final motion (the paper's motion memory), (batch, 2, y / 8, x / 8), in cells.
            iteration_count: The number of updates.

        Returns:
            The float32 flow, (batch, 2, y, x), in pixels, and the motion after each iteration.
        """
        pyramid = correlation.build_pyramid(previous_features * self.correlation_scale, self.settings.levels)
        hidden, motions = clip.hidden, []
        if not self.settings.motion_memory:
            motion = torch.zeros_like(motion)
        for _ in range(iteration_count):
            motion = to_channels_last(motion.detach())
            correlations = correlation.look_up_correlations(clip.features, pyramid, motion, self.settings.radius)
            motion_features = self.motion_encoder(torch.cat([correlations, *[motion] * self.motion_repeats], 1))
            hidden = self.gru(hidden, motion_features, clip.context)
            motion = motion + self.step(hidden).float()
            motions.append(motion)
        upsampler_features = torch.cat([hidden, clip.context], 1) if self.upsample_with_context else hidden
        return self.upsampler(motion, upsampler_features), motions


def build_flow_net(settings: FlowSettings) -> FlowNet:
    """Return an untrained `FlowNet` with the blocks of `settings.design`."""
    width = settings.width
    correlation_channels = settings.levels * (2 * settings.radius + 1) ** 2
    if settings.design == "raft":
        return FlowNet(
            settings,
            encoder=full_size.RaftEncoder(width=width),
            motion_encoder=full_size.MotionEncoder(correlation_channels=correlation_channels, width=width),
            gru=full_size.SeparableGRU(in_channels=2 * width, width=width),
            flow_head=_build_flow_head(in_channels=width, width=2 * width),
            upsampler=ConvexUpsampler(in_channels=width, width=2 * width),
            correlation_scale=(2 * width) ** -0.5,
            motion_repeats=1,
            upsample_with_context=False,
        )
    inner_width = width * 3 // 2
    return FlowNet(
        settings,
        encoder=FlowEncoder(width=width),
        motion_encoder=nn.Sequential(
            Conv(correlation_channels + 2 * CHANNEL_REPEATS, inner_width, 1, relu=True, gain=1.4),
            Conv(inner_width, width, relu=True, gain=1.4),
        ),
        gru=ConvGRU(in_channels=2 * width, width=width),
        flow_head=_build_flow_head(in_channels=width, width=width),
        upsampler=ConvexUpsampler(in_channels=2 * width, width=2 * width),
        correlation_scale=CORRELATION_SCALE,
        motion_repeats=CHANNEL_REPEATS,
        upsample_with_context=True,
    )


def _build_flow_head(*, in_channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(Conv(in_channels, width, relu=True, gain=1.4), Conv(width, 2, gain=0.05))
