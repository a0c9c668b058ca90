import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import spikeline
from spikeline.errors import SpikelineError
from spikeline.learning.simulator.sensor import Noise, Sensor
from spikeline.stages.data.calibration import SensorCorrection
from spikeline.storage.filesystem.location import Location
from spikeline.storage.sensor_profile import SensorProfile
from tests.support.recording_files import make_scene, save_dat
from tests.support.recordings import run_command

SIZE = (44, 30)
SENSOR_FAULTS = {"fixed_pattern": 0.1, "dark_current": 0.002}
LIGHT = 0.1 + 0.8 * make_scene(SIZE)


def simulate_recording(light, length, **faults):
    sensor = Sensor(SIZE[::-1], gain=0.6, noise=Noise(photons=2500, **faults), seed=3)
    return sensor.integrate_light(torch.as_tensor(light).float().expand(length, *SIZE[::-1])).numpy()


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    path = tmp_path_factory.mktemp("sensor") / "sensor.safetensors"
    spikeline.calibrate(
        simulate_recording(0.5, 3000, **SENSOR_FAULTS), simulate_recording(0, 3000, **SENSOR_FAULTS), out=path
    )
    return path


def compute_images(graph, spikes, **options):
    return spikeline.compute(graph, spikes, executor="local", **options)["image"].values


@pytest.mark.parametrize("graph", ["tfp", "tfi", "tfstp", "maf", "reconstruct"])
def test_profile_restores_psnr_under_fixed_pattern_noise(graph, profile):
    def compute_psnr(spikes, **options):
        # A flat cannot measure the sensor's mean gain, so the images are normalized.
        images = compute_images(graph, spikes, **options)[2:-2]
        return -10 * np.log10(np.mean((images * LIGHT.mean() / images.mean() - LIGHT) ** 2))

    clean_psnr, faulty = compute_psnr(simulate_recording(LIGHT, 181)), simulate_recording(LIGHT, 181, **SENSOR_FAULTS)
    assert compute_psnr(faulty) < compute_psnr(faulty, sensor=profile) - 1
    assert compute_psnr(faulty, sensor=profile) > clean_psnr - 1


def test_crop_applies_its_region_of_the_profile(profile):
    stages = {
        "spikes": {"type": "decode"},
        "cropped": {"type": "crop", "inputs": {"spikes": "spikes"}, "params": dict(left=5, top=3, width=21, height=17)},  # noqa: C408
        "image": {"type": "tfp", "inputs": {"spikes": "cropped"}},
    }
    spikes = simulate_recording(LIGHT, 101, **SENSOR_FAULTS)
    cropped = compute_images({"stages": stages, "save": ["image"]}, spikes, sensor=profile, chunk=20)
    assert np.array_equal(cropped, compute_images("tfp", spikes, sensor=profile)[:, 3:20, 5:26])


def test_sensor_overrides_graph_and_set_overrides_sensor(profile, tmp_path):
    other, ones = tmp_path / "other", np.ones(SIZE[::-1], "f4")
    other.write_bytes(SensorProfile(2 * ones, 0 * ones, ones < 0).encode())
    graph = {"extends": "tfp", "stages": {"spikes": {"params": {"sensor": other}}}}
    spikes = simulate_recording(LIGHT, 41, **SENSOR_FAULTS)
    expected = compute_images("tfp", spikes, sensor=profile)
    assert not np.array_equal(compute_images(graph, spikes), expected)
    assert np.array_equal(compute_images(graph, spikes, sensor=profile), expected)
    assert np.array_equal(compute_images("tfp", spikes, sensor=other, set={"spikes.sensor": profile}), expected)


def test_bad_pixels_copy_spikes_from_a_valid_neighbor():
    spikes, bad = np.random.default_rng(0).random((64, 9, 20)) < 0.5, np.zeros((9, 20), bool)
    bad[0, 0] = bad[4, 6:10] = bad[8, 19] = True
    correction = SensorCorrection(SensorProfile(np.ones(bad.shape, "f4"), np.zeros(bad.shape, "f4"), bad))
    corrected = np.unpackbits(correction.replace_bad_pixels(np.packbits(spikes, 2, "little")), 2, 20, "little")
    assert np.array_equal(corrected[:, ~bad], spikes[:, ~bad])
    for y, x in np.argwhere(bad):
        (source_pixel,) = np.argwhere((spikes == corrected[:, y, x, None, None]).all(0))
        assert not bad[*source_pixel]
        assert abs(source_pixel - (y, x)).sum() == 1


def test_command_writes_profile_and_fingerprint_covers_its_content(profile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flat = save_dat(tmp_path / "flat.dat", simulate_recording(0.5, 1000, **SENSOR_FAULTS, hot_pixels=0.02))
    save_dat(tmp_path / "dark.dat", simulate_recording(0, 1000, **SENSOR_FAULTS, hot_pixels=0.02))
    result = run_command("calibrate", "--flat", flat, "--dark", "dark.dat", "--size", "44x30", "--out", "profile")
    assert float(result.stdout.split("fixed pattern ")[1].partition("%")[0]) == pytest.approx(10, abs=0.6)
    hot = simulate_recording(0, 1000, **SENSOR_FAULTS, hot_pixels=0.02).mean(0) > 0.055
    assert hot.any()
    assert SensorProfile.load(Location.from_path("profile")).bad[hot].all()
    options = {"size": SIZE, "stop": 61, "executor": "local"}
    spikeline.run("tfp", flat, "a.zarr", sensor="profile", **options)
    (tmp_path / "profile").rename("moved")
    assert spikeline.run("tfp", flat, "a.zarr", sensor="moved", **options).reused
    for other in (profile, None):
        with pytest.raises(SpikelineError, match=r"spikes\.sensor was"):
            spikeline.run("tfp", flat, "a.zarr", sensor=other, **options)
    for out, message in (("moved", "give `overwrite=True`"), (flat, "is not a sensor profile, so it is kept")):
        with pytest.raises(SpikelineError, match=message):
            spikeline.calibrate(flat, out=out, size=SIZE, overwrite=out == flat)


@pytest.mark.parametrize(
    ("flat", "length", "dark", "message"),
    [
        (0.5, 100, None, "record for longer"),
        (0.0, 1000, 0.5, "swapped"),
        (1.7, 300, None, "saturated"),
        (LIGHT, 1000, None, "not even"),
        (0.5, 500, 0.0, "the dark has 500 read-outs"),
    ],
)
def test_unsuitable_recordings_are_rejected(flat, length, dark, message, tmp_path):
    recordings = [simulate_recording(light, length, **SENSOR_FAULTS) for light in (flat, dark) if light is not None]
    with pytest.raises(SpikelineError, match=message):
        spikeline.calibrate(*recordings, out=tmp_path / "sensor")
    assert not (tmp_path / "sensor").exists()


def test_invalid_or_mismatched_profile_is_rejected(profile, tmp_path):
    spikes, ones = simulate_recording(LIGHT, 41), np.ones(SIZE[::-1], "f4")
    save_file({"gain": 0 * ones, "dark": ones, "bad": ones < 0}, tmp_path / "zero")
    (tmp_path / "text").write_text("gain: 1")
    for name, message in (("zero", "must be positive"), ("text", "not a safetensors file"), ("none", "does not exist")):
        with pytest.raises(SpikelineError, match=message):
            compute_images("tfp", spikes, sensor=tmp_path / name)
    with pytest.raises(SpikelineError, match="a 44x30 sensor, and the frames are 40x30"):
        compute_images("tfp", spikes[..., :40], sensor=profile)
