"""The task that trains the `demosaic` network on simulated color scenes."""

from __future__ import annotations

from functools import cached_property, partial
from typing import ClassVar, Self, cast

from pydantic import Field, model_validator
from torch import Tensor

from spikeline.errors import ParameterError
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.datasets.splits import VALIDATION_SEED, load_splits
from spikeline.learning.demosaic.augmentation import augment_example
from spikeline.learning.demosaic.examples import (
    DemosaicExample,
    build_color_camera,
    record_example,
    simulate_training_example,
)
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS
from spikeline.learning.training.batching import concatenate_examples
from spikeline.learning.training.config import StrictModel, TrainingConfig
from spikeline.learning.training.sample_pool import PoolConfig, SamplePool
from spikeline.learning.training.task import Task, TrainingSetup
from spikeline.parameters import format_parameter
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.learned.demosaic import Demosaic
from spikeline.stages.networks.demosaic.demosaic_net import interpolate_cells

MIN_SQUARED_ERROR = 3e-5  # relative to white; the loss saturates near 45 dB
CONDITION_NAMES = ("still", "slow", "fast", "dim")


class DemosaicOptions(StrictModel):
    """The `options` section of a config whose task is `demosaic`."""

    batch: int = Field(6, ge=1, description="examples in a step")
    size: int = Field(104, ge=16, multiple_of=8, description="the side of a simulated scene, in pixels")
    crop: int = Field(56, ge=2, multiple_of=2, description="the side of the part of a scene that a step uses")
    validation_scenes: int = Field(4, ge=1, description="for each condition")
    pool: PoolConfig = PoolConfig()

    @model_validator(mode="after")
    def _check_crop(self) -> Self:
        if self.crop > self.size:
            raise ValueError(f"crop={self.crop} exceeds size={self.size}")
        return self


class DemosaicTask(Task):
    """Minimizes the mean log MSE of single RGB images, whose features are computed once and reused from a pool."""

    stages: ClassVar[dict[str, type[NetworkStage]]] = {"demosaic": Demosaic}
    Options = DemosaicOptions
    supports_cuda_graph = False
    options: DemosaicOptions

    def __init__(self, config: TrainingConfig, setup: TrainingSetup) -> None:
        super().__init__(config, setup)
        if not setup.data:
            raise ParameterError(f"the task demosaic needs {format_parameter('data')}: color photographs")
        splits = load_splits(ImageSequence.open, setup.data, setup.validation)
        photographs, self._validation_photographs = cast(tuple[ImageSequence, ImageSequence], splits)
        self._seed = config.seed, setup.rank
        simulate_example = partial(simulate_training_example, photographs, self.options.size, self._seed)
        self._pool: SamplePool[DemosaicExample, DemosaicExample] = SamplePool(
            simulate_example, lambda example: example, self.options.pool
        )
        self.sample_pool = self._pool

    def sample_batch(self, step: int) -> DemosaicExample:
        sampler = RandomSampler(*self._seed, step, 1)
        draws = self._pool.iterate_draws(sampler, step, self.options.batch)
        examples = [augment_example(example, self.options.crop // 2, sampler) for example in draws]
        return concatenate_examples(examples, self.setup.device)

    def _predict_images(self, batch: DemosaicExample) -> Tensor:
        with self.autocast():
            return self.networks["demosaic"](batch.features)

    def forward(self, batch: DemosaicExample) -> dict[str, Tensor]:
        return {"loss": (_compute_errors(self._predict_images(batch), batch) + MIN_SQUARED_ERROR).log().mean()}

    @cached_property
    def _validation_batches(self) -> dict[str, DemosaicExample]:
        def simulate_example(name: str, index: int) -> DemosaicExample:
            sampler, shape = RandomSampler(VALIDATION_SEED, index), (self.options.size, self.options.size)
            camera = build_color_camera(VALIDATION_CONDITIONS[name], self._validation_photographs, shape, sampler)
            return record_example(camera)

        indices = range(self.options.validation_scenes)
        return {
            name: concatenate_examples([simulate_example(name, index) for index in indices], self.setup.device)
            for name in CONDITION_NAMES
        }

    def validate(self) -> dict[str, float]:
        """Return the PSNR for each of `CONDITION_NAMES`, with that of the linear interpolation as a baseline."""
        scores = {}
        for condition_name, batch in self._validation_batches.items():
            linear = interpolate_cells(batch.features.mosaic)[..., :12].unflatten(3, (4, 3))
            for name, images in (("image", self._predict_images(batch)), ("linear", linear)):
                scores[f"{condition_name}/{name}_psnr"] = -10 * _compute_errors(images, batch).log10().mean().item()
        return scores


def _compute_errors(images: Tensor, batch: DemosaicExample) -> Tensor:
    """Return the MSE of each of `images`, relative to the square of white."""
    return (images - batch.image).square().flatten(1).mean(1) / batch.gain.square()


TASK = DemosaicTask
