"""The task that trains the `demosaic` network."""

import numpy as np
import pytest
import torch

from spikeline.core.series import IMAGE
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.demosaic.augmentation import rotate_example, transpose_example
from spikeline.learning.demosaic.examples import DemosaicExample, simulate_training_example
from spikeline.learning.demosaic.task import DemosaicTask
from spikeline.learning.training.config import load_config
from spikeline.learning.training.task import TrainingSetup
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.networks.demosaic.features import iterate_features, split_cells
from spikeline.storage.filesystem.location import Location
from tests.support.mosaics import make_mosaic_spikes, render_color_light
from tests.support.network_stages import pack_spikes


@torch.inference_mode()
def compute_example(bits, truth):
    spikes, mosaic = pack_spikes(bits), Frames.quantise(range(60, 61), bits.mean(0)[None], IMAGE)
    (features,) = iterate_features(mosaic, Intervals(spikes.readouts, spikes), mosaic.readouts, "RGGB", "cpu")
    return DemosaicExample(features, split_cells(torch.from_numpy(truth.copy())[None]), torch.ones(1))


@pytest.mark.parametrize("transform", [transpose_example, rotate_example])
def test_symmetry_of_features_equals_features_of_transformed_spikes(transform):
    bits, truth = make_mosaic_spikes("RGGB", length=121, size=(32, 32)), render_color_light(1, (32, 32))[0]
    if transform is transpose_example:
        expected = compute_example(bits.swapaxes(1, 2), truth.swapaxes(0, 1))
    else:
        expected = compute_example(bits[:, ::-1, ::-1], np.flip(truth))
    torch.testing.assert_close(transform(compute_example(bits, truth)), expected, atol=2e-3, rtol=0)


def test_loss_falls_and_validation_scores_every_condition(photos):
    torch.manual_seed(0)
    config = load_config("demosaic", ["options={size: 16, crop: 16, validation_scenes: 1}"])
    task = DemosaicTask(config, TrainingSetup(Location.from_path(photos)))
    example = simulate_training_example(ImageSequence.open(Location.from_path(photos)), 16, (0,), 3)
    optimizer, losses = torch.optim.Adam(task.parameters(), 3e-3), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(task(example)["loss"])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.1
    with torch.no_grad():
        scores = task.validate()
    assert len(scores) == 8
    assert scores["still/linear_psnr"] > scores["dim/linear_psnr"]
