"""RAFT's correlation lookup (Teed and Deng 2020), with memory that is linear, not quadratic, in the pixel count.

Pooling and interpolation are linear, so pooling the features gives the same values as pooling the correlation volume.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.stages.kernels.cpu import sampling
from spikeline.stages.kernels.dispatch import register_kernels
from spikeline.stages.networks.layers import matmul_float32, to_channels_last
from spikeline.stages.networks.warping import compute_target_coordinates


def build_pyramid(features: Tensor, level_count: int) -> list[Tensor]:
    """Return `level_count` levels: `features`, (batch, channel, y, x), followed by repeated 2x2 average pooling.

    An odd last row or column is dropped, so a level may be empty.
    """
    pyramid = [features]
    for _ in range(level_count - 1):
        height, width = (size // 2 for size in pyramid[-1].shape[2:])
        cropped = pyramid[-1][..., : 2 * height, : 2 * width]
        pyramid.append(to_channels_last(cropped.unflatten(3, (width, 2)).unflatten(2, (height, 2)).mean((3, 5))))
    return pyramid


@register_kernels(gpu="sampling")
def look_up_correlations(source: Tensor, pyramid: list[Tensor], flow: Tensor, radius: int) -> Tensor:
    """Correlate each pixel of `source` with every pyramid level, in a window around the target of its flow.

    Args:
        source: Float32 features of shape (batch, channel, y, x).
        pyramid: The result of `build_pyramid` for the features that `flow` points into.
        flow: Shape (batch, 2, y, x), in pixels of `source`.
        radius: The window's radius, in pixels of each level.

    Returns:
        Shape (batch, level * (2 * radius + 1)², y, x).
    """
    x, y = compute_target_coordinates(flow)
    windows = [
        correlate_features(source, target, (x + 0.5) / 2**level - 0.5, (y + 0.5) / 2**level - 0.5, radius)
        for level, target in enumerate(pyramid)
    ]
    return torch.cat(windows, 1)


@register_kernels(sampling.correlate_features)
def correlate_features(source: Tensor, target: Tensor, x: Tensor, y: Tensor, radius: int) -> Tensor:
    """Compute the dot products of `source` with a window of `target`, sampled bilinearly with zero padding.

    Args:
        source: Float32 features of shape (batch, channel, y, x).
        target: Float32 features with the same batch size and channels, of any height and width.
        x: The column in `target` of each window's center, (batch, y, x).
        y: The row, likewise.
        radius: The window's radius, in pixels of `target`.

    Returns:
        Shape (batch, (2 * radius + 1)², y, x), with each window in row-major order.
    """
    batch_size, channel_count, height, width = target.shape
    left, top = x.floor(), y.floor()
    offsets = torch.arange(-radius, radius + 2, device=x.device)
    columns = (left.long()[..., None] + offsets).clamp(-1, width) + 1
    rows = (top.long()[..., None] + offsets).clamp(-1, height) + 1
    indices = (rows[..., None] * (width + 2) + columns[..., None, :]).view(batch_size, -1, len(offsets) ** 2)
    queries, keys = source.flatten(2).mT, F.pad(target, (1, 1, 1, 1)).flatten(2).mT
    if keys.shape[1] <= indices.shape[2] * channel_count:  # the all-pairs volume is smaller than the gathered keys
        products = matmul_float32(queries, keys.mT).gather(2, indices)
    else:
        batch_indices = torch.arange(batch_size, device=x.device)[:, None, None]
        products = matmul_float32(keys[batch_indices, indices], queries[..., None])
    products = products.view(*x.shape, len(offsets), len(offsets))
    products = products[..., :-1].lerp(products[..., 1:], (x - left)[..., None, None])
    products = products[..., :-1, :].lerp(products[..., 1:, :], (y - top)[..., None, None])
    return products.flatten(3).permute(0, 3, 1, 2)
