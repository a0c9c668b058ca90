"""Training of the review head of `transfer`, with all other weights frozen.

The next clip does not read the head's output, so no gradient crosses clips. The frozen networks cost ten times as much
as the head, so their activations are cached and reused. A resumed run computes its earlier batches again.
"""

from __future__ import annotations

from copy import deepcopy
from functools import cached_property
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeline.errors import ConfigError
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.ssmt.batch import SSMTBatch, SSMTExample
from spikeline.learning.ssmt.dataset import open_simulated_dataset
from spikeline.learning.ssmt.losses import compute_batch_psnr, compute_log_mse_loss
from spikeline.learning.ssmt.simulated_dataset import SamplingOptions
from spikeline.learning.ssmt.task import SSMTTask
from spikeline.learning.ssmt.unroll import needs_features, perturb_state, unroll_networks
from spikeline.learning.training.config import TrainingConfig
from spikeline.learning.training.task import Task, TrainingSetup
from spikeline.stages.runtime.conv_fusion import fuse_convolutions


class ReviewOptions(SamplingOptions):
    """The `options` of a config with `task: review`."""

    draws: int = Field(default=100, ge=1, description="batches to simulate and cache in memory")
    draw_every: int = Field(default=1, ge=1, description="steps between new batches")
    images: int = Field(default=16, ge=1, description="images sampled from the cache at each step")


class CachedActivations(NamedTuple):
    """The review head's inputs and targets for one batch. Each is (example, clip, ...), except `gain`."""

    initial: Tensor  # the image of each clip alone
    unreviewed_images: Tensor  # this and the next three are the fields of `ReviewInputs`
    scale: Tensor
    features: Tensor  # float16
    residuals: Tensor  # float16
    images: Tensor  # the ground truth
    loss_weights: Tensor
    gain: Tensor  # (example, 1, 1, 1)


class ReviewTask(Task):
    """Trains the review head on single images, sampled from the cached activations of the frozen networks."""

    stages = SSMTTask.stages
    Options = ReviewOptions
    supports_cuda_graph = False
    options: ReviewOptions

    def __init__(self, config: TrainingConfig, setup: TrainingSetup) -> None:
        super().__init__(config, setup)
        trained_parts = {name: network.train for name, network in config.networks.items()}
        if trained_parts != {"initial": False, "flow": False, "transfer": ("review",)}:
            raise ConfigError(
                "the task `review` requires exactly the networks `initial` and `flow` with train=false, "
                "and `transfer` with train=[review]"
            )
        self.dataset = open_simulated_dataset(config, setup, self.options)
        self.fuse_frozen_networks("initial", "flow")
        self._frozen_networks: dict[str, nn.Module] = dict(self.networks.items())
        self._frozen_networks["transfer"] = fuse_convolutions(
            deepcopy(self.networks["transfer"]), setup.dtype, setup.device
        )
        self._cache: list[CachedActivations] = []
        # Not `recurrent_state`, which checkpoints store: a resumed run starts again from the first batch.
        self._cache_state: dict[str, Tensor] = {}

    def forward(self, step: int) -> dict[str, Tensor]:
        """Extend the cache as far as `step` requires, and return the loss on a random sample of cached images."""
        options, seed = self.options, (self.config.seed, self.setup.rank)
        for batch_index in range(len(self._cache), min(step // options.draw_every + 1, options.draws)):
            torch.manual_seed(RandomSampler(*seed, batch_index, 1).sample_index(2**62))
            self._cache.append(self._compute_activations(self.dataset.sample_examples(batch_index), self._cache_state))
        sampler, samples = RandomSampler(*seed, step), []
        for _ in range(options.images):
            *tensors, gain = activations = self._cache[sampler.sample_index(len(self._cache))]
            example_index, clip_index = (sampler.sample_index(count) for count in activations.images.shape[:2])
            samples.append([*(tensor[example_index, clip_index, None] for tensor in tensors), gain[example_index]])
        batch = CachedActivations(*map(torch.stack, zip(*samples, strict=True)))
        return {"loss": compute_log_mse_loss(self._compute_reviewed_images(batch), batch)}

    def validate(self) -> dict[str, float]:
        """Return the PSNR over the second half of each sequence, by which time the memory has accumulated."""
        scores = {}
        for condition, activations in self._validation_activations.items():
            images_by_name = {
                "image": self._compute_reviewed_images(activations),
                "unreviewed": activations.unreviewed_images,
                "initial": activations.initial,
            }
            for name, images in images_by_name.items():
                psnr = compute_batch_psnr(images, activations)
                scores[f"{condition}/{name}_psnr"] = psnr[:, images.shape[1] // 2 :].mean().item()
        return scores

    @cached_property
    def _validation_activations(self) -> dict[str, CachedActivations]:
        return {
            condition: self._compute_activations(examples, {})
            for condition, examples in self.dataset.get_validation_examples().items()
        }

    def _compute_activations(self, examples: list[SSMTExample], state: dict[str, Tensor]) -> CachedActivations:
        networks = self._frozen_networks
        batch = SSMTBatch.from_examples(examples, self.setup.device, with_features=needs_features(networks))
        with torch.inference_mode():
            valid_mask = perturb_state(networks, batch, state, self.options)
            predictions = unroll_networks(networks, batch, state, valid_mask, true_flow_fraction=self.options.true_flow)
        assert predictions.initial is not None
        images, scale, features, residuals = (
            torch.stack(tensors, 1) for tensors in zip(*predictions.review_inputs, strict=True)
        )
        review_inputs = images, scale, features.half(), residuals.half()
        return CachedActivations(predictions.initial, *review_inputs, batch.images, batch.loss_weights, batch.gain)

    def _compute_reviewed_images(self, activations: CachedActivations) -> Tensor:
        review_head = self.networks["transfer"].get_submodule("review")
        inputs = activations.unreviewed_images, activations.scale, activations.features, activations.residuals
        with self.autocast():
            return review_head(*(tensor.flatten(0, 1).float() for tensor in inputs)).view_as(activations.images)


TASK = ReviewTask
