"""Clips that are reused from a pool, each time with a new random crop, flip and tone curve."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.learning.saliency.batch import SaliencyBatch, SaliencyDataset
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.training.sample_pool import PoolConfig, SamplePool
from spikeline.stages.data.frames import to_tensor


class PooledSaliencyDataset:
    """Training batches from a `SamplePool` of clips. The caller closes `pool`."""

    def __init__(
        self, dataset: SaliencyDataset, config: PoolConfig, seed: tuple[int, ...], step_count: int, device: str
    ) -> None:
        """Create the pool.

        Args:
            dataset: The source of the clips, which must sample on the CPU.
            config: The pool's window and reuse factor.
            seed: With a clip's index, determines that clip.
            step_count: The length of the pooled clips, which is the longest that a batch can have.
            device: Where the clips are cached.
        """
        self._device = device
        self.pool = SamplePool(partial(_simulate_clip, dataset, seed, step_count), self._copy_to_device, config)

    def sample_batch(self, sampler: RandomSampler, draw_count: int, batch_size: int, step_count: int) -> SaliencyBatch:
        """Return `batch_size` augmented clips of `step_count` steps, after `draw_count` clips in earlier batches."""
        self.pool.advance_window(draw_count)
        clips = [self.pool[self.pool.sample_index(sampler, draw_count)] for _ in range(batch_size)]
        rates, masks = (torch.stack(tensors, 1)[-step_count:].float() for tensors in zip(*clips, strict=True))
        return augment_batch(SaliencyBatch(rates, masks))

    def _copy_to_device(self, clip: SaliencyBatch) -> SaliencyBatch:
        return SaliencyBatch(*(to_tensor(tensor[:, 0].numpy(), self._device) for tensor in clip))


def augment_batch(clips: SaliencyBatch) -> SaliencyBatch:
    """Apply a random affine transform, gamma and shading to each of `clips`, using torch's global generator.

    Every second clip is sampled at the nearest pixel, because interpolation would smooth the sensor's noise.
    """
    step_count, batch_size, _, side, _ = clips.rates.shape
    device = clips.rates.device

    def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(batch_size, *(shape or (1, 1)), device=device).uniform_(low, high)

    scale, aspect, angle = (
        sample_uniform(math.log(0.75), math.log(1.2)).exp(),
        sample_uniform(-0.12, 0.12).exp(),
        sample_uniform(-0.15, 0.15),
    )
    coordinates = (torch.arange(side, device=device) + 0.5) * (2 / side) - 1
    x, y = coordinates * scale * aspect * sample_uniform(-1, 1).sign(), coordinates[:, None] * scale / aspect
    max_shift = (1 - scale).abs() + 0.08
    grid = torch.stack(
        [x - angle * y + max_shift * sample_uniform(-1, 1), y + angle * x + max_shift * sample_uniform(-1, 1)], -1
    )
    grid[::2] = (((grid[::2] + 1) * (side / 2)).floor() + 0.5) * (2 / side) - 1
    planes = torch.cat(list(clips))[:, :, 0].transpose(0, 1)
    rates, masks = F.grid_sample(planes, grid, padding_mode="reflection", align_corners=False).tensor_split(
        [step_count], 1
    )
    shading = (
        F.interpolate(sample_uniform(0, 1, 1, 3, 3), (side, side), mode="bilinear")
        * sample_uniform(-0.3, 0.5, 1, 1, 1).relu()
    )
    rates = rates.clamp(min=0) ** sample_uniform(-0.35, 0.35, 1, 1, 1).exp() * (1 - shading)
    return SaliencyBatch(*(tensor.transpose(0, 1)[:, :, None].contiguous() for tensor in (rates, masks)))


def _simulate_clip(dataset: SaliencyDataset, seed: tuple[int, ...], step_count: int, index: int) -> SaliencyBatch:
    return SaliencyBatch(*(tensor.half() for tensor in dataset.sample_clip(RandomSampler(*seed, index, 1), step_count)))
