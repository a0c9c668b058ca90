"""Short versions of benchmarks/stride_quality.py."""

import numpy as np
import pytest

import spikeline
from benchmarks.stride_quality import FIRST_SCORED_READOUT, MAX_PSNR_LOSS_DB, STRIDES, SimulatedRecording
from spikeline.core.region import Region
from spikeline.learning.simulator.builder import Simulation
from spikeline.pipeline.graph.loader import list_built_in_graphs
from tests.support.recordings import make_spikes


def simulate(directory, photos, speed, length, size=(32, 32)):
    simulation = Simulation(source=str(photos), photos=True, size=size, speed=speed, length=length)
    return SimulatedRecording(directory / "scene", simulation, start_readout=FIRST_SCORED_READOUT - 60)


def test_every_stride_scores_like_the_default_on_a_moving_scene(tmp_path, photos):
    _, changes = simulate(tmp_path, photos, 0.15, 421).measure_psnr_changes("reconstruct", STRIDES, image_count=6)
    assert min(changes.values()) > -MAX_PSNR_LOSS_DB


def test_stride_1_flickers_no_more_than_the_default_on_a_still_scene(tmp_path, photos):
    still = simulate(tmp_path, photos, 0, FIRST_SCORED_READOUT + 81, (16, 16))
    assert still.measure_flicker("reconstruct", 1) <= still.measure_flicker("reconstruct", 20)


def test_a_crop_is_close_to_the_region_of_the_whole_frame(tmp_path, photos):
    recording = simulate(tmp_path, photos, 0.15, FIRST_SCORED_READOUT + 21, (112, 24))
    assert recording.measure_crop("reconstruct", Region(51, 3, 13, 18))[1] < 1e-3


# `saliency-accurate` has this test among its own, with a backbone that needs no download.
@pytest.mark.parametrize("graph", [name for name in list_built_in_graphs() if name != "saliency-accurate"])
def test_one_stream_of_every_built_in_graph_is_the_default_run(graph):
    spikes, options = make_spikes(71, (24, 16)), {"executor": "local", "precision": "float32"}
    strided = spikeline.compute(graph, spikes, stride=10, **options)
    for name, expected in spikeline.compute(graph, spikes, **options).items():
        scale = 2 if expected.kind == "flow" else 1
        np.testing.assert_allclose(strided[name][::2] * scale, expected, atol=1e-4, err_msg=name)
