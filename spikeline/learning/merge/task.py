"""Training of `merge` on the images that the stages of `reconstruct-two-way` compute for simulated scenes.

Those stages cost forty times as much as `merge`, so their images are cached and reused. A resumed run computes them
again.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE
from spikeline.errors import ConfigError
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.ssmt.batch import SSMTExample
from spikeline.learning.ssmt.dataset import open_simulated_dataset
from spikeline.learning.ssmt.losses import compute_batch_psnr, compute_log_mse_loss
from spikeline.learning.ssmt.simulated_dataset import SamplingOptions, SequencePlan
from spikeline.learning.training.config import TrainingConfig
from spikeline.learning.training.task import Task, TrainingSetup
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.learned.fine_flow import FineFlow
from spikeline.stages.learned.initial import Initial
from spikeline.stages.learned.learned_merge import LearnedMerge
from spikeline.stages.learned.transfer import Transfer


class MergeOptions(SamplingOptions):
    """The `options` of a config with `task: merge`. `batch` counts images, and `clips` is the length of a scene."""

    draws: int = Field(default=100, ge=1, description="scenes to simulate and cache in memory")
    draw_every: int = Field(default=1, ge=1, description="steps between new scenes")


class PassImages(NamedTuple):
    """The inputs and targets of `MergeNet`."""

    inputs: Tensor  # (example, clip, 3, y, x): past, future and initial
    images: Tensor  # (example, clip, 1, y, x): the ground truth
    gain: Tensor  # (example, 1, 1, 1)
    loss_weights: Tensor  # (example, clip)


class MergeTask(Task):
    """Trains `merge` on single images, sampled from the cached scenes and flipped at random."""

    stages: ClassVar[dict[str, type[NetworkStage]]] = {
        "initial": Initial,
        "flow": FineFlow,
        "transfer": Transfer,
        "merge": LearnedMerge,
    }
    Options = MergeOptions
    supports_cuda_graph = False
    options: MergeOptions

    def __init__(self, config: TrainingConfig, setup: TrainingSetup) -> None:
        super().__init__(config, setup)
        if config.networks.keys() != self.stages.keys() or self.get_trained_network_names() != ["merge"]:
            raise ConfigError(
                "the task `merge` requires `merge`, and `initial`, `flow` and `transfer` with train=false"
            )
        self.dataset = open_simulated_dataset(config, setup, self.options)
        self._cache: list[PassImages] = []
        self._initial_stage = self._set_up_stage("initial")
        self._pass_stages = [
            [self._set_up_stage(name, backward=backward) for name in ("flow", "transfer")] for backward in (False, True)
        ]

    def forward(self, step: int) -> dict[str, Tensor]:
        """Extend the cache as far as `step` requires, and return the loss on a random sample of cached images."""
        options = self.options
        for scene_index in range(len(self._cache), min(step // options.draw_every + 1, options.draws)):
            self._cache.append(self._compute_passes(self._simulate_scene(scene_index)))
        sampler, samples = RandomSampler(*self.dataset.seed, step, 1), []
        for _ in range(options.batch):
            inputs, images, gain, loss_weights = self._cache[sampler.sample_index(len(self._cache))]
            clip_index = int(torch.multinomial(loss_weights[0], 1))
            planes = torch.cat([inputs, images], 2)[:, clip_index, None].rot90(sampler.sample_index(4), (3, 4))
            planes = planes.mT if sampler.sample_bernoulli(0.5) else planes
            samples.append((*planes.split([3, 1], 2), gain, torch.ones_like(loss_weights[:, :1])))
        batch = PassImages(*map(torch.cat, zip(*samples, strict=True)))
        loss, mean_loss = (compute_log_mse_loss(images, batch) for images in self._merge_passes(batch))
        return {"loss": loss, "gain_over_mean": (mean_loss - loss).detach()}

    def validate(self) -> dict[str, float]:
        """Return the PSNR of the merged image and of the mean of the passes, in each validation condition."""
        scores = {}
        for condition, batch in self._validation_passes.items():
            for name, images in zip(("image", "mean"), self._merge_passes(batch), strict=True):
                scores[f"{condition}/{name}_psnr"] = compute_batch_psnr(images, batch).mean().item()
        return scores

    @cached_property
    def _validation_passes(self) -> dict[str, PassImages]:
        return {
            condition: PassImages(*map(torch.cat, zip(*map(self._compute_passes, examples), strict=True)))
            for condition, examples in self.dataset.get_validation_examples().items()
        }

    def _set_up_stage(self, name: str, **parameters: Any) -> NetworkStage:
        stage = self.stages[name](weights=self.weights_files[name], **parameters)
        stage.setup(self.setup.device)
        return stage

    def _simulate_scene(self, scene_index: int) -> SSMTExample:
        sampler = RandomSampler(*self.dataset.seed, scene_index)
        key_readout = CLIP_LENGTH // 2 + self.options.clips // 2 * CLIP_STRIDE
        conditions = replace(self.dataset.plan_sequence(sampler).conditions, key_readout=key_readout)
        return next(self.dataset.simulate_sequence(SequencePlan(conditions, 1), sampler))

    def _compute_passes(self, example: SSMTExample) -> PassImages:
        readouts, spikes, device = example.image_readouts, example.intervals.spikes, self.setup.device
        intervals = Intervals(spikes.readouts, spikes)
        initial = self._initial_stage.run(readouts, spikes=spikes, intervals=intervals)
        past, future = (
            transfer.run(
                readouts,
                initial=initial,
                flow=flow.run(readouts, intervals=intervals, state={}),
                intervals=intervals,
                state={},
            )
            for flow, transfer in self._pass_stages
        )
        inputs = torch.stack([frames.tensor(device) for frames in (past, future, initial)], 1)
        loss_weights = torch.ones(len(readouts)) if example.loss_weights is None else example.loss_weights
        gain = inputs.new_full((1, 1, 1, 1), example.gain)
        return PassImages(inputs[None], example.images[None, :, None], gain, loss_weights[None].to(device))

    def _merge_passes(self, batch: PassImages) -> tuple[Tensor, Tensor]:
        """Return the network's images, and the means of the two passes."""
        with self.autocast():
            images = self.networks["merge"](*batch.inputs.flatten(0, 1).split(1, 1))
        return images.view_as(batch.images), batch.inputs[:, :, :2].mean(2, keepdim=True)


TASK = MergeTask
