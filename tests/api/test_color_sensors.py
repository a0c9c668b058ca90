"""`simulate` and `calibrate` with a Bayer pattern."""

import numpy as np
import pytest
from PIL import Image

import spikeline
from spikeline.core.bayer import sample_mosaic
from tests.api.test_scene_calibration import GAINS, SHAPE, render_scene, simulate_spikes
from tests.support.mosaics import render_color_light
from tests.support.recordings import integrate_and_fire

COLOR = np.array([0.6, 1, 0.35])


@pytest.mark.parametrize("source", ["scene", "frames", "frames/0.png"])
def test_simulated_spikes_are_the_mosaic_of_the_true_image(tmp_path, out, source):
    (tmp_path / "frames").mkdir()
    for index, light in enumerate(render_color_light(4, (40, 30))):
        Image.fromarray(np.uint8(350 * light)).save(tmp_path / f"frames/{index}.png")
    options = {"size": "33x21", "length": 61, "speed": 0.01, "bayer": "GRBG", "name": "clip"}
    spikeline.simulate(source if source == "scene" else tmp_path / source, out, **options)
    outputs = spikeline.open_run(out)["clip"]
    truth = outputs["true_image"].values[0]
    assert np.abs(truth[..., 0] - truth[..., 2]).mean() > 0.08
    assert np.abs(outputs["spikes"].values[:41].mean(0) - sample_mosaic(truth, "GRBG")).mean() < 0.012


def test_flat_keeps_its_color_and_bad_pixels_are_replaced_within_their_color(tmp_path):
    gains = GAINS * (1 + 0.1 * (np.indices(SHAPE) % 2 == [[[0]], [[1]]]).all(0))  # one green plane is more sensitive
    gains[10, 11] = gains[21, 21] = 0
    flat = integrate_and_fire(
        np.broadcast_to(0.4 * gains * sample_mosaic(np.full((*SHAPE, 3), COLOR), "RGGB"), (900, *SHAPE))
    )
    path = tmp_path / "profile"
    profile = spikeline.calibrate(flat, out=path, bayer="RGGB")
    assert profile.bad.sum() == 2
    options = {"bayer": "RGGB", "sensor": path, "set": {"image.window": 255}, "executor": "local"}
    image = spikeline.compute("tfp", flat[:300], **options)["image"].sel(readout=140)
    np.testing.assert_allclose(image, np.broadcast_to(0.4 * COLOR * [1, 1.05, 1], image.shape), atol=0.012)


def test_scene_gives_the_gains_of_a_color_sensor(tmp_path):
    rates = GAINS * sample_mosaic(render_scene((0.3, 0.11))[..., None] * COLOR, "BGGR")
    profile = spikeline.calibrate(scene=simulate_spikes(rates), out=tmp_path / "profile", bayer="BGGR")
    assert np.std(profile.gain / GAINS) < 0.5 * np.std(GAINS)


@pytest.mark.parametrize("argument", ["flat", "scene"])
def test_calibrate_stops_on_a_mosaic(tmp_path, argument):
    spikes = integrate_and_fire(sample_mosaic(np.full((100, 64, 80, 3), 0.4 * COLOR), "RGGB"))
    with pytest.raises(spikeline.SpikelineError, match="Bayer mosaic"):
        spikeline.calibrate(**{argument: spikes}, out=tmp_path / "profile", layout="thw")
