"""An endless dataset of simulated scenes. A scene continues across batches, to train the state on long sequences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE
from spikeline.learning.datasets.splits import VALIDATION_SEED
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.filmed import VideoClip
from spikeline.learning.ssmt.batch import SSMTExample
from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS, SSMTSceneConditions, sample_conditions
from spikeline.learning.training.config import StrictModel
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.networks.static_means import STATIC_CONTEXT

LONG_SEQUENCE_FRACTION = 0.01  # of the scenes of layers, which last 10 to 59 steps instead of 1 to 3
MEAN_SEQUENCE_STEPS = 2  # approximately; it sets how fast a pool's window advances
RECORDING_END_FRACTION = 0.1  # of sequences whose first clip starts a recording; the same holds for their last clip
KEY_IMAGE_WEIGHT = 4  # in the loss, of the image in which a warped still is unwarped


class SamplingOptions(StrictModel):
    """The shape of a batch, and the distribution of its scenes."""

    batch: int = Field(default=4, ge=1, description="examples per step, in each process")
    size: int = Field(default=64, ge=16, multiple_of=8, description="side length of an example, in pixels")
    clips: int = Field(default=4, ge=1, description="clips per example")
    streams: bool = Field(default=True, description="whether a scene continues in the next batch")
    grainy: float = Field(default=0.5, ge=0, le=1, description="fraction of scenes with grain")
    noisy: float = Field(default=0.4, ge=0, le=1, description="fraction of scenes with sensor noise")
    saturated: float = Field(default=0, ge=0, le=1, description="fraction of scenes of layers with glare or a flash")
    filmed: float = Field(default=0, ge=0, le=1, description="fraction of scenes that are warped stills or videos")
    videos: str | None = Field(default=None, description="the video clips of filmed scenes; without it, photographs")
    cuts: float = Field(default=0.2, ge=0, le=1, description="fraction of new scenes that keep the previous state")
    light_jumps: float = Field(
        default=0.03, ge=0, le=1, description="fraction of examples whose state is scaled by 0.1 to 10"
    )
    true_flow: float = Field(default=0, ge=0, le=1, description="fraction of examples whose memory gets the true flow")
    validation_scenes: int = Field(default=4, ge=1, description="scenes per validation condition")
    validation_size: int = Field(default=96, ge=16, multiple_of=8)
    validation_clips: int = Field(default=10, ge=2)


class SequencePlan(NamedTuple):
    """The conditions of one scene, and the number of consecutive steps that show it."""

    conditions: SSMTSceneConditions
    step_count: int


def iter_examples(
    camera: Camera, clip_count: int, step_count: int, *, starts_recording: bool = False, ends_recording: bool = False
) -> Iterator[SSMTExample]:
    """Record `step_count` consecutive examples of `clip_count` clips each, the first from read-out 0 on.

    The networks' context around them is recorded too. Beyond that, intervals are extrapolated for constant light.

    Args:
        camera: A camera that has recorded nothing yet.
        clip_count: Clips per example.
        step_count: The number of examples.
        starts_recording: Whether there are no spikes before the first clip.
        ends_recording: Whether there are no spikes after the last clip.
    """
    margin, example_length = STATIC_CONTEXT - CLIP_LENGTH // 2, CLIP_LENGTH + (clip_count - 1) * CLIP_STRIDE
    starts = range(0, step_count * clip_count * CLIP_STRIDE, clip_count * CLIP_STRIDE)
    recorded = range(
        0 if starts_recording else -margin, starts[-1] + example_length + (0 if ends_recording else margin)
    )
    spikes = camera.record_with_context(recorded, starts_recording=starts_recording, ends_recording=ends_recording)
    for start in starts:
        readouts = range(start, start + example_length)
        image, flow, _ = camera.render_ground_truth(readouts[CLIP_LENGTH // 2 : -(CLIP_LENGTH // 2) : CLIP_STRIDE])
        yield SSMTExample(Intervals(spikes.readouts, spikes).at(readouts), image, flow, camera.sensor.gain, start > 0)


@dataclass
class SimulatedSSMTDataset:
    """An `SSMTDataset` of scenes that are built from photographs, each float32 (y, x) from 0 to 1."""

    photographs: Sequence[np.ndarray]
    validation_photographs: Sequence[np.ndarray]
    sampling: SamplingOptions
    seed: tuple[int, ...]
    device: str
    videos: Sequence[VideoClip] = ()
    _iterators: list[Iterator[SSMTExample]] = field(default_factory=list)
    _next_step: int = -1

    def sample_examples(self, step: int) -> list[SSMTExample]:
        if step != self._next_step:
            self._iterators = [self._iter_batch_slot(batch_index, step) for batch_index in range(self.sampling.batch)]
        self._next_step = step + 1
        return [next(iterator) for iterator in self._iterators]

    def get_validation_examples(self) -> dict[str, list[SSMTExample]]:
        sampling = self.sampling
        shape = (sampling.validation_size,) * 2

        def simulate_example(condition_name: str, scene_index: int) -> SSMTExample:
            camera = VALIDATION_CONDITIONS[condition_name].build_camera(
                self.validation_photographs, shape, RandomSampler(VALIDATION_SEED, scene_index), self.device
            )
            return next(iter_examples(camera, sampling.validation_clips, 1))

        return {
            condition_name: [
                simulate_example(condition_name, scene_index) for scene_index in range(sampling.validation_scenes)
            ]
            for condition_name in VALIDATION_CONDITIONS
        }

    def copy_to_device(self, device: str) -> SimulatedSSMTDataset:
        """Return a copy that simulates on `device`. It has no running iterators, so it can be pickled."""
        return replace(self, device=device, _iterators=[], _next_step=-1)

    def sample_conditions(self, sampler: RandomSampler) -> SSMTSceneConditions:
        """Sample the conditions of one scene from the distribution that `sampling` describes."""
        return sample_conditions(
            sampler,
            grain_fraction=self.sampling.grainy,
            noise_fraction=self.sampling.noisy,
            filmed_fraction=self.sampling.filmed,
            has_videos=bool(self.videos),
            saturation_fraction=self.sampling.saturated,
        )

    def plan_sequence(self, sampler: RandomSampler) -> SequencePlan:
        """Sample a sequence's conditions and length. This must be the first use of the sequence's `sampler`."""
        sampling = self.sampling
        conditions = self.sample_conditions(sampler)
        if not sampling.streams:
            step_count = 1
        elif conditions.kind != "layers":
            step_count = 1 + sampler.sample_index(2)
        elif sampler.sample_bernoulli(LONG_SEQUENCE_FRACTION):
            step_count = 10 + sampler.sample_index(50)
        else:
            step_count = 1 + sampler.sample_index(3)
        # The key image is in the last step, and has a neighbor on each side if there are enough clips.
        key_index = step_count * sampling.clips - 1 - (sampling.clips > 2)
        key_index -= sampler.sample_index(max(1, sampling.clips - 2))
        return SequencePlan(replace(conditions, key_readout=CLIP_LENGTH // 2 + key_index * CLIP_STRIDE), step_count)

    def simulate_sequence(self, plan: SequencePlan, sampler: RandomSampler) -> Iterator[SSMTExample]:
        """Yield the examples of `plan`. `sampler` is the one that produced it."""
        conditions, sampling = plan.conditions, self.sampling
        for example in iter_examples(
            conditions.build_camera(self.photographs, (sampling.size,) * 2, sampler, self.device, self.videos),
            sampling.clips,
            plan.step_count,
            starts_recording=sampler.sample_bernoulli(RECORDING_END_FRACTION),
            ends_recording=sampler.sample_bernoulli(RECORDING_END_FRACTION),
        ):
            is_key = torch.tensor(example.image_readouts) == conditions.key_readout
            loss_weights = torch.where(is_key & (conditions.kind == "warped"), float(KEY_IMAGE_WEIGHT), 1.0)
            yield example._replace(loss_weights=loss_weights)

    def _iter_batch_slot(self, batch_index: int, start_step: int) -> Iterator[SSMTExample]:
        """Yield the example at `batch_index` for each step from `start_step` on.

        Earlier sequences are skipped by their lengths alone, so only the one that spans `start_step` is simulated
        again.
        """
        sequence_start = 0
        for sequence_index in count():
            sampler = RandomSampler(*self.seed, batch_index, sequence_index)
            plan = self.plan_sequence(sampler)
            steps = range(sequence_start, sequence_start + plan.step_count)
            sequence_start = steps.stop
            if steps.stop > start_step:
                yield from (
                    example
                    for step, example in zip(steps, self.simulate_sequence(plan, sampler), strict=True)
                    if step >= start_step
                )
