"""Training's unrolling computes the same flows and images as the stages."""

import shutil

import numpy as np
import pytest
import torch

from spikeline.learning.ssmt.batch import SSMTBatch, SSMTExample
from spikeline.learning.ssmt.unroll import unroll_networks
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.networks import weights
from spikeline.stages.networks.settings import MemorySettings
from spikeline.stages.networks.ssmt.memory_net import MemoryNet
from tests.support.network_stages import (
    RECONSTRUCTION_OUTPUTS,
    get_loaded_stage,
    make_moving_scene,
    run_network_stages,
)

CLIP_COUNT, HEIGHT, WIDTH = 6, 24, 32
# The stages round each image to uint16 and each flow to float16 before the next stage reads it. Training does not.
IMAGE_TOLERANCE, FLOW_TOLERANCE = 2e-4, 2e-3


def load_networks(directory=None):
    stages = (get_loaded_stage(name, weights_directory=directory) for name in RECONSTRUCTION_OUTPUTS)
    return {stage.architecture.network: stage.load_network() for stage in stages}


@pytest.fixture(scope="module")
def causal_weights(tmp_path_factory):
    """Return a directory of the shipped weights without look-ahead, which training omits at the end of each batch."""
    directory = tmp_path_factory.mktemp("weights")
    shutil.copytree(weights.SHIPPED_DIRECTORY, directory, dirs_exist_ok=True)
    (directory / "fast.safetensors").rename(directory / "initial.safetensors")
    network = MemoryNet(settings := MemorySettings(review=32))
    network.load_state_dict(load_networks()["transfer"].state_dict(), strict=False)
    weights.save_weights(network, settings, directory / "transfer.safetensors")
    return directory


@pytest.fixture(scope="module")
def networks(causal_weights):
    return load_networks(causal_weights)


@pytest.fixture(scope="module")
def spikes():
    return make_moving_scene(21 + 20 * CLIP_COUNT, HEIGHT, WIDTH)[0]


@pytest.fixture(scope="module")
def stage_outputs(spikes, causal_weights):
    return run_network_stages(spikes, RECONSTRUCTION_OUTPUTS, images_per_chunk=4, weights_directory=causal_weights)


@torch.no_grad()
def unroll_recording(networks, spikes, clips_per_batch, state):
    """Return the flows and images of one recording, unrolled in consecutive batches of one example."""
    flows, images = [], []
    for clip_index in range(0, CLIP_COUNT, clips_per_batch):
        intervals = Intervals(spikes.readouts, spikes).between(20 * clip_index, 20 * (clip_index + clips_per_batch + 1))
        example = SSMTExample(intervals, torch.zeros(1, HEIGHT, WIDTH), None, 0.6, clip_index > 0)
        batch = SSMTBatch.from_examples([example], "cpu")
        predictions = unroll_networks(networks, batch, state, batch.is_continuation)
        flows.append(predictions.flow[0].permute(0, 2, 3, 1))
        images.append(predictions.image[0, :, 0].clamp(0, 1))
    return torch.cat(flows), torch.cat(images)


def assert_matches_stages(flows, images, stage_outputs):
    np.testing.assert_allclose(flows, stage_outputs["flow"], atol=FLOW_TOLERANCE, rtol=0)
    np.testing.assert_allclose(images, stage_outputs["image"], atol=IMAGE_TOLERANCE, rtol=0)


@pytest.mark.parametrize("clips_per_batch", [1, 3, CLIP_COUNT])
def test_unrolling_matches_stages(networks, spikes, stage_outputs, clips_per_batch):
    assert np.abs(stage_outputs["image"] - stage_outputs["initial"]).mean() > 10 * IMAGE_TOLERANCE
    assert_matches_stages(*unroll_recording(networks, spikes, clips_per_batch, {}), stage_outputs)


def test_unrolling_matches_stages_with_look_ahead(spikes):
    expected = run_network_stages(spikes, RECONSTRUCTION_OUTPUTS, images_per_chunk=4)
    assert_matches_stages(*unroll_recording(load_networks(), spikes, CLIP_COUNT, {}), expected)


def test_unrolling_ignores_state_of_previous_scene(networks, spikes, stage_outputs):
    other_spikes, _ = make_moving_scene(len(spikes.readouts), HEIGHT, WIDTH, speed=(-0.1, 0.1))
    state = {}
    unroll_recording(networks, other_spikes, CLIP_COUNT, state)
    assert state.keys() == {"features", "motion", "memory"}
    assert_matches_stages(*unroll_recording(networks, spikes, 3, state), stage_outputs)
