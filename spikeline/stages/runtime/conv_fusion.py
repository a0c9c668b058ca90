"""Prepares a trained network for inference, by fusing each convolution with its batch norm, shortcut and ReLU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.stages.kernels.cpu import winograd
from spikeline.stages.networks.layers import Conv, to_channels_last


def fuse_convolutions(network: nn.Module, dtype: torch.dtype, device: str, *, allow_winograd: bool = True) -> nn.Module:
    """Replace each `Conv` of `network`, in place, with the fastest `FusedConv`, and return `network`.

    Args:
        network: The trained network. It is moved to `device`, set to evaluation mode and frozen.
        dtype: Precision of the convolutions. All other operations stay in float32.
        device: The device that runs the network.
        allow_winograd: Whether to use `WinogradConv`, whose rounding error exceeds that of other float32 kernels.
    """
    network.to(device).eval().requires_grad_(False)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Conv):
                setattr(parent, name, _select_conv_class(child, dtype, device, allow_winograd)(child, dtype))
    return network


def _select_conv_class(conv: Conv, dtype: torch.dtype, device: str, allow_winograd: bool) -> type[FusedConv]:
    is_dense_3x3 = (conv.kernel_size, conv.stride, conv.groups) == ((3, 3), (1, 1), 1)
    fits_winograd = is_dense_3x3 and conv.in_channels % winograd.CHANNEL_MULTIPLE == 0
    if allow_winograd and fits_winograd and device == "cpu" and dtype == torch.float32:
        return WinogradConv
    if device != "cpu" or not torch.backends.mkldnn.is_available():
        return FusedConv
    if dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return OneDnnConv
    return FusedConv


class FusedConv(nn.Module):
    """A convolution with its batch norm folded into the weights, for any device and precision."""

    def __init__(self, conv: Conv, dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = conv.weight.detach(), conv.bias
        if (norm := conv.norm) is not None:
            assert norm.running_mean is not None
            assert norm.running_var is not None
            gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight, bias = weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain
        self.weight = to_channels_last(weight.to(dtype))
        self.bias = None if bias is None else bias.detach().to(dtype)
        self.dtype, self.relu = dtype, conv.relu
        self.stride, self.padding, self.dilation, self.groups = conv.stride, conv.padding, conv.dilation, conv.groups

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Convolve `x`, add `shortcut` and apply any ReLU. All tensors are (batch, channel, y, x)."""
        return self.convolve(self._convert_input(x), None if shortcut is None else self._convert_input(shortcut))

    def _convert_input(self, x: Tensor) -> Tensor:
        return to_channels_last(x.to(self.dtype, memory_format=torch.channels_last))  # `to` alone may skip the layout

    def convolve(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        """Compute `forward` from tensors that are already channels-last and in `self.dtype`."""
        y = F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
        y = y if shortcut is None else y.add_(shortcut)
        return y.relu_() if self.relu else y


class OneDnnConv(FusedConv):
    """A CPU convolution that adds the shortcut and applies ReLU in the same pass, with weights that are packed once.

    It calls the oneDNN operators that `torch.compile` emits.
    """

    def __init__(self, conv: Conv, dtype: torch.dtype) -> None:
        super().__init__(conv, dtype)
        self.geometry = self.padding, self.stride, self.dilation, self.groups
        # oneDNN packs for channels-last only if it is given an input shape. The height and width are arbitrary.
        example_shape = [1, conv.in_channels, 64, 64]
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.geometry, example_shape)

    def convolve(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        fused_conv = torch.ops.mkldnn._convolution_pointwise
        if shortcut is None:
            return fused_conv(x, self.weight, self.bias, *self.geometry, "relu" if self.relu else "none", [], "")
        if shortcut.shape[2:] == (1, 1):  # torch 2.11 cannot infer the memory format of a single pixel, and raises
            y = fused_conv(x, self.weight, self.bias, *self.geometry, "none", [], "").add_(shortcut)
            return y.relu_() if self.relu else y
        activation = "relu" if self.relu else None
        return fused_conv.binary(x, shortcut, self.weight, self.bias, *self.geometry, "add", None, activation, [], None)


class WinogradConv(FusedConv):
    """A 3x3 float32 CPU convolution by Winograd's algorithm. Output channels are padded to `CHANNEL_MULTIPLE`."""

    def __init__(self, conv: Conv, dtype: torch.dtype) -> None:
        super().__init__(conv, dtype)
        self.out_channels, self.channel_padding = conv.out_channels, -conv.out_channels % winograd.CHANNEL_MULTIPLE
        self.weight = winograd.pack_weights(F.pad(self.weight, (0, 0, 0, 0, 0, 0, 0, self.channel_padding)))
        self.padded_bias = F.pad(
            torch.zeros(self.out_channels) if self.bias is None else self.bias, (0, self.channel_padding)
        )

    def convolve(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        if shortcut is not None and self.channel_padding:
            shortcut = F.pad(shortcut, (0, 0, 0, 0, 0, self.channel_padding))
        y = winograd.conv2d(x, self.weight, self.padded_bias, shortcut, self.dilation[0], self.relu)
        return y[:, : self.out_channels]
