"""The graph `reconstruct-two-way`, which runs the recurrent stages in both directions."""

import numpy as np
import pytest

import spikeline
from benchmarks.long_memory import compute_psnr
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.simulator.builder import SimulationSetup
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.writer import SimulationDestination, write_simulation
from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS
from spikeline.storage.filesystem.location import Location

OUTPUTS = "initial,flow,back_flow,past,future,image"


@pytest.fixture(scope="module")
def recording(tmp_path_factory, photos):
    store = tmp_path_factory.mktemp("recording")
    camera = VALIDATION_CONDITIONS["slow"].build_camera(
        ImageSequence.open(Location.from_path(photos)), (44, 60), RandomSampler(1), "cpu"
    )
    write_simulation(SimulationSetup(camera, 270, "scene", {}), SimulationDestination.from_path(str(store), "scene"))
    return store


def run_two_way_graph(recording, output_directory, **options):
    spikeline.run(
        "reconstruct-two-way", [recording], output_directory, precision="float32", executor="local", **options
    )
    return {name: array.values for name, array in spikeline.open_run(output_directory)["scene"].items()}


@pytest.fixture(scope="module")
def default_outputs(tmp_path_factory, recording):
    return run_two_way_graph(recording, tmp_path_factory.mktemp("outputs"), save=OUTPUTS)


def test_backward_flow_points_to_the_next_image(default_outputs):
    assert not default_outputs["back_flow"][-1].any()
    forward, backward = default_outputs["flow"][1:], default_outputs["back_flow"][:-1]
    assert np.abs(forward + backward).mean() < 0.5 * np.abs(forward - backward).mean()


def test_merge_is_better_than_either_direction(recording, default_outputs):
    ground_truth = spikeline.open_run(recording)["scene"]["true_image"].values
    past, future, merged = (
        compute_psnr(default_outputs[name], ground_truth).mean() for name in ("past", "future", "image")
    )
    assert abs(past - future) < 0.5
    assert merged > max(past, future)


def test_plain_merge_stage_averages_the_passes(recording):
    images = {"type": "merge", "inputs": {"past": "image", "future": "short"}}
    graph = {
        "extends": "tfp",
        "stages": {"short": {"type": "tfp", "inputs": {"spikes": "spikes"}, "params": {"window": 11}}, "mean": images},
    }
    outputs = spikeline.compute(graph, recording, save=["image", "short", "mean"])
    np.testing.assert_allclose(outputs["mean"], (outputs["image"] + outputs["short"]) / 2, atol=2e-5)


@pytest.mark.parametrize("chunk_size", [20, 100])
def test_output_does_not_depend_on_chunk_size(tmp_path, recording, default_outputs, chunk_size):
    assert (
        compute_psnr(
            run_two_way_graph(recording, tmp_path, chunk=chunk_size)["image"], default_outputs["image"], 1
        ).min()
        > 60
    )
