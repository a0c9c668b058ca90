"""TFSTP and MAF."""

import math
from decimal import Decimal, localcontext
from functools import cache

import numpy as np
import pytest
from scipy import ndimage

import spikeline
from spikeline.core.series import FULL_SCALE
from spikeline.stages.classic.maf import MAF
from spikeline.stages.classic.maf_motion import estimate_velocity
from spikeline.stages.classic.tfstp import TFSTP
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import RATE_TABLE, Intervals, Spikes
from spikeline.stages.kernels.cpu.maf import average_along_trajectories, blur_planes, build_pyramid
from spikeline.stages.runtime import threads
from tests.support.recordings import compute_reference_intervals, integrate_and_fire

ROUNDING_ERROR = 0.5 / FULL_SCALE  # of a stored image


def make_intervals(spikes):
    readouts = range(len(spikes))
    return Intervals(readouts, Spikes(readouts, np.packbits(spikes, axis=2, bitorder="little"), spikes.shape[2]))


def run_stage(stage, spikes):
    state = {"state": {}} if stage.stateful else {}
    images = stage.run(range(20, len(spikes) - 20, 20), intervals=make_intervals(spikes), **state)
    return images.numpy() if isinstance(images, Frames) else images


def make_drifting_texture(velocity, length=121, shape=(64, 83)):
    """Return the rates, of shape (read-out, y, x), of a texture that moves at `velocity` pixels per read-out."""
    t, y, x = np.ogrid[:length, : shape[0], : shape[1]]
    x, y = x - velocity[0] * t, y - velocity[1] * t
    waves = np.sin(x / 9 + y / 17) + np.sin(y / 7 - x / 13) + np.sin(x / 2.1) * np.sin(y / 2.6)
    return 0.32 + 0.08 * waves


@cache
def compute_decay(time):
    return (-Decimal(time)).exp()


def compute_reference_tfstp(spike_train, readout):
    """Evaluate the published recurrence, with enough digits that R stays below 1."""
    lengths = compute_reference_intervals(spike_train[:, None, None], limit=np.inf)[:, 0, 0]
    ends = [*np.flatnonzero(spike_train[:readout]), readout]
    with localcontext(prec=500):
        rest = f = u = Decimal("0.15")
        resource = Decimal(1)
        for length in [lengths[0]] * 60 + [*lengths[ends]]:  # starts from the steady state of the first interval
            resource = 1 - (1 - resource * (1 - u)) * compute_decay(int(length))
            u = rest + (u + f * (1 - u) - rest) * compute_decay(Decimal(int(length)) / 10)
        by_resource = -1 / math.log(min((1 - resource) / (1 - resource * (1 - u)), math.exp(-1)))
        by_release = -1 / (10 * math.log(min((u - rest) / (f - rest + u * (1 - f)), math.exp(-0.1))))
        return (by_resource + by_release) / 2


def test_tfstp_follows_the_published_recurrence():
    probabilities = np.array([0.004, 0.004, 0.01, 0.03, 0.06, 0.1, 0.2, 0.3, 0.5, 0.8, 1])
    spikes = np.random.default_rng(0).random((321, 2, 11)) < probabilities
    spikes[300] |= ~spikes.any(0)  # without a spike, R would need thousands of digits
    actual = run_stage(TFSTP(), spikes)
    for item in (0, 1, 14):
        expected = [[compute_reference_tfstp(spikes[:, y, x], 20 + 20 * item) for x in range(11)] for y in range(2)]
        np.testing.assert_allclose(actual[item], expected, rtol=1e-5, atol=ROUNDING_ERROR)


def test_tfstp_recovers_a_constant_rate():
    periods = np.array([1, 2, 3, 7, 20, 50])
    spikes = np.arange(301)[:, None, None] % periods == 0
    np.testing.assert_allclose(
        run_stage(TFSTP(), spikes)[:, 0], np.tile(1 / periods, (14, 1)), rtol=1e-5, atol=ROUNDING_ERROR
    )


def test_tfstp_columns_are_independent_across_tiles_and_batches():
    spikes = np.random.default_rng(0).random((401, 1, 601)) < np.linspace(0.01, 0.9, 601)
    np.testing.assert_array_equal(run_stage(TFSTP(), spikes)[..., 500:], run_stage(TFSTP(), spikes[..., 500:]))


def test_tfstp_resumes_from_a_float64_checkpoint_with_old_spike_times():
    spikes = np.zeros((641, 1, 8), bool)
    spikes[[3, 5, 9, 410, 412, 630]] = True
    spikes[:400, 0, 0] = False
    intervals, state = make_intervals(spikes), {}
    TFSTP().run(range(20, 420, 20), intervals, state)
    state = {"synapses": state["synapses"].astype(np.float64), "fired": np.array([[-(2**62)] + [9] * 7])}
    resumed = TFSTP().run(range(420, 621, 20), intervals, state).numpy()
    np.testing.assert_array_equal(resumed, run_stage(TFSTP(), spikes)[20:])


# Similar velocities use contiguous loads, and others use a load for each pixel.
@pytest.mark.parametrize(("width", "mean_speed", "speed_deviation"), [(13, 0, 0.4), (45, 0.3, 0.03), (45, 0, 0.05)])
def test_maf_kernels_match_reference_implementations(width, mean_speed, speed_deviation):
    generator = np.random.default_rng(0)
    rates = generator.random((17, 19, width), np.float32)
    padded = np.pad(rates, ((0, 0), (0, 1), (0, 1)), "edge")
    np.testing.assert_allclose(build_pyramid(rates, 1)[1], padded.reshape(17, 10, 2, -1, 2).mean((2, 4)), atol=1e-6)
    gaussian = ndimage.gaussian_filter(rates, 1.25, mode="nearest", radius=4, axes=(1, 2))
    np.testing.assert_allclose(blur_planes(rates, 1.25), gaussian, atol=1e-6)

    velocity, center_index = generator.normal(mean_speed, speed_deviation, (2, 19, width)).astype(np.float32), 5
    times = np.arange(17) - center_index
    positions = np.mgrid[:19, :width] + times[:, None, None, None] * velocity[::-1]
    clamped_positions = positions.clip(0, np.array([18, width - 1])[:, None, None])
    visibility = (1 - np.abs(positions - clamped_positions).sum(1)).clip(0)
    samples = np.stack([ndimage.map_coordinates(*pair, order=1) for pair in zip(rates, clamped_positions, strict=True)])
    triangles = (1 - np.abs(times / 3 - np.arange(-2, 3)[:, None])).clip(0) / 3
    means, coverage = average_along_trajectories(rates, center_index, velocity, 3, 2)
    np.testing.assert_allclose(coverage, np.tensordot(triangles, visibility, 1), atol=1e-5)
    np.testing.assert_allclose(means * coverage, np.tensordot(triangles, visibility * samples, 1), atol=1e-5)


@pytest.mark.parametrize("velocity", [(0, 0), (0.1, -0.05), (-0.6, 0.3)])
def test_maf_estimates_velocity_and_has_lower_error_than_tfp(velocity):
    true_rates = make_drifting_texture(velocity)
    spikes = integrate_and_fire(true_rates)
    estimated_velocity = estimate_velocity(np.ascontiguousarray(make_intervals(spikes).look_up(RATE_TABLE)), 60)
    assert np.median(estimated_velocity, (1, 2)) == pytest.approx(velocity, abs=0.01)
    errors = [np.mean((image - true_rates[60]) ** 2) for image in (spikes[40:81].mean(0), run_stage(MAF(), spikes)[2])]
    assert 10 * np.log10(errors[0] / errors[1]) > 4


@pytest.mark.parametrize("stage", [TFSTP(), MAF()], ids=["tfstp", "maf"])
class TestTFSTPAndMAF:
    def test_output_is_independent_of_chunk_size(self, stage):
        spikeline.check_stage(stage, tolerance=0)

    def test_output_is_independent_of_thread_count(self, stage, monkeypatch):
        spikes, results = integrate_and_fire(make_drifting_texture((0.3, 0.1), 61, (19, 21))), []
        for count in (1, 3):
            monkeypatch.setattr(threads, "_thread_count", count)
            results.append(run_stage(stage, spikes))
        np.testing.assert_array_equal(*results)

    @pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (10, 12)])
    def test_zero_and_saturated_rates_are_correct_at_any_size(self, stage, shape):
        assert run_stage(stage, np.zeros((301, *shape), bool)).max() < 0.005
        assert run_stage(stage, np.ones((61, *shape), bool)) == pytest.approx(1, abs=0.01)
