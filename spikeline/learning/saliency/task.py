"""The task that trains the spiking saliency network."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from spikeline.errors import ConfigError
from spikeline.learning.datasets.image_mask_pairs import find_image_mask_pairs
from spikeline.learning.evaluation.metrics.image import compute_ssim
from spikeline.learning.saliency.batch import SaliencyBatch
from spikeline.learning.saliency.dataset import open_saliency_dataset
from spikeline.learning.saliency.losses import compute_coarse_loss, compute_iou_loss
from spikeline.learning.saliency.pooled_dataset import PooledSaliencyDataset
from spikeline.learning.saliency.simulated_dataset import SceneMix
from spikeline.learning.saliency.transport import FIXED_DISTANCES, Critic
from spikeline.learning.saliency.validation import (
    compute_center_prior,
    predict_saliency,
    score_conditions,
    score_saliency,
)
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.training.config import StrictModel, TrainingConfig
from spikeline.learning.training.sample_pool import PoolConfig
from spikeline.learning.training.task import Task, TrainingSetup
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.learned.saliency import Saliency
from spikeline.stages.networks.settings import MAX_SALIENCY_STEPS
from spikeline.storage.filesystem.location import Location

type Weight = Annotated[float, Field(ge=0)]


class LossWeights(StrictModel):
    """The weight of each term of the loss. SOTA's alpha corresponds to the first three."""

    cross_entropy: float = Field(default=1, gt=0)
    iou: Weight = 1
    ssim: Weight = 0
    mse: Weight = 0
    coarse: Weight = 0.3
    transport: Weight = 0


class SaliencyOptions(StrictModel):
    """The `options` section of a config whose task is `saliency`."""

    batch: int = Field(default=8, ge=1, description="clips per step, in each process")
    clip_steps: tuple[Annotated[int, Field(ge=1, le=MAX_SALIENCY_STEPS)], ...] = Field(
        default=(), description="clip lengths, used cyclically; by default, the network's own"
    )
    moving: float = Field(default=0.4, ge=0, le=1, description="fraction of simulated scenes with a moving object")
    empty: float = Field(default=0.1, ge=0, le=1, description="fraction of backgrounds with no salient object")
    extra_data: str | None = Field(default=None, description="more pairs, such as model-labeled ones; never validated")
    extra: float = Field(default=0.12, ge=0, le=1, description="fraction of backgrounds from `extra_data`")
    weights: LossWeights = LossWeights()
    pool: PoolConfig | None = None
    distance: Literal["em", "euclidean", "kl", "js"] = Field(default="em", description="of the transport term")
    freeze_norms: bool = Field(default=False, description="freeze batch norm statistics, for small batches")
    validation_clips: int = Field(default=32, ge=1, description="clips per validation condition")


class SaliencyTask(Task):
    """Trains `saliency`, together with a critic if the loss has the earth mover's transport term."""

    stages: ClassVar[dict[str, type[NetworkStage]]] = {"saliency": Saliency}
    Options = SaliencyOptions
    options: SaliencyOptions

    def __init__(self, config: TrainingConfig, setup: TrainingSetup) -> None:
        super().__init__(config, setup)
        if not self.networks:
            raise ConfigError("the config's networks must name `saliency`")
        options, settings = self.options, self.settings["saliency"]
        self.clip_steps = options.clip_steps or (settings.steps,)
        extra_pairs = find_image_mask_pairs(Location.from_path(options.extra_data)) if options.extra_data else []
        mix = SceneMix(options.moving, options.empty, options.extra, extra_pairs)
        open_dataset = partial(open_saliency_dataset, setup.data, setup.validation, size=settings.size, mix=mix)
        self.dataset = open_dataset(device=setup.device)
        # Raises most errors in the data before the run directory is created.
        self.dataset.sample_clip(RandomSampler(0), max(self.clip_steps))
        self.critic = Critic() if options.weights.transport and options.distance == "em" else None
        self._pooled_dataset = None
        if options.pool:
            self._pooled_dataset = PooledSaliencyDataset(
                open_dataset(), options.pool, (config.seed, setup.rank), max(self.clip_steps), setup.device
            )
            self.sample_pool = self._pooled_dataset.pool

    def sample_batch(self, step: int) -> SaliencyBatch:
        sampler = RandomSampler(self.config.seed, self.setup.rank, step)
        step_count = self.clip_steps[step % len(self.clip_steps)]
        if self._pooled_dataset:
            return self._pooled_dataset.sample_batch(sampler, step * self.options.batch, self.options.batch, step_count)
        return SaliencyBatch.concatenate(
            [self.dataset.sample_clip(sampler, step_count) for _ in range(self.options.batch)], self.setup.device
        )

    def forward(self, clips: SaliencyBatch) -> dict[str, Tensor]:
        options, network = self.options, self.networks["saliency"]
        if options.freeze_norms:
            network.eval()
        with self.autocast():
            logits, side_logits = network(clips.rates)
        logits, masks = logits[-len(clips.masks) :].flatten(0, 1), clips.masks.flatten(0, 1).clamp(0, 1)
        maps = logits.sigmoid()
        loss_functions = {
            "cross_entropy": lambda: F.binary_cross_entropy_with_logits(logits, masks),
            "iou": lambda: compute_iou_loss(maps, masks),
            "ssim": lambda: 1 - compute_ssim(maps, masks).mean(),
            "mse": lambda: F.mse_loss(maps, masks),
            "coarse": lambda: compute_coarse_loss(side_logits, masks),
            "transport": lambda: self._compute_distance(maps, masks),
        }
        terms = {name: loss_functions[name]() for name, weight in options.weights if weight}
        loss = torch.stack([getattr(options.weights, name) * term for name, term in terms.items()]).sum()
        if self.critic:
            terms["critic"] = self.critic.compute_loss(maps, masks)
            loss = loss + terms["critic"]
        return {"loss": loss} | terms

    def _compute_distance(self, maps: Tensor, masks: Tensor) -> Tensor:
        if self.critic:
            return self.critic.compute_distance(maps, masks)
        return FIXED_DISTANCES[self.options.distance](maps, masks)

    @cached_property
    def _validation_batches(self) -> dict[str, SaliencyBatch]:
        clips_by_condition = self.dataset.get_validation_clips(self.options.validation_clips)
        return {
            condition: SaliencyBatch.concatenate(clips, self.setup.device)
            for condition, clips in clips_by_condition.items()
        }

    def validate(self) -> dict[str, float]:
        """Return each condition's score, and four scores over all that have objects, also for the center prior."""
        network, step_count = self.networks["saliency"], self.settings["saliency"].steps
        with self.autocast():
            maps = {
                condition: predict_saliency(network, clips.rates[-step_count:])
                for condition, clips in self._validation_batches.items()
            }
        masks = {condition: clips.masks[-1, :, 0] for condition, clips in self._validation_batches.items()}
        scores = score_conditions(maps, masks)
        maps.pop("empty", None)
        all_masks = torch.cat([masks[condition] for condition in maps])
        for name, prediction in (
            ("all", torch.cat(list(maps.values()))),
            ("centre_prior", compute_center_prior(self.dataset)),
        ):
            scores |= {
                f"{name}/{metric}": value
                for metric, value in score_saliency(prediction.expand_as(all_masks), all_masks).items()
            }
        return scores


TASK = SaliencyTask
