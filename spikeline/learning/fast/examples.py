"""Simulates the examples of the `fast` task: one image of a scene each, with its features."""

from __future__ import annotations

from dataclasses import replace

import torch

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE
from spikeline.learning.datasets.splits import VALIDATION_SEED
from spikeline.learning.fast.augmentation import FastExample
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS
from spikeline.learning.ssmt.simulated_dataset import SimulatedSSMTDataset
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.networks.fast.features import Features, iterate_features

IMAGE_READOUT = 3 * CLIP_STRIDE
RECORDED_RADIUS = 54  # read-outs on each side of the image; beyond them, intervals are extrapolated
RECORDING_END_FRACTION = 0.08  # of the examples near the start of a recording; as many are near its end
KEY_IMAGE_FRACTION = 0.8  # of the warped stills, whose image is the unwarped still


def simulate_training_example(dataset: SimulatedSSMTDataset, index: int) -> FastExample:
    """Return example `index` of the scenes that `dataset.sampling` describes, on the CPU."""
    sampler, sampling = RandomSampler(*dataset.seed, index), dataset.sampling
    conditions = dataset.sample_conditions(sampler)
    key_offset = 0 if sampler.sample_bernoulli(KEY_IMAGE_FRACTION) else sampler.sample_index(3 * CLIP_STRIDE)
    camera = replace(conditions, key_readout=IMAGE_READOUT + key_offset).build_camera(
        dataset.photographs, (sampling.size,) * 2, sampler, "cpu", dataset.videos
    )
    before, after = (
        CLIP_LENGTH // 2 + sampler.sample_index(CLIP_STRIDE + 1)
        if sampler.sample_bernoulli(RECORDING_END_FRACTION)
        else None
        for _ in range(2)
    )
    return record_example(camera, before, after)


def simulate_validation_example(dataset: SimulatedSSMTDataset, condition_name: str, index: int) -> FastExample:
    """Return example `index` of one of `VALIDATION_CONDITIONS`, on the CPU."""
    camera = replace(VALIDATION_CONDITIONS[condition_name], key_readout=IMAGE_READOUT).build_camera(
        dataset.validation_photographs,
        (dataset.sampling.validation_size,) * 2,
        RandomSampler(VALIDATION_SEED, index),
        "cpu",
    )
    return record_example(camera)


def record_example(camera: Camera, before: int | None = None, after: int | None = None) -> FastExample:
    """Record the image at `IMAGE_READOUT`, and compute its features as the `fast` stage does.

    Args:
        camera: A camera that has recorded nothing yet.
        before: The read-outs between the start of the recording and the image, or None if the start is far away.
        after: The same for the end of the recording.
    """
    recorded = range(IMAGE_READOUT - (before or RECORDED_RADIUS), IMAGE_READOUT + (after or RECORDED_RADIUS) + 1)
    spikes = camera.record_with_context(recorded, starts_recording=bool(before), ends_recording=bool(after))
    readouts = range(IMAGE_READOUT, IMAGE_READOUT + 1)
    with torch.inference_mode():
        features = next(iterate_features(Intervals(spikes.readouts, spikes), readouts, "cpu"))
    image = camera.render_ground_truth(readouts).image
    # Each clone leaves inference mode, and releases the storage that a view shares with other planes.
    return FastExample(
        Features(*(planes.clone() for planes in features)),
        image.view(features.base.shape),
        torch.full((1, 1, 1, 1), camera.sensor.gain),
    )
