"""Trains 3x3 convolutions on a CPU by Winograd's algorithm, in the forward pass and for both gradients."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spikeline.stages.kernels.cpu import winograd
from spikeline.stages.kernels.cpu.winograd_gradient import compute_weight_gradient
from spikeline.stages.networks.layers import Conv, to_channels_last


def enable_winograd_training(network: nn.Module) -> None:
    """Replace `forward` of each `Conv` in `network` that the kernels support. The network must run in float32."""
    for conv in network.modules():
        if (
            isinstance(conv, Conv)
            and (conv.kernel_size, conv.stride, conv.groups) == ((3, 3), (1, 1), 1)
            and conv.in_channels % winograd.CHANNEL_MULTIPLE == conv.out_channels % winograd.CHANNEL_MULTIPLE == 0
        ):
            conv.forward = partial(_convolve, conv)  # type: ignore[method-assign]


def _convolve(conv: Conv, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
    bias = x.new_zeros(conv.out_channels) if conv.bias is None else conv.bias
    if conv.norm is None:
        return WinogradConvFunction.apply(x, conv.weight, bias, shortcut, conv.dilation[0], conv.relu)
    return conv.apply_epilogue(
        WinogradConvFunction.apply(x, conv.weight, bias, None, conv.dilation[0], False), shortcut
    )


class WinogradConvFunction(torch.autograd.Function):
    """`Conv.forward` without a batch norm, as one autograd node."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, dilation: int, relu: bool
    ) -> Tensor:
        x, shortcut = to_channels_last(x.detach()), None if shortcut is None else shortcut.detach()
        y = winograd.conv2d(x, winograd.pack_weights(weight.detach()), bias.detach(), shortcut, dilation, relu)
        ctx.save_for_backward(x, weight, y if relu else None)
        ctx.dilation = dilation
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, relu_output = ctx.saved_tensors
        if relu_output is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, relu_output, 0)
        gradient, x_gradient = to_channels_last(gradient), None
        needs_x, needs_weight, needs_bias, needs_shortcut = ctx.needs_input_grad[:4]
        if needs_x:
            packed_weight = winograd.pack_weights(weight.detach().transpose(0, 1).flip(2, 3))
            x_gradient = winograd.conv2d(gradient, packed_weight, x.new_zeros(x.shape[1]), None, ctx.dilation, False)
        return (
            x_gradient,
            compute_weight_gradient(x, gradient, ctx.dilation) if needs_weight else None,
            gradient.sum((0, 2, 3)) if needs_bias else None,
            gradient if needs_shortcut else None,
            None,
            None,
        )
