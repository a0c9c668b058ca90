"""The blocks in which the full-size RAFT (Teed and Deng 2020) differs from the small one. RAFT has `width` 128."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.core.series import CLIP_LENGTH
from spikeline.stages.networks.clip_features import center_rates, extract_windows
from spikeline.stages.networks.layers import Conv, check_size_multiple, to_channels_last
from spikeline.stages.networks.raft.blocks import FEATURE_STRIDE, ClipEncoding, ConvGRU


class NormalizedConv(nn.Module):
    """A convolution followed by batch norm if `batch_norm`, and otherwise by instance norm."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, *, stride: int = 1, batch_norm: bool
    ) -> None:
        super().__init__()
        self.conv = Conv(in_channels, out_channels, kernel_size, stride=stride, bias=False, norm=batch_norm)
        self.batch_norm = batch_norm

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(x)
        # `layer_norm` over (y, x) equals instance norm, and also accepts a single pixel.
        return y if self.batch_norm else F.layer_norm(y.float(), y.shape[2:])


class EncoderBlock(nn.Module):
    """A residual block. If it changes the channel count, it also halves the height and width."""

    def __init__(self, in_channels: int, out_channels: int, *, batch_norm: bool) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.first = NormalizedConv(in_channels, out_channels, stride=stride, batch_norm=batch_norm)
        self.second = NormalizedConv(out_channels, out_channels, batch_norm=batch_norm)
        self.skip = NormalizedConv(in_channels, out_channels, 1, batch_norm=batch_norm) if stride == 2 else None

    def forward(self, x: Tensor) -> Tensor:
        # Slice instead of using a strided 1x1 convolution, whose backward pass in oneDNN corrupts memory on AVX2
        # when there are few channels.
        shortcut = x if self.skip is None else self.skip(to_channels_last(x[..., ::2, ::2]))
        return (shortcut + self.second(self.first(x).relu()).relu()).relu()


def _build_backbone(in_channels: int, width: int, *, batch_norm: bool) -> nn.Sequential:
    widths = [width // 2] * 3 + [width * 3 // 4] * 2 + [width] * 2
    return nn.Sequential(
        NormalizedConv(in_channels, widths[0], 7, stride=2, batch_norm=batch_norm),
        nn.ReLU(),
        *(EncoderBlock(*channels, batch_norm=batch_norm) for channels in pairwise(widths)),
        Conv(width, 2 * width, 1),
    )


class RaftEncoder(nn.Module):
    """RAFT's feature and context encoders, with one input channel for each read-out of a clip."""

    def __init__(self, *, width: int) -> None:
        super().__init__()
        self.features = _build_backbone(CLIP_LENGTH, width, batch_norm=False)
        self.context = _build_backbone(CLIP_LENGTH, width, batch_norm=True)

    def extract_clips(self, sequence: Tensor) -> Tensor:
        """Convert a `sequence` of rates or spikes, (batch, read-out, y, x), to the input of `forward`."""
        return extract_windows(sequence, CLIP_LENGTH)

    def forward(self, clips: Tensor) -> ClipEncoding:
        """Encode `clips` of shape (batch * clip, CLIP_LENGTH, y, x)."""
        check_size_multiple(clips, FEATURE_STRIDE)
        clips = to_channels_last(center_rates(clips.float()))
        hidden, context = self.context(clips).chunk(2, 1)
        return ClipEncoding(to_channels_last(self.features(clips).float()), context.relu(), hidden.tanh())


class MotionEncoder(nn.Module):
    """Encodes the correlations and the current motion as `width` channels."""

    def __init__(self, *, correlation_channels: int, width: int) -> None:
        super().__init__()
        self.from_correlations = nn.Sequential(
            Conv(correlation_channels, 2 * width, 1, relu=True), Conv(2 * width, width * 3 // 2, relu=True)
        )
        self.from_motion = nn.Sequential(Conv(2, width, 7, relu=True), Conv(width, width // 2, relu=True))
        self.join = Conv(2 * width, width - 2, relu=True)

    def forward(self, x: Tensor) -> Tensor:
        """Encode `x`, whose channels are the correlations followed by the two components of the motion."""
        correlations, motion = x[:, :-2], x[:, -2:]
        features = self.join(torch.cat([self.from_correlations(correlations), self.from_motion(motion)], 1))
        return torch.cat([features, motion.to(features.dtype)], 1)


class SeparableGRU(nn.Module):
    """A horizontal `ConvGRU` followed by a vertical one."""

    def __init__(self, *, in_channels: int, width: int) -> None:
        super().__init__()
        self.across = ConvGRU(in_channels=in_channels, width=width, kernel_size=(1, 5))
        self.down = ConvGRU(in_channels=in_channels, width=width, kernel_size=(5, 1))

    def forward(self, hidden: Tensor, *inputs: Tensor) -> Tensor:
        return self.down(self.across(hidden, *inputs), *inputs)
