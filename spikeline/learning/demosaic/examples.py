"""Simulates the examples of the `demosaic` task: one image of a color scene each, with its features."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from spikeline.core.bayer import BayerPattern, ColorMode
from spikeline.core.series import CLIP_STRIDE, IMAGE, Series
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.color import build_color_photograph_scene
from spikeline.learning.simulator.sensor import Sensor
from spikeline.learning.ssmt.scene_conditions import DIM_GAIN, SSMTSceneConditions, sample_conditions
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.invocation import invoke_stage
from spikeline.stages.learned.fast import Fast
from spikeline.stages.networks.demosaic.features import MosaicFeatures, iterate_features, split_cells

PATTERN: BayerPattern = "RGGB"  # that of the network's cells
CLIP_RADIUS = 3  # clips that are recorded on each side of the image; twice as many in dim light
RECORDING_END_FRACTION = 0.06  # of the examples at the start of a recording; as many are at its end
STILL_FRACTION, DIM_FRACTION = 0.1, 0.12  # in addition to those of `sample_conditions`
MIN_GAIN = 0.015  # spikes per read-out of white; few examples are dimmer, because they show little detail


class DemosaicExample(NamedTuple):
    """Features, with the true image, float32 (batch, y, x, pixel, RGB), and the firing rate of white, (batch,)."""

    features: MosaicFeatures
    image: Tensor
    gain: Tensor


def simulate_training_example(
    photographs: ImageSequence, size: int, seed: tuple[int, ...], index: int
) -> DemosaicExample:
    """Return example `index` of random scenes of `size` by `size` pixels."""
    sampler = RandomSampler(*seed, index)
    conditions = sample_conditions(sampler, grain_fraction=0, noise_fraction=0.6, filmed_fraction=0, has_videos=False)
    # Most photographs keep their tones, because those determine how the colors correlate.
    appearance = replace(
        conditions.appearance,
        speed=conditions.appearance.speed * sampler.sample_bernoulli(1 - STILL_FRACTION),
        edge_gain=conditions.appearance.edge_gain * sampler.sample_bernoulli(0.3),
    )
    conditions = replace(conditions, appearance=appearance)
    if sampler.sample_bernoulli(DIM_FRACTION) or (conditions.gain < MIN_GAIN and sampler.sample_bernoulli(0.7)):
        noise = conditions.noise.model_copy(update={"fixed_pattern": sampler.sample_uniform(0, 0.13)})
        conditions = replace(conditions, gain=sampler.sample_log_uniform(MIN_GAIN, DIM_GAIN), noise=noise)
    ends = [sampler.sample_bernoulli(RECORDING_END_FRACTION) for _ in range(2)]
    camera = build_color_camera(conditions, photographs, (size, size), sampler)
    return record_example(camera, is_first=ends[0], is_last=ends[1])


def build_color_camera(
    conditions: SSMTSceneConditions,
    photographs: ImageSequence,
    shape: tuple[int, int],
    sampler: RandomSampler,
    pattern: BayerPattern = PATTERN,
) -> Camera:
    """Return the camera of `conditions.build_camera` for layers of `photographs` in color, on the CPU."""
    scene = build_color_photograph_scene(photographs, shape, conditions.appearance, sampler, pattern)
    sensor = Sensor(shape, gain=conditions.gain, noise=conditions.noise, seed=sampler.sample_index(2**62))
    return Camera(scene, sensor, speed=conditions.appearance.speed)


def record_example(camera: Camera, *, is_first: bool = False, is_last: bool = False) -> DemosaicExample:
    """Record one image, reconstruct its planes with `fast`, and compute its features as the `demosaic` stage does.

    Args:
        camera: A camera with `PATTERN` that has recorded nothing yet. Its frame's sides are multiples of 8.
        is_first: Whether the image is the first of its recording.
        is_last: Whether it is the last.
    """
    radius = CLIP_STRIDE * CLIP_RADIUS * (2 if camera.sensor.gain < DIM_GAIN else 1)
    readout = CLIP_STRIDE if is_first else radius
    spikes = camera.record_spikes(readout + (CLIP_STRIDE if is_last else radius) + 1)
    intervals, readouts = Intervals(spikes.readouts, spikes), range(readout, readout + 1, CLIP_STRIDE)
    series = Series(IMAGE, readouts, *spikes.shape, color_mode=ColorMode.PLANES)
    mosaic = cast(Frames, invoke_stage(_load_fast_stage(), {"intervals": intervals}, {"": series}, None)[0][""])
    with torch.inference_mode():
        (features,) = iterate_features(mosaic, intervals, readouts, PATTERN, "cpu")
    return DemosaicExample(
        MosaicFeatures(*(values.clone() for values in features)),  # a clone leaves inference mode
        split_cells(camera.render_ground_truth(readouts).image),
        torch.full((1,), camera.sensor.gain),
    )


@cache
def _load_fast_stage() -> Fast:
    stage = Fast.model_validate({})
    stage.setup("cpu")
    return stage
