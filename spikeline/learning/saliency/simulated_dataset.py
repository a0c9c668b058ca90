"""Clips that are simulated from image and mask pairs. It has never run on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from spikeline.learning.datasets.image_mask_pairs import ImageMaskPair, PairLoader
from spikeline.learning.datasets.splits import VALIDATION_SEED
from spikeline.learning.saliency.batch import SaliencyBatch
from spikeline.learning.saliency.scene_conditions import (
    VALIDATION_CONDITIONS,
    SaliencySceneConditions,
    build_image_and_mask_scenes,
    sample_conditions,
)
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.layered import LayeredScene
from spikeline.learning.simulator.sensor import Sensor
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.stages.learned.saliency import get_step_readouts
from spikeline.stages.networks.settings import MAX_SALIENCY_STEPS
from spikeline.stages.networks.sota.saliency_net import resize_maps

CONTEXT_READOUTS = 8  # read-outs simulated before the first step and after the last, for their intervals


@dataclass(frozen=True)
class SceneMix:
    """The probability of each kind of training scene. They are independent."""

    moving_fraction: float = 0  # a second object moves across the background
    empty_fraction: float = 0  # the background has no salient object
    extra_fraction: float = 0  # the background is one of `extra_pairs`
    extra_pairs: Sequence[PairLoader] = ()


@dataclass(frozen=True)
class SimulatedSaliencyDataset:
    """A `SaliencyDataset` of simulated clips. `open_saliency_dataset` describes the fields."""

    pairs: Sequence[PairLoader]
    validation_pairs: Sequence[PairLoader]
    size: int
    mix: SceneMix
    device: str

    def sample_clip(self, sampler: RandomSampler, step_count: int) -> SaliencyBatch:
        pair, object_pair = (self.pairs[sampler.sample_index(len(self.pairs))] for _ in range(2))
        mix = self.mix
        if mix.extra_pairs and sampler.sample_bernoulli(mix.extra_fraction):
            pair = mix.extra_pairs[sampler.sample_index(len(mix.extra_pairs))]
        conditions = sample_conditions(sampler, moving_fraction=mix.moving_fraction, empty_fraction=mix.empty_fraction)
        if step_count == 1:  # a camouflaged object is visible only by its motion
            conditions = replace(conditions, is_camouflaged=False)
        return self.simulate_clip(pair, object_pair, conditions, sampler, step_count)

    def get_validation_clips(self, count: int) -> dict[str, list[SaliencyBatch]]:
        pairs = self.validation_pairs
        return {
            condition_name: [
                self.simulate_clip(
                    pair, pairs[-1 - index], conditions, RandomSampler(VALIDATION_SEED, index), MAX_SALIENCY_STEPS
                )
                for index, pair in enumerate(pairs[:count])
            ]
            for condition_name, conditions in VALIDATION_CONDITIONS.items()
        }

    def simulate_clip(
        self,
        pair: PairLoader,
        object_pair: PairLoader,
        conditions: SaliencySceneConditions,
        sampler: RandomSampler,
        step_count: int,
    ) -> SaliencyBatch:
        """Simulate one clip, whose last step is at read-out 0.

        Args:
            pair: Loads the background and its mask.
            object_pair: Loads the source of the moving object.
            conditions: The motion and the sensor.
            sampler: The source of all random choices.
            step_count: The number of steps.
        """
        readouts = get_step_readouts(0, step_count)
        recorded_readouts = range(readouts[0] - CONTEXT_READOUTS, 1 + CONTEXT_READOUTS)
        spikes, mask_scene = self.record_scene(pair, object_pair, conditions, sampler, recorded_readouts)
        rates = Intervals(readouts, spikes).rates(self.device)
        return SaliencyBatch(
            *(resize_maps(maps, self.size)[:, None] for maps in (rates, mask_scene.render_light(readouts)))
        )

    def record_scene(
        self,
        pair: PairLoader,
        object_pair: PairLoader,
        conditions: SaliencySceneConditions,
        sampler: RandomSampler,
        readouts: range,
    ) -> tuple[Spikes, LayeredScene]:
        """Return the spikes of `readouts`, extrapolated at both ends, and a scene that renders their masks."""
        side = round(self.size * conditions.resolution_scale)
        background, foreground = (
            ImageMaskPair(*(plane.to(self.device) for plane in load())) for load in (pair, object_pair)
        )
        scene, mask_scene = build_image_and_mask_scenes(background, foreground, side, conditions, sampler)
        sensor = Sensor(
            (side, side),
            gain=conditions.gain,
            noise=conditions.noise,
            seed=sampler.sample_index(2**62),
            device=self.device,
        )
        spikes = Camera(scene, sensor).record_with_context(readouts, starts_recording=False, ends_recording=False)
        return spikes, mask_scene
