"""Calibration from recordings of moving scenes."""

import numpy as np
import pytest
from scipy import ndimage

import spikeline
from spikeline.api import scene_calibration
from spikeline.errors import SpikelineError
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.dat.reader import DatRecording
from spikeline.storage.sensor_profile import SensorProfile
from tests.support.recording_files import decode_recording, open_test_recording, save_dat
from tests.support.recordings import run_command

SHAPE = (40, 56)
GAINS, STILL_TEXTURE = np.exp(0.1 * np.random.default_rng(0).standard_normal((2, *SHAPE)))
DARK_RATES = 0.01 * np.random.default_rng(1).random(SHAPE)


def render_scene(velocity=(0.2, 0.07), length=260, seed=0):
    """Return the light, (read-out, y, x), of a periodic texture that moves at `velocity` pixels per read-out."""
    noise = np.random.default_rng(seed).standard_normal(SHAPE)
    spectrum = np.fft.fft2(ndimage.gaussian_filter(noise, 2.5, mode="wrap"))
    shifts = np.arange(length)[:, None] * velocity[::-1]
    texture = np.array([np.fft.ifft2(ndimage.fourier_shift(spectrum, shift)).real for shift in shifts])
    return 0.18 * np.exp(0.45 * texture / texture.std()).clip(max=3.5)


def simulate_spikes(rates):
    generator = np.random.default_rng(0)
    noisy_rates = rates + 0.02 * np.sqrt(rates) * generator.standard_normal(rates.shape)
    return np.diff(np.floor(generator.random(rates.shape[1:]) + noisy_rates.clip(0).cumsum(0)), axis=0) > 0


@pytest.fixture
def calibrate_scene(tmp_path):
    return lambda rates, **options: spikeline.calibrate(scene=simulate_spikes(rates), out=tmp_path / "p", **options)


def test_command_estimates_gains_from_several_recordings(tmp_path):
    paths = [
        save_dat(tmp_path / f"{name}.dat", simulate_spikes(GAINS * render_scene(velocity, 160)))
        for name, velocity in (("right", (0.25, 0)), ("up", (0, -0.15)))
    ]
    result = run_command("calibrate", "--scene", *paths, "--size", "56x40", "--out", tmp_path / "profile")
    assert "100.0% of the pixels estimated" in result.stdout
    profile = SensorProfile.load(Location.from_path(tmp_path / "profile"))
    assert np.std(profile.gain / GAINS) < 0.02
    assert profile.dark.std() < 0.002
    assert not profile.bad.any()


def test_additive_pattern_is_estimated_as_dark_rates(calibrate_scene):
    profile = calibrate_scene(0.3 * render_scene() + DARK_RATES)
    assert np.std(profile.dark - DARK_RATES) < 0.5 * DARK_RATES.std()
    assert profile.gain.std() < 0.015


def test_dark_recording_is_subtracted_first(calibrate_scene):
    dark = simulate_spikes(np.broadcast_to(4 * DARK_RATES, (1200, *SHAPE)))
    profile = calibrate_scene(GAINS * render_scene() + 4 * DARK_RATES, dark=dark)
    assert np.abs(profile.dark - 4 * DARK_RATES).mean() < 0.002
    assert np.std(profile.gain / GAINS) < 0.025


def test_dead_stuck_and_hot_pixels_are_found(calibrate_scene):
    rates = GAINS * render_scene()
    rates[:, 10, 10], rates[:, 20, 30:32], rates[:, 30, 12] = 0, 0, 2
    rates[:, 12, 40] += 0.1
    expected = [[10, 10], [12, 40], [20, 30], [20, 31], [30, 12]]
    assert np.argwhere(calibrate_scene(rates).bad).tolist() == expected


def test_still_texture_beside_motion_is_not_estimated(calibrate_scene):
    light = render_scene()
    light[:, :, 30:] = 0.2 * STILL_TEXTURE[:, 30:] ** 2
    light[:, 10, 45], light[:, 25, 45] = 0, 0.9
    profile = calibrate_scene(GAINS * light)
    assert not profile.estimated[:, 30:].any()
    assert (profile.gain[:, 30:] == 1).all()
    assert not profile.dark[:, 30:].any()
    assert not profile.bad.any()
    assert profile.estimated[:, :25].mean() > 0.95
    assert np.std((profile.gain / GAINS)[profile.estimated]) < 0.03


@pytest.mark.parametrize("flicker", [0, 0.4])
def test_still_scene_is_rejected(flicker, calibrate_scene, tmp_path):
    brightness = 1 + flicker * np.sin(np.arange(260) / 20)[:, None, None]
    with pytest.raises(SpikelineError, match="no part of the scene moves"):
        calibrate_scene(GAINS * brightness * render_scene((0, 0)))
    assert not (tmp_path / "p").exists()


def test_long_recording_is_sampled_from_start_to_end(calibrate_scene, monkeypatch):
    monkeypatch.setattr(scene_calibration, "MAX_SEGMENT_LENGTH", 70)
    monkeypatch.setattr(scene_calibration, "MAX_SEGMENT_COUNT", 3)
    requests, read = [], DatRecording.read
    monkeypatch.setattr(DatRecording, "read", lambda self, readouts: requests.append(readouts) or read(self, readouts))
    calibrate_scene(GAINS * render_scene(length=351))
    assert requests[1:] == [range(70), range(140, 210), range(280, 350)]  # the first read looks for a mosaic


def test_invalid_inputs_are_rejected(tmp_path):
    spikes = simulate_spikes(render_scene(length=61))
    np.save(tmp_path / "wide.npy", spikes)
    np.save(tmp_path / "narrow.npy", spikes[..., :48])
    for options, message in (
        ({}, "give either"),
        ({"flat": spikes, "scene": spikes}, "give either"),
        ({"scene": spikes[:20]}, "has 20 read-outs"),
        ({"scene": spikes[:, :8]}, "sides of at least 16"),
        ({"scene": [tmp_path / "wide.npy", tmp_path / "narrow.npy"]}, "recordings of one sensor"),
    ):
        with pytest.raises(SpikelineError, match=message):
            spikeline.calibrate(**options, out=tmp_path / "profile", layout="thw")


def test_profile_from_half_of_a_real_recording_smooths_the_other_half(shared, tmp_path):
    spikes = decode_recording(open_test_recording(shared / "data/captures/card.dat"))[:, 130:194, 150:246]
    profile = spikeline.calibrate(scene=spikes[:300], out=tmp_path / "profile")
    rates = np.average(spikes[300:], 0, np.hanning(300))
    before, after = (
        np.abs(image - ndimage.uniform_filter(image, 3))[profile.estimated].mean()
        for image in (rates, (rates - profile.dark) / profile.gain)
    )
    assert after < 0.8 * before
