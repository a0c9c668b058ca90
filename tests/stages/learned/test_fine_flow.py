from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from spikeline.core.series import FLOW, Series
from spikeline.learning.simulator.builder import Simulation, build_simulation
from spikeline.learning.simulator.sensor import Noise
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.invocation import invoke_stage
from spikeline.stages.learned.base import split_readouts
from spikeline.stages.learned.fine_flow import FineFlow
from spikeline.stages.runtime import threads
from tests.stages.optical_flow.test_refinement import compute_errors, render_texture
from tests.support.network_stages import make_moving_scene, pack_spikes


@cache
def load_stage(backward):
    stage = FineFlow(precision="float32", backward=backward)
    stage.setup("cpu")
    return stage


def compute_flow(spikes, *, backward=False, images_per_chunk=100, has_lookahead=True):
    stage, intervals = load_stage(backward), Intervals(spikes.readouts, spikes)
    series, direction = Series(FLOW, spikes.readouts, *spikes.shape).clips(), -1 if backward else 1
    before, after = stage.context()["intervals"] if has_lookahead else (20, 20)
    state, flows = {}, []
    for chunk in split_readouts(series.readouts, images_per_chunk)[::direction]:
        inputs = {"intervals": intervals.between(chunk[0] - before, chunk[-1] + after)}
        outputs, state = invoke_stage(stage, inputs, {"": replace(series, readouts=chunk)}, state)
        flows.append(outputs[""].numpy())
    return np.concatenate(flows[::direction])


def integrate_rates(rates):
    charge = np.random.default_rng(0).random(rates.shape[1:]) + rates.cumsum(0)
    return pack_spikes(np.diff(charge.astype(int), axis=0, prepend=0) > 0)


@pytest.fixture(scope="module")
def balloon_scene():
    camera = build_simulation(Simulation(size=(150, 100), seed=1, noise=Noise(photons=2500))).camera
    return camera.record_spikes(121), camera.render_ground_truth(range(20, 101, 20)).flow.permute(0, 2, 3, 1).numpy()


def test_scene_with_occlusions_has_a_small_error(balloon_scene):
    spikes, expected = balloon_scene
    errors = compute_errors(compute_flow(spikes), expected)[1:]
    assert errors.mean() < 0.3
    assert np.median(errors) < 0.05


@pytest.mark.parametrize("backward", [False, True])
def test_result_is_bit_identical_for_any_chunk_size_and_thread_count(balloon_scene, backward, monkeypatch):
    flows, original_thread_count = [], torch.get_num_threads()
    try:
        for images_per_chunk, thread_count in ((100, 1), (1, 2), (2, 1)):
            monkeypatch.setattr(threads, "_thread_count", thread_count)
            torch.set_num_threads(thread_count)
            load_stage.cache_clear()
            flows.append(compute_flow(balloon_scene[0], backward=backward, images_per_chunk=images_per_chunk))
    finally:
        torch.set_num_threads(original_thread_count)
    np.testing.assert_array_equal(flows[1:], [flows[0]] * 2)


@pytest.mark.parametrize("has_lookahead", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_flow_points_to_the_previous_image_in_processing_order(backward, has_lookahead):
    spikes, _ = make_moving_scene(121, 43, 61)
    flow = compute_flow(spikes, backward=backward, images_per_chunk=2, has_lookahead=has_lookahead)
    flow = -flow[::-1] if backward else flow
    assert not flow[0].any()
    assert compute_errors(flow[1:], (-2, 1)).mean((1, 2)).max() < 0.06


@pytest.mark.parametrize("backward", [False, True])
def test_motion_of_forty_pixels_an_image_is_measured(backward):
    strip = np.hstack([render_texture(0, np.array((offset, 0))) for offset in (0, -128, 0)])
    rates = np.stack([strip[:, 2 * readout : 2 * readout + 200] for readout in range(81)])
    flow = compute_flow(integrate_rates(rates), backward=backward)[1]
    assert compute_errors(flow, (-40 if backward else 40, 0)).mean() < 0.15


def test_dim_static_scene_with_a_fixed_pattern_has_almost_no_flow():
    gains = 1 + 0.1 * np.random.default_rng(1).standard_normal((96, 128))
    rates = np.broadcast_to(0.1 * render_texture(0, np.zeros(2)) * gains, (121, 96, 128))
    assert compute_errors(compute_flow(integrate_rates(rates)), 0).max() < 0.15


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize(("shape", "length"), [((1, 1), 61), ((9, 17), 41), ((30, 50), 81)])
def test_constant_recordings_have_finite_flow(shape, length, level):
    flow = compute_flow(pack_spikes(np.full((length, *shape), level, bool), start=7))
    assert flow.shape == ((length - 21) // 20, *shape, 2)
    assert np.abs(flow).max() < 1
