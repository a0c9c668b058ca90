"""The shipped networks on dim light, on faulty pixels, and on still scenes."""

import numpy as np
import pytest
import torch

import spikeline
from spikeline.learning.simulator.sensor import Noise, Sensor
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.stages.learned.transfer import _mirror_rates
from spikeline.stages.networks.normalization import compute_repair_gains
from spikeline.stages.networks.static_means import compute_static_means


def record_light(light, **noise):
    """Return the spikes, (read-out, y, x), of `light`, which is in spikes per read-out."""
    sensor = Sensor(light.shape[1:], gain=1, noise=Noise(**noise), seed=0)
    return sensor.integrate_light(light).numpy()


def make_intervals(spikes):
    packed = Spikes(range(len(spikes)), np.packbits(spikes, axis=2, bitorder="little"), spikes.shape[2])
    return Intervals(packed.readouts, packed)


@pytest.mark.parametrize(("rate", "tolerance"), [(0.001, 0.1), (0.003, 0.1), (0.01, 0.02), (0.03, 0.02), (0.3, 0.02)])
def test_mean_brightness_is_unbiased(rate, tolerance):
    spikes = record_light(torch.full((2200, 32, 32), rate), photons=2500, fixed_pattern=0.05)
    outputs = spikeline.compute("reconstruct", spikes, layout="thw", start=1000, stop=1161, save=["initial", "image"])
    for name in ("initial", "image"):
        assert outputs[name].values.mean() == pytest.approx(rate, rel=tolerance)


@pytest.mark.parametrize("rate", [0.01, 0.15])
def test_isolated_hot_and_dead_pixels_reach_no_image(rate):
    light = torch.full((401, 32, 32), rate)
    light[:, 10, 11], light[:, 21, 20] = rate + 0.2, 0
    outputs = spikeline.compute("reconstruct", record_light(light), layout="thw", save=["initial", "image"])
    for name in ("initial", "image"):
        assert np.abs(outputs[name].values[:, [10, 21], [11, 20]] / rate - 1).max() < 0.15


def test_repair_leaves_lines_edges_and_dark_details():
    image = torch.full((1, 1, 16, 16), 0.1)
    image[..., 3, :], image[..., 10:, 10:], image[..., 7, 4] = 0.6, 0.6, 0.005
    assert torch.equal(compute_repair_gains(image), torch.ones_like(image))


def test_static_means_are_accurate_up_to_the_ends_and_report_change():
    light = torch.linspace(0.05, 0.6, 64).view(8, 8).repeat(201, 1, 1)
    means = compute_static_means(make_intervals(record_light(light)), range(20, 181, 20), "cpu")
    errors = (means[:, :2] - light[0]).square().mean((2, 3)).sqrt()
    assert errors[4, 1] < errors[4, 0] / 2 < 0.002
    assert errors.max() < 0.005
    light[101:] += 0.2
    change = compute_static_means(make_intervals(record_light(light)), range(100, 101), "cpu")[0, 2]
    assert change.mean() == pytest.approx(0.2, abs=0.01)


def test_mirrored_rates_have_the_delay_of_forward_rates():
    ramp = 0.2 + 0.003 * (torch.arange(121) - 0.5 - 60)  # read-out t holds the light of the instant t - 0.5
    intervals = make_intervals(record_light(ramp[:, None, None].repeat(1, 128, 128)))
    forward = intervals.clips(range(60, 61)).rates("cpu").mean()
    backward = _mirror_rates(intervals, range(60, 61), "cpu").mean()
    # In reversed time the ramp falls, so an equal delay gives the opposite error.
    assert [forward, backward] == pytest.approx([0.2 - 0.003, 0.2 + 0.003], abs=0.0007)


def test_image_is_that_of_its_clip_alone_before_a_saturating_flash():
    light = torch.full((161, 32, 32), 0.2)
    light[92:] = 1
    outputs = spikeline.compute("reconstruct", record_light(light), layout="thw", save=["initial", "image"])
    initial, image = (outputs[name].sel(readout=80).values for name in ("initial", "image"))
    np.testing.assert_allclose(image, initial, atol=2e-5)
    assert image.mean() == pytest.approx(0.2, abs=0.02)
