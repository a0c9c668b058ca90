"""The task that trains the `accurate_saliency` decoder on a frozen backbone. It has never run on a GPU."""

from __future__ import annotations

from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from spikeline.config.validation import validate_model
from spikeline.core.hashing import hash_file
from spikeline.errors import ConfigError, ParameterError
from spikeline.learning.accurate_saliency.augmentation import augment_batch
from spikeline.learning.accurate_saliency.examples import EncodedBatch, encode_example, render_example
from spikeline.learning.datasets.image_mask_pairs import find_image_mask_pairs
from spikeline.learning.datasets.splits import VALIDATION_SEED, load_splits
from spikeline.learning.saliency.losses import compute_coarse_loss, compute_iou_loss
from spikeline.learning.saliency.scene_conditions import VALIDATION_CONDITIONS, sample_conditions
from spikeline.learning.saliency.validation import BATCH_SIZE, score_conditions
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.training.config import StrictModel, TrainingConfig
from spikeline.learning.training.task import Task, TrainingSetup
from spikeline.parameters import format_parameter
from spikeline.stages.learned.accurate_saliency import AccurateSaliency
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.networks.accurate_saliency.backbone import load_backbone
from spikeline.stages.networks.accurate_saliency.backbone_files import WEIGHTS_FILE, find_backbone

NETWORK_NAME = AccurateSaliency.architecture.network
CONDITION_NAMES = ("still", "moving-panning", "camouflaged", "empty")  # the others differ only in the sensor
COARSE_LOSS_WEIGHT = 0.4


class AccurateSaliencyOptions(StrictModel):
    """The `options` section of a config whose task is `accurate_saliency`."""

    backbone: Path | None = Field(default=None, description="as the stage's parameter of that name")
    batch: int = Field(default=8, ge=1, description="scenes per step, in each process")
    scenes: int = Field(default=2900, ge=1, description="distinct scenes; each keeps 0.9 MB on the device")
    moving: float = Field(default=0.2, ge=0, le=1, description="fraction of scenes with a pasted, moving object")
    empty: float = Field(default=0.15, ge=0, le=1, description="fraction of backgrounds with no salient object")
    validation_scenes: int = Field(default=48, ge=1, description="scenes per validation condition")


class AccurateSaliencyTask(Task):
    """Trains the decoder on a fixed set of scenes. The backbone, which costs the most, runs once for each scene."""

    stages: ClassVar[dict[str, type[NetworkStage]]] = {NETWORK_NAME: AccurateSaliency}
    Options = AccurateSaliencyOptions
    options: AccurateSaliencyOptions

    def __init__(self, config: TrainingConfig, setup: TrainingSetup) -> None:
        if NETWORK_NAME not in config.networks:
            raise ConfigError(f"the config's networks must name `{NETWORK_NAME}`")
        if setup.data is None:
            raise ParameterError(
                f"give {format_parameter('data')}: an .npz archive of pairs, or a directory with images/ and masks/"
            )
        pairs = load_splits(find_image_mask_pairs, setup.data, setup.validation, shuffle=True)
        directory = find_backbone(validate_model(self.Options, config.options, "in the config's options").backbone)
        backbone, network = load_backbone(directory).to(setup.device), config.networks[NETWORK_NAME]
        settings = network.settings | {
            "backbone_hash": hash_file(directory / WEIGHTS_FILE),
            "backbone_width": backbone.get_parameter("layernorm.weight").numel(),
        }
        networks = config.networks | {NETWORK_NAME: network.model_copy(update={"settings": settings})}
        super().__init__(config.model_copy(update={"networks": networks}), setup)
        self.pairs, self.validation_pairs = pairs
        # The backbone is not a submodule, so that checkpoints do not hold it.
        self._encode = partial(
            encode_example, backbone=backbone, settings=self.settings[NETWORK_NAME], device=setup.device
        )
        self._scenes: dict[int, EncodedBatch] = {}
        self.get_scene(0)  # raises most errors in the data before the run directory is created

    def get_scene(self, index: int) -> EncodedBatch:
        """Return the training scene `index`, which is rendered and encoded on first use."""
        if index not in self._scenes:
            sampler, options = RandomSampler(self.config.seed, index), self.options
            pair, object_pair = self.pairs[index % len(self.pairs)], self.pairs[sampler.sample_index(len(self.pairs))]
            conditions = sample_conditions(sampler, moving_fraction=options.moving, empty_fraction=options.empty)
            side = self.settings[NETWORK_NAME].size
            self._scenes[index] = self._encode(render_example(pair(), object_pair(), side, conditions, sampler))
        return self._scenes[index]

    def sample_batch(self, step: int) -> EncodedBatch:
        sampler = RandomSampler(self.config.seed, self.setup.rank, step, 1)
        scenes = [self.get_scene(sampler.sample_index(self.options.scenes)) for _ in range(self.options.batch)]
        return augment_batch(EncodedBatch.concatenate(scenes))

    def forward(self, batch: EncodedBatch) -> dict[str, Tensor]:
        with self.autocast():
            logits, coarse_logits = self.networks[NETWORK_NAME](batch.tokens, batch.images, batch.flow)
        masks = batch.masks.clamp(0, 1)
        terms = {
            "cross_entropy": F.binary_cross_entropy_with_logits(logits, masks),
            "iou": compute_iou_loss(logits.sigmoid(), masks),
            "coarse": compute_coarse_loss([coarse_logits], masks),
        }
        return {"loss": terms["cross_entropy"] + terms["iou"] + COARSE_LOSS_WEIGHT * terms["coarse"]} | terms

    @cached_property
    def validation_batches(self) -> dict[str, EncodedBatch]:
        """The validation scenes, by condition."""
        pairs, side = self.validation_pairs, self.settings[NETWORK_NAME].size
        batches = {}
        for name in CONDITION_NAMES:
            examples = (
                render_example(
                    pair(),
                    pairs[-1 - index](),
                    side,
                    VALIDATION_CONDITIONS[name],
                    RandomSampler(VALIDATION_SEED, index),
                )
                for index, pair in enumerate(pairs[: self.options.validation_scenes])
            )
            batches[name] = EncodedBatch.concatenate([self._encode(example) for example in examples])
        return batches

    def validate(self) -> dict[str, float]:
        """Return each condition's S-measure with the true flow, and the marked fraction of the empty scenes."""
        maps, masks = {}, {}
        for name, (*inputs, condition_masks) in self.validation_batches.items():
            batches = zip(*(tensor.split(BATCH_SIZE) for tensor in inputs), strict=True)
            with self.autocast():
                maps[name] = torch.cat([self.networks[NETWORK_NAME](*batch)[0][:, 0] for batch in batches]).sigmoid()
            masks[name] = condition_masks[:, 0]
        return score_conditions(maps, masks)


TASK = AccurateSaliencyTask
