"""The supervised terms of SOTA's eq. 15. Maps and masks are (batch, 1, y, x), 0 to 1."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_iou_loss(maps: Tensor, masks: Tensor) -> Tensor:
    """Return 1 minus the mean soft intersection over union of `maps` and `masks`."""
    intersection = (maps * masks).sum((1, 2, 3))
    union = (maps + masks).sum((1, 2, 3)) - intersection
    return 1 - ((intersection + 1) / (union + 1)).mean()


def compute_coarse_loss(side_logits: list[Tensor], masks: Tensor) -> Tensor:
    """Return the summed cross-entropy of `side_logits` against pooled `masks`, for the steps that have masks."""
    terms = [
        F.binary_cross_entropy_with_logits(logits[-len(masks) :], F.adaptive_avg_pool2d(masks, logits.shape[-1]))
        for logits in side_logits
    ]
    return torch.stack(terms).sum()
