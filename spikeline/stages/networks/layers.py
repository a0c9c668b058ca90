"""Layers that all networks use. Feature maps have shape (batch, channel, y, x), in channels-last memory format."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.kernels.cpu import layout as cpu_layout
from spikeline.stages.kernels.dispatch import register_kernels


def to_channels_last(x: Tensor) -> Tensor:
    """Return `x` in channels-last memory format, without a copy if it already has that format."""
    return x.contiguous(memory_format=torch.channels_last)


class Conv(nn.Conv2d):
    """Convolution, batch norm, shortcut and ReLU, in one module so that inference can fuse them into one kernel.

    The padding preserves the size at stride 1. Arguments that are not listed are those of `nn.Conv2d`.

    Args:
        norm: Whether to apply batch norm, which replaces the bias.
        relu: Whether to apply ReLU last.
        gain: The ratio of the output's standard deviation to the input's, at initialization.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int] = 3,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        norm: bool = False,
        relu: bool = False,
        gain: float = 1.0,
    ) -> None:
        kernel_height, kernel_width = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
        padding = ((kernel_height - 1) // 2 * dilation, (kernel_width - 1) // 2 * dilation)
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias and not norm)
        self.norm = nn.BatchNorm2d(out_channels) if norm else None
        self.relu = relu
        bound = gain * (3 * groups / (in_channels * kernel_height * kernel_width)) ** 0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        if self.norm is not None:
            nn.init.constant_(self.norm.weight, gain)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Convolve `x`. A `shortcut` has the shape of the output, and is added before the ReLU."""
        return self.apply_epilogue(super().forward(x), shortcut)

    def apply_epilogue(self, y: Tensor, shortcut: Tensor | None) -> Tensor:
        """Apply the batch norm, `shortcut` and ReLU to the result `y` of the convolution."""
        y = y if self.norm is None else self.norm(y)
        y = y if shortcut is None else y + shortcut
        return y.relu() if self.relu else y


def make_downsampling_conv(
    in_channels: int, out_channels: int, *, bias: bool = True, relu: bool = False, gain: float = 1.4
) -> Conv:
    """Return a `Conv` with stride 2. Its even kernel size centers each output on the 2x2 pixels that it replaces."""
    return Conv(in_channels, out_channels, 4, stride=2, bias=bias, relu=relu, gain=gain)


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions of `width` channels, with an identity shortcut. `dilation` applies to the first."""

    def __init__(self, width: int, *, dilation: int = 1) -> None:
        super().__init__()
        self.first = Conv(width, width, dilation=dilation, bias=False, relu=True, gain=1.4)
        self.second = Conv(width, width, bias=False, gain=0.1)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), x)


def space_to_depth(x: Tensor, factor: int = 2) -> Tensor:
    """Rearrange `x` from (batch, channel, y, x) to (batch, factor² * channel, y / factor, x / factor).

    Unlike `pixel_unshuffle`, this keeps the channels of each input pixel adjacent.
    """
    batch_size, channel_count, height, width = x.shape
    blocks = x.reshape(batch_size, channel_count, height // factor, factor, width // factor, factor)
    return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).permute(0, 3, 1, 2)


@register_kernels(cpu_layout.concat_space_to_depth, "layout")
def concat_space_to_depth(*tensors: Tensor) -> Tensor:
    """Concatenate `tensors` along the channel dimension, and apply `space_to_depth` with factor 2."""
    return space_to_depth(torch.cat(tensors, 1))


def depth_to_space(x: Tensor, factor: int = 2) -> Tensor:
    """Invert `space_to_depth(x, factor)`. The result is in contiguous (channels-first) memory format."""
    batch_size, _, height, width = x.shape
    blocks = x.unflatten(1, (factor, factor, -1))
    return blocks.permute(0, 3, 4, 1, 5, 2).reshape(batch_size, -1, height * factor, width * factor)


def upsample_bilinear(x: Tensor, factor: int) -> Tensor:
    """Multiply the height and width of `x` by `factor`. The result is float32."""
    return F.interpolate(x.float(), scale_factor=factor, mode="bilinear")


def matmul_float32(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` with autocast disabled, so that float32 inputs stay float32 during training."""
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        return a @ b


def check_size_multiple(x: Tensor, multiple: int) -> None:
    """Raise `ValueError` unless the height and width of `x` are multiples of `multiple`."""
    if x.shape[-2] % multiple or x.shape[-1] % multiple:
        raise ValueError(f"expected a height and width that are multiples of {multiple}, got {tuple(x.shape[-2:])}")
