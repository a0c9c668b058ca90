"""The task that trains the `fast` network on simulated scenes."""

from __future__ import annotations

from functools import cached_property, partial
from typing import ClassVar

from torch import Tensor

from spikeline.errors import ConfigError
from spikeline.learning.evaluation.metrics.image import compute_psnr, normalize_rates
from spikeline.learning.fast.augmentation import SYMMETRY_COUNT, FastExample, apply_symmetry
from spikeline.learning.fast.examples import simulate_training_example, simulate_validation_example
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.ssmt.dataset import open_simulated_dataset
from spikeline.learning.ssmt.losses import compute_log_mse
from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS
from spikeline.learning.ssmt.simulated_dataset import SamplingOptions
from spikeline.learning.training.batching import concatenate_examples
from spikeline.learning.training.config import TrainingConfig
from spikeline.learning.training.sample_pool import PoolConfig, SamplePool
from spikeline.learning.training.task import Task, TrainingSetup
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.learned.fast import Fast

# These options of `SamplingOptions` concern sequences of images, and an example of this task is one image.
SEQUENCE_OPTIONS = frozenset({"clips", "streams", "cuts", "light_jumps", "validation_clips"})


class FastOptions(SamplingOptions):
    """The `options` section of a config whose task is `fast`."""

    pool: PoolConfig = PoolConfig()


class FastTask(Task):
    """Minimizes the mean log MSE of single images, whose features are computed once and reused from a pool."""

    stages: ClassVar[dict[str, type[NetworkStage]]] = {"fast": Fast}
    Options = FastOptions
    supports_cuda_graph = False
    options: FastOptions

    def __init__(self, config: TrainingConfig, setup: TrainingSetup) -> None:
        super().__init__(config, setup)
        if names := sorted(SEQUENCE_OPTIONS & self.options.model_fields_set):
            raise ConfigError(f"options.{names[0]} does not apply to the task fast, whose examples are single images")
        self.dataset = open_simulated_dataset(config, setup, self.options).copy_to_device("cpu")
        self._pool: SamplePool[FastExample, FastExample] = SamplePool(
            partial(simulate_training_example, self.dataset), lambda example: example, self.options.pool
        )
        self.sample_pool = self._pool

    def sample_batch(self, step: int) -> FastExample:
        sampler = RandomSampler(*self.dataset.seed, step, 1)
        draws = self._pool.iterate_draws(sampler, step, self.options.batch)
        examples = [apply_symmetry(example, sampler.sample_index(SYMMETRY_COUNT)) for example in draws]
        return concatenate_examples(examples, self.setup.device)

    def _predict_images(self, batch: FastExample) -> Tensor:
        with self.autocast():
            return self.networks["fast"](batch.features)

    def forward(self, batch: FastExample) -> dict[str, Tensor]:
        error = (self._predict_images(batch) - batch.image) / batch.gain
        return {"loss": compute_log_mse(error).mean()}

    @cached_property
    def _validation_batches(self) -> dict[str, FastExample]:
        indices = range(self.options.validation_scenes)
        return {
            name: concatenate_examples(
                [simulate_validation_example(self.dataset, name, index) for index in indices], self.setup.device
            )
            for name in VALIDATION_CONDITIONS
        }

    def validate(self) -> dict[str, float]:
        """Return the PSNR for each validation condition, with that of the base image as a baseline."""
        scores = {}
        for condition_name, batch in self._validation_batches.items():
            for name, images in (("image", self._predict_images(batch)), ("base", batch.features.base)):
                psnr = compute_psnr(*(normalize_rates(rates, batch.gain) for rates in (images, batch.image)))
                scores[f"{condition_name}/{name}_psnr"] = psnr.mean().item()
        return scores


TASK = FastTask
