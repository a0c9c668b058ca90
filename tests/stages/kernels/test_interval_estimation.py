"""Intervals that an end of the recording truncates, and intervals longer than 255 read-outs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spikeline.stages.data.spikes import RATE_TABLE, Intervals
from tests.support.network_stages import pack_spikes
from tests.support.recordings import (
    compute_reference_intervals,
    integrate_and_fire,
    read_output,
    run_pipeline,
    write_dat,
)

CLASSIC_GRAPHS = ["tfi", "tfstp", "maf"]


def make_intervals(spikes):
    return Intervals(range(len(spikes)), pack_spikes(spikes))


def run_graph(graph, spikes, directory, output="image", **options):
    recording = write_dat(directory / "clip.dat", spikes)
    run_pipeline(graph, recording, directory / "out", size=spikes.shape[:0:-1], insist=True, **options)
    return read_output(directory / "out", output)


@pytest.mark.parametrize(
    ("spike_times", "expected_first", "expected_last"),
    [([2, 32, 62, 97], 30, 35), ([60, 62, 65], 61, 35), ([79], 126, 126), ([], 16383, 16383)],
    ids=["adjacent interval", "observed part", "one spike", "no spike"],
)
def test_truncated_intervals_are_estimated(spike_times, expected_first, expected_last):
    spikes = np.zeros((100, 1, 1), bool)
    spikes[spike_times] = True
    assert make_intervals(spikes).look_up(np.arange(2**14))[[0, -1], 0, 0].tolist() == [expected_first, expected_last]


@pytest.mark.parametrize("period", [30, 150, 250, 400])
def test_mean_rate_over_phases_is_unbiased_in_a_short_recording(period):
    spikes = np.arange(200)[:, None, None] % period == np.arange(period)
    rates = make_intervals(spikes).rates("cpu").numpy()
    np.testing.assert_allclose(rates.mean((1, 2)), 1 / period, rtol=0.02)


@pytest.fixture(scope="module")
def sparse_case():
    probabilities = np.resize([0, 0.0005, 0.001, 0.003, 0.3], (2, 7))
    spikes = np.random.default_rng(0).random((2600, 2, 7)) < probabilities
    return np.tile(spikes, (1, 3, 3)), np.tile(compute_reference_intervals(spikes, np.inf), (1, 3, 3))


@settings(max_examples=30)
@given(first=st.integers(0, 2599), length=st.integers(1, 2600), step=st.sampled_from([1, 20, 300]))
def test_long_intervals_equal_the_definition_for_any_selection(sparse_case, first, length, step):
    spikes, expected = sparse_case
    readouts = range(first, min(first + length, len(spikes)), step)
    intervals = make_intervals(spikes).at(readouts)
    np.testing.assert_array_equal(intervals.rates("cpu"), RATE_TABLE[expected[readouts]])
    np.testing.assert_array_equal(intervals.numpy(), expected[readouts].clip(max=255))
    np.testing.assert_array_equal(intervals.look_up(-np.arange(256)), -expected[readouts].clip(max=255))


@pytest.mark.parametrize("graph", CLASSIC_GRAPHS)
def test_first_and_last_images_match_the_rate(graph, tmp_path):
    images = run_graph(graph, integrate_and_fire(np.full((201, 16, 16), 0.02)), tmp_path)
    np.testing.assert_allclose(images, 0.02, rtol=0.03)


@pytest.mark.parametrize("graph", CLASSIC_GRAPHS)
@pytest.mark.parametrize("rate", [0.001, 0.0019])
def test_dim_pixels_match_the_rate(graph, rate, tmp_path):
    images = run_graph(graph, integrate_and_fire(np.full((2400, 16, 16), rate)), tmp_path)
    np.testing.assert_allclose(images[54:-54], rate, rtol=0.02)
    np.testing.assert_allclose(images.mean((1, 2)), rate, rtol=0.1)


@pytest.mark.parametrize("graph", ["tfi", "tfstp"])
def test_long_intervals_do_not_depend_on_the_chunk_size(graph, sparse_case, tmp_path):
    with_small_chunks, with_large_chunks = (
        run_graph(graph, sparse_case[0][..., :8], tmp_path / str(chunk_size), chunk=chunk_size)
        for chunk_size in (240, 5000)
    )
    np.testing.assert_array_equal(with_small_chunks, with_large_chunks)


@pytest.mark.parametrize("backward", [False, True])
def test_flow_at_the_ends_of_a_dim_static_scene_is_as_small_as_in_the_middle(backward, tmp_path):
    rate = 0.03 * (1 + 0.13 * np.random.default_rng(1).standard_normal((48, 64)))
    spikes = integrate_and_fire(np.broadcast_to(rate, (201, 48, 64)))
    flow = run_graph("flow", spikes, tmp_path, "flow", set={"flow.backward": backward})
    errors = np.linalg.norm(flow.astype(np.float32), axis=-1).mean((1, 2))
    assert errors.max() < 2 * np.median(errors)
