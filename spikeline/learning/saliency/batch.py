"""Batches for the saliency network, and the interface of its datasets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from spikeline.learning.simulator.sampler import RandomSampler


class SaliencyBatch(NamedTuple):
    """Clips with their masks.

    Attributes:
        rates: float (step, batch, 1, y, x), in spikes per read-out.
        masks: float (step, batch, 1, y, x), 0 to 1. Recorded data has a mask for the last step only.
    """

    rates: Tensor
    masks: Tensor

    @staticmethod
    def concatenate(batches: Sequence[SaliencyBatch], device: str) -> SaliencyBatch:
        """Concatenate `batches` along the batch axis, on `device`."""
        return SaliencyBatch(*(torch.cat(tensors, 1).to(device) for tensors in zip(*batches, strict=True)))


class SaliencyDataset(Protocol):
    """A source of training and validation clips. Each clip is a batch of one."""

    def sample_clip(self, sampler: RandomSampler, step_count: int) -> SaliencyBatch:
        """Return a random training clip of `step_count` steps."""

    def get_validation_clips(self, count: int) -> dict[str, list[SaliencyBatch]]:
        """Return at most `count` clips for each named validation condition. They are the same in every call."""
