"""The task that trains the `fast` network."""

import json

import numpy as np
import pytest
import torch

from spikeline.errors import ConfigError
from spikeline.learning.fast.augmentation import FastExample, apply_symmetry
from spikeline.learning.fast.examples import simulate_training_example
from spikeline.learning.fast.task import FastTask
from spikeline.learning.training.config import load_config
from spikeline.learning.training.launch import train
from spikeline.learning.training.task import TrainingSetup
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.fast import Fast
from spikeline.stages.networks.fast.features import compute_features
from spikeline.stages.networks.fast.rate_blocks import iterate_pyramids
from spikeline.storage.filesystem.location import Location
from tests.support.network_stages import make_moving_scene, pack_spikes

SMALL_OVERRIDES = [
    "precision=float32",
    "steps=2",
    "networks.fast.settings={width: 8, coarse_width: 8}",
    "options={batch: 2, size: 16, validation_scenes: 1, validation_size: 16, pool: {window: 2}}",
]


@torch.inference_mode()
def compute_example(bits, readout=60):
    spikes = pack_spikes(bits)
    pyramid = next(iterate_pyramids(Intervals(spikes.readouts, spikes), range(readout, readout + 1), "cpu"))
    features = compute_features(pyramid)
    return FastExample(features, features.base, torch.ones(1, 1, 1, 1))


@pytest.mark.parametrize("symmetry", [1, 2, 4, 7])
def test_spatial_symmetry_of_features_equals_features_of_transformed_spikes(symmetry):
    bits = make_moving_scene(121, 32, 32, (0.2, -0.1))[0].numpy()
    transformed = np.flip(bits, [axis for bit, axis in ((1, 2), (2, 1)) if symmetry & bit])
    expected = compute_example(transformed.swapaxes(1, 2) if symmetry & 4 else transformed)
    torch.testing.assert_close(apply_symmetry(compute_example(bits), symmetry), expected, atol=1e-3, rtol=0)


def test_time_reversal_of_features_is_close_to_features_of_reversed_spikes():
    bits = make_moving_scene(121, 32, 32, (0.2, -0.1))[0].numpy()
    example, expected = compute_example(bits), compute_example(bits[::-1], 59)
    # An interval includes the read-out of its last spike, so reversal shifts the rates by up to one read-out.
    for name in ("temporal", "coverage", "velocity"):
        actual, original, target = (
            getattr(item.features, name) for item in (apply_symmetry(example, 8), example, expected)
        )
        assert (actual - target).abs().mean() < 0.5 * (original - target).abs().mean(), name


def test_loss_of_one_example_falls(photos):
    torch.manual_seed(0)
    task = FastTask(load_config("fast", SMALL_OVERRIDES), TrainingSetup(Location.from_path(photos)))
    example, optimizer = simulate_training_example(task.dataset, 0), torch.optim.Adam(task.parameters(), 3e-3)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(task(example)["loss"])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.2


def test_training_validates_and_writes_weights_for_the_stage(tmp_path, photos):
    files = train(load_config("fast", SMALL_OVERRIDES), tmp_path, data=photos, device="cpu", thread_count=1)
    scores = json.loads((tmp_path / "validation.json").read_text())
    assert scores["step"] == 2
    assert min(scores["still/image_psnr"], scores["still/base_psnr"]) > 40
    assert Fast(weights=files["fast"]).load_network().encoder.out_channels == 8


@pytest.mark.parametrize(("override", "message"), [("options.clips=2", "options.clips"), ("launch=graph", "launch")])
def test_unsupported_options_are_rejected(tmp_path, photos, override, message):
    with pytest.raises(ConfigError, match=message):
        train(load_config("fast", [override]), tmp_path, data=photos, device="cpu", thread_count=1)
