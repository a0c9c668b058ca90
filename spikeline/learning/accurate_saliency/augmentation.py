"""Augments encoded examples, without running the backbone again. It uses torch's global generator."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.learning.accurate_saliency.examples import EncodedBatch

OWN_MOTION_PROBABILITY = 0.35  # that the salient objects get an additional motion
OUTLIER_PROBABILITY = 0.4  # that blocks of the flow are random
LEAK_PROBABILITY = 0.35  # that blocks have the flow of distant pixels
TYPICAL_TEXTURE = 0.025  # a pixel's mean distance from the local mean, in gray levels of 0 to 1
CHANNEL_DROPOUT = 0.15


def augment_batch(batch: EncodedBatch) -> EncodedBatch:
    """Mirror half of the examples, drop channels of the tokens, and give the flow more motion and realistic errors."""
    tokens, images, flow, masks = (tensor.clone() for tensor in batch)
    patches = tokens[::2, 1:].unflatten(1, (math.isqrt(tokens.shape[1] - 1), -1))
    patches.copy_(patches.flip(2))
    for planes in (images, flow, masks):
        planes[::2] = planes[::2].flip(3)
    tokens *= F.dropout(torch.ones_like(tokens[:, :1]), CHANNEL_DROPOUT)
    return EncodedBatch(tokens, images, augment_flow(flow, images, masks), masks)


def augment_flow(flow: Tensor, images: Tensor, masks: Tensor) -> Tensor:
    """Return `flow`, (batch, 2, y, x) in frame sides, with random changes. `images` and `masks` may have any size.

    The large errors imitate those of `fine_flow` on real recordings: blocks, mostly where the image has little texture.
    """
    batch_size, _, side, _ = flow.shape

    def sample_log_uniform(low: float, high: float, probability: float = 1) -> Tensor:
        """Return one factor for each example, which is nonzero with `probability`."""
        values = flow.new_empty(batch_size, 1, 1, 1).uniform_(math.log(low), math.log(high)).exp()
        return values * (torch.rand_like(values) < probability)

    def sample_field(node_count: int, mode: str = "bilinear") -> Tensor:
        nodes = torch.randn(batch_size, 2, node_count, node_count, device=flow.device)
        return F.interpolate(nodes, side, mode=mode)

    def sample_block_mask() -> Tensor:
        return (1.3 * sample_field(4) + 0.2 * sample_field(16, "nearest"))[:, :1] - 0.6 * log_texture > 0.7

    planes = F.adaptive_avg_pool2d(images, side // 2)
    edges = (planes - F.avg_pool2d(planes, 3, 1, 1, count_include_pad=False)).abs()
    log_texture = (F.avg_pool2d(edges, 3, 1, 1, count_include_pad=False) / TYPICAL_TEXTURE + 0.1).log()
    log_texture = F.interpolate(log_texture, side, mode="bilinear")

    own_motion = sample_field(1) + 0.3 * sample_field(3)
    own_motion = own_motion * sample_log_uniform(0.002, 0.06, OWN_MOTION_PROBABILITY)
    flow = flow * sample_log_uniform(0.2, 1.2) + F.adaptive_avg_pool2d(masks, side) * own_motion
    # Displace the motion boundaries, so that the decoder prefers the image's edges.
    grid = F.affine_grid(torch.eye(2, 3, device=flow.device).expand(batch_size, 2, 3), list(flow.shape), False)
    leaks = sample_block_mask() * (sample_field(3) + 0.3 * sample_field(12, "nearest"))
    shifts = sample_field(10) * sample_log_uniform(0.004, 0.04) + leaks * sample_log_uniform(0.2, 1, LEAK_PROBABILITY)
    flow = F.grid_sample(flow, grid + shifts.movedim(1, 3), padding_mode="border", align_corners=False)
    parallax = sample_field(3) * flow.abs().mean((1, 2, 3), keepdim=True) * sample_log_uniform(0.03, 0.5, 0.3)
    outliers = sample_block_mask() * (sample_field(2) + sample_field(12, "nearest") * sample_log_uniform(0.02, 0.4))
    noise = sample_field(12) * sample_log_uniform(0.0001, 0.003, 0.75)
    return flow + parallax + noise + outliers * sample_log_uniform(0.004, 0.08, OUTLIER_PROBABILITY)
