"""The task that trains any of `initial`, `flow` and `transfer`, jointly or with the others frozen."""

from __future__ import annotations

from functools import cached_property
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from spikeline.core.series import CLIP_LENGTH
from spikeline.errors import ConfigError, InputError
from spikeline.learning.simulator.sensor import DEFAULT_GAIN
from spikeline.learning.ssmt.batch import SSMTBatch, SSMTExample
from spikeline.learning.ssmt.dataset import open_ssmt_dataset
from spikeline.learning.ssmt.losses import IMAGE_LOSSES, compute_batch_psnr, compute_flow_loss
from spikeline.learning.ssmt.pooled_dataset import PooledSSMTDataset
from spikeline.learning.ssmt.simulated_dataset import SamplingOptions, SimulatedSSMTDataset
from spikeline.learning.ssmt.unroll import Predictions, needs_features, perturb_state, unroll_networks
from spikeline.learning.training.config import StrictModel, TrainingConfig
from spikeline.learning.training.sample_pool import PoolConfig
from spikeline.learning.training.task import Task, TrainingSetup
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.learned.flow import Flow
from spikeline.stages.learned.initial import Initial
from spikeline.stages.learned.transfer import Transfer
from spikeline.stages.networks.clip_features import extract_windows


class LossWeights(StrictModel):
    """The weight of each term of the loss. A term with weight 0 is omitted."""

    image: float = Field(default=50, ge=0)
    initial: float = Field(default=25, ge=0)
    offsets: float = Field(default=0.1, ge=0)
    flow: float = Field(default=1, ge=0)
    iterations: float = Field(default=1, ge=0)
    refined: float = Field(default=0.2, ge=0)


class SSMTOptions(SamplingOptions):
    """The `options` section of a config whose task is `ssmt`."""

    gain: float = Field(default=DEFAULT_GAIN, gt=0, le=1, description="firing rate of white in recorded data")
    image_loss: Literal["balanced", "l1", "log"] = "balanced"
    weights: LossWeights = LossWeights()
    pool: PoolConfig | None = None
    jolt: float = Field(default=0.6, ge=0, description="noise added to the motion state while `flow` trains, in cells")


class SSMTTask(Task):
    """Trains the reconstruction networks by truncated backpropagation through consecutive clips."""

    stages: ClassVar[dict[str, type[NetworkStage]]] = {
        "first": Initial,  # optional; produces the first image of each sequence
        "initial": Initial,
        "flow": Flow,
        "transfer": Transfer,
    }
    Options = SSMTOptions
    options: SSMTOptions

    def __init__(self, config: TrainingConfig, setup: TrainingSetup) -> None:
        super().__init__(config, setup)
        if "transfer" in self.networks and not {"initial", "flow"} <= self.networks.keys():
            raise ConfigError("`transfer` needs `initial` and `flow` in the config's networks, trained or not")
        if "transfer" in self.get_trained_network_names():  # the convention of the simulator and of real sensors
            self.settings["transfer"] = self.settings["transfer"].model_copy(update={"exposure": "preceding"})
        self.dataset = open_ssmt_dataset(setup, self.options, seed=config.seed, gain=self.options.gain)
        first_example = self.dataset.sample_examples(0)[0]
        self.trains_flow = "flow" in config.networks and config.networks["flow"].train is True
        if self.trains_flow and first_example.flows is None:
            raise InputError(f"{setup.data} has no true flow to train on; set networks.flow.train=false")
        # `transfer` is never fused, because the gradients of the other networks pass through it.
        self.fuse_frozen_networks("first", "initial", "flow")
        self._with_features = needs_features(self.networks)
        self._pooled_dataset = None
        if self.options.pool:
            if not isinstance(self.dataset, SimulatedSSMTDataset):
                raise ConfigError("options.pool is for scenes made of photographs; set options.pool=null")
            self._pooled_dataset = PooledSSMTDataset(self.dataset, self.options.pool, with_features=self._with_features)
            self.sample_pool = self._pooled_dataset.pool

    def sample_batch(self, step: int) -> SSMTBatch:
        if self._pooled_dataset:
            return self._pooled_dataset.sample_batch(step)
        return self._stack_examples(self.dataset.sample_examples(step))

    def _stack_examples(self, examples: list[SSMTExample]) -> SSMTBatch:
        return SSMTBatch.from_examples(examples, self.setup.device, with_features=self._with_features)

    def compile_networks(self) -> None:
        super().compile_networks()
        if "flow" in self.get_trained_network_names():
            self.networks["flow"].get_submodule("encoder").compile(dynamic=False)

    def forward(self, batch: SSMTBatch) -> dict[str, Tensor]:
        options = self.options
        state_valid_mask = perturb_state(self.networks, batch, self.recurrent_state, options)
        with self.autocast():
            motion_noise = options.jolt * self.trains_flow
            predictions = unroll_networks(
                self.networks,
                batch,
                self.recurrent_state,
                state_valid_mask,
                motion_noise=motion_noise,
                detach_flow=self.trains_flow,
                true_flow_fraction=options.true_flow,
            )
        terms = {
            name: term
            for name, term in self._compute_loss_terms(predictions, batch).items()
            if getattr(options.weights, name)
        }
        if not terms:
            raise ConfigError("no term of the loss reaches a trained network; check options.weights")
        loss = torch.stack([getattr(options.weights, name) * term for name, term in terms.items()]).sum()
        return {"loss": loss} | terms

    def _compute_loss_terms(self, predictions: Predictions, batch: SSMTBatch) -> dict[str, Tensor]:
        """Return the unweighted terms that have ground truth and depend on a trained parameter."""
        compute_image_loss = IMAGE_LOSSES[self.options.image_loss]
        images = {"image": predictions.image, "initial": predictions.initial}
        terms = {name: compute_image_loss(image, batch) for name, image in images.items() if image is not None}
        if batch.flows is not None:
            flows = {"flow": predictions.flow, "refined": predictions.refined_flow}
            terms |= {name: compute_flow_loss(flow, batch) for name, flow in flows.items() if flow is not None}
            if predictions.iteration_flows:
                terms["iterations"] = torch.stack(
                    [compute_flow_loss(motion, batch) for motion in predictions.iteration_flows]
                ).mean()
            if predictions.offsets:
                before, after = predictions.offsets
                terms["offsets"] = (compute_flow_loss(before, batch, 0.5) + compute_flow_loss(after, batch, -0.5)) / 2
        return {name: term for name, term in terms.items() if term.requires_grad}

    @cached_property
    def _validation_examples(self) -> dict[str, list[SSMTExample]]:
        return self.dataset.get_validation_examples()

    def validate(self) -> dict[str, float]:
        """Return the PSNR and the end-point error for each validation condition, with TFP and zero flow as baselines.

        PSNR covers the second half of each example, when the recurrent state has warmed up.
        """
        scores = {}
        for condition_name, examples in self._validation_examples.items():
            batch = self._stack_examples(examples)
            with self.autocast():
                predictions = unroll_networks(self.networks, batch, {}, batch.is_continuation)
            if predictions.initial is not None:
                tfp = extract_windows(batch.spikes, CLIP_LENGTH).float().mean(1).view_as(predictions.initial)
                for name, images in (("image", predictions.image), ("initial", predictions.initial), ("tfp", tfp)):
                    if images is not None:
                        psnr = compute_batch_psnr(images, batch)
                        scores[f"{condition_name}/{name}_psnr"] = psnr[:, batch.images.shape[1] // 2 :].mean()
            if predictions.flow is not None and batch.flows is not None:
                scores[f"{condition_name}/flow_error"] = compute_flow_loss(predictions.flow, batch)
                scores[f"{condition_name}/zero_flow_error"] = compute_flow_loss(
                    torch.zeros_like(predictions.flow), batch
                )
        return {name: score.item() for name, score in scores.items()}


TASK = SSMTTask
