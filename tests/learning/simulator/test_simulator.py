import av
import numpy as np
import pytest
import torch
from PIL import Image

from spikeline import simulate
from spikeline.errors import SpikelineError
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.balloon import build_balloon_scene
from spikeline.learning.simulator.scenes.layered import Layer
from spikeline.learning.simulator.scenes.photograph import SceneAppearance, build_photograph_scene
from spikeline.learning.simulator.scenes.textures import generate_fractal_noise
from spikeline.learning.simulator.sensor import Noise, Sensor
from spikeline.stages.kernels.cpu import packed_bits
from spikeline.stages.networks.warping import warp_image
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.discovery import find_sources
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording
from spikeline.storage.store.store import Store
from spikeline.storage.store.xarray_reader import open_run


def make_texture(seed, shape=(128, 128)):
    return (0.5 + 0.15 * generate_fractal_noise(np.random.default_rng(seed), shape, (8, 8), 3)).clamp(0, 1).numpy()


def simulate_constant_light(light, readouts, shape=(32, 32), **noise):
    return Sensor(shape, gain=1, noise=Noise(**noise), seed=1).integrate_light(torch.full((readouts, *shape), light))


def read_spikes(path, size):
    recording = open_recording(find_sources([path], join=None)[0], ReaderOptions(size))
    raw = recording.read(recording.readouts)
    return np.unpackbits(packed_bits.decode_frames(raw.data, raw.layout), axis=2, count=size[0], bitorder="little")


@pytest.mark.parametrize("light", [0.0, 0.013, 0.37, 1.0, 2.5])
def test_ideal_spike_count_equals_integrated_light(light):
    assert (simulate_constant_light(light, 300).sum(0) - 300 * min(light, 1)).abs().max() <= 1


@pytest.mark.parametrize("photons", [20, 1000])
def test_spike_count_variance_matches_poisson_noise(photons):
    counts = simulate_constant_light(0.3, 2000, photons=photons).sum(0).double()
    assert counts.mean() == pytest.approx(600, abs=0.6)
    assert counts.var() == pytest.approx(600 / photons + 1 / 6, rel=0.15)  # 1/6 is the rounding at both ends


def test_sensor_noise_has_the_requested_magnitude():
    assert simulate_constant_light(0.5, 1000, fixed_pattern=0.04).sum(0).double().std() / 500 == pytest.approx(
        0.04, rel=0.1
    )
    assert simulate_constant_light(0.0, 1000, dark_current=0.01).double().mean() == pytest.approx(0.01, rel=0.1)
    assert simulate_constant_light(0.0, 1000, hot_pixels=0.2).any(0).double().mean() == pytest.approx(0.2, rel=0.2)


def test_predicted_spike_times_match_constant_light():
    sensor, light = Sensor((16, 16), gain=0.6, noise=Noise(), seed=0), torch.logspace(-2.7, 0, 256).view(16, 16)
    following, fired = sensor.predict_spike_times(light, 1), sensor.integrate_light(light.expand(2000, -1, -1))
    preceding = sensor.predict_spike_times(light, -1)
    times = [np.flatnonzero(train) for train in fired.flatten(1).T.numpy()]
    assert np.mean(following.flatten(1).T.numpy() == [train[:2] for train in times]) > 0.98  # float32 rounding
    assert np.mean(preceding.flatten(1).T.numpy() == [train[:-3:-1] - 2000 for train in times]) > 0.98


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("time", [40, 10**7])
def test_true_flow_warps_previous_image_to_current(seed, time):
    scene = build_photograph_scene(
        [make_texture(0), make_texture(1)], (48, 64), SceneAppearance(0.15), RandomSampler(seed)
    )
    image, flow, _ = scene.render_ground_truth(range(time - 20, time + 1, 20))
    zero_flow_error, short_flow_error, true_flow_error, long_flow_error = (
        (warp_image(image[:1, None], flow[1:] * scale, "bicubic") - image[1]).abs().median()
        for scale in (0, 0.9, 1, 1.1)
    )
    assert true_flow_error < min(0.1 * zero_flow_error, short_flow_error, long_flow_error)


def test_balloon_opposes_background_motion_and_is_not_clipped(monkeypatch):
    scene = build_balloon_scene((50, 120), speed=0.1, seed=0)
    image, flow, mask = scene.render_ground_truth(range(100, 900, 400))
    assert 0.05 < mask.mean() < 0.3
    assert flow[0, 0][mask[0] > 0].mean() < -1
    assert flow[0, 0][mask[0] == 0].mean() == pytest.approx(0.8)
    cropped = scene.render_ground_truth(range(100, 101)).image
    monkeypatch.setattr(Layer, "get_bounding_slices", lambda *_: (slice(None), slice(None)))
    assert torch.allclose(cropped, scene.render_ground_truth(range(100, 101)).image, atol=1e-5)
    assert torch.allclose(cropped[0], image[0], atol=1e-5)


def test_grain_is_independent_per_frame_and_cross_faded():
    gray, appearance = np.full((64, 64), 0.5, np.float32), SceneAppearance(0, grain=0.05, augment=False)
    scene = build_photograph_scene([gray], (48, 48), appearance, RandomSampler(2))
    first, between, second = scene.render_light(range(0, 21, 10))
    assert first.std() > 0.005
    assert abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) < 0.15
    assert torch.allclose(between, (first + second) / 2, atol=1e-6)


def test_dat_file_and_store_hold_same_spikes_aligned_with_ground_truth(tmp_path):
    for out in ("a.dat", "b.zarr"):
        simulate("scene", str(tmp_path / out), size="44x30", length="107", speed=0.02, light=0.5)
    spikes = read_spikes(tmp_path / "a.dat", (44, 30))
    assert np.array_equal(spikes, read_spikes(tmp_path / "b.zarr", (44, 30)))
    truth = open_run(tmp_path / "a.truth.zarr")["a"]
    assert set(truth) == {"true_image", "true_flow", "true_saliency"}
    assert list(truth["true_image"].readout) == [20, 40, 60, 80]
    assert np.abs(spikes[20:61].mean(0) - truth["true_image"].sel(readout=40).values).mean() < 0.012
    assert not truth["true_flow"][0].values.any()
    assert truth["true_flow"][1].values.any()
    assert (
        Store(Location.from_path(tmp_path / "b.zarr")).find_output("scene", "true_image").record.simulated_gain == 0.5
    )


def test_seed_determines_the_recording(tmp_path):
    for name, seed in (("a", 3), ("b", 3), ("c", 4)):
        simulate("scene", str(tmp_path / f"{name}.dat"), size="16x16", length="41", seed=seed)
    a, b, c = ((tmp_path / f"{name}.dat").read_bytes() for name in "abc")
    assert a == b != c


def test_overwrite_is_required_and_never_replaces_real_recording(tmp_path):
    options = {"size": "16x16", "length": "41"}
    simulate("scene", str(tmp_path / "a.dat"), **options)
    before = (tmp_path / "a.dat").read_bytes()
    with pytest.raises(SpikelineError, match="overwrite=True"):
        simulate("scene", str(tmp_path / "a.dat"), seed=1, **options)
    assert (tmp_path / "a.dat").read_bytes() == before
    simulate("scene", str(tmp_path / "a.dat"), seed=1, overwrite=True, **options)
    assert (tmp_path / "a.dat").read_bytes() != before
    (tmp_path / "real.dat").write_bytes(b"camera data")
    with pytest.raises(SpikelineError, match="no simulated truth"):
        simulate("scene", str(tmp_path / "real.dat"), overwrite=True, **options)
    with pytest.raises(SpikelineError, match="other files"):
        simulate("scene", str(tmp_path), overwrite=True, **options)


def test_interrupted_simulation_leaves_no_recording(tmp_path, monkeypatch):
    record_spikes = Camera.record_spikes

    def record_until_interrupt(camera, count):
        if camera.next_readout > 30:
            raise KeyboardInterrupt
        return record_spikes(camera, count)

    simulate("scene", str(tmp_path / "a.dat"), size="16x16", length="41")
    monkeypatch.setattr(Camera, "record_spikes", record_until_interrupt)
    with pytest.raises(KeyboardInterrupt):
        simulate("scene", str(tmp_path / "a.dat"), size="16x16", length="100", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.truth.zarr"]
    assert not open_run(tmp_path / "a.truth.zarr")["a"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing.mp4", {}, "does not exist"),
        ("text.mp4", {}, "as a video"),
        ("text.png", {}, "damaged"),
        ("text.npz", {}, "not an archive"),
        (".", {"length": "900"}, "lower `length`"),
        ("scene", {"length": "40"}, "fewer than the 41"),
        ("scene", {"size": "15x15"}, "whole bytes"),
        ("scene", {"light": 0}, "light"),
        ("scene", {"hot_pixels": 2}, "hot_pixels"),
    ],
)
def test_invalid_input_raises_before_writing(tmp_path, monkeypatch, source, options, message):
    monkeypatch.chdir(tmp_path)
    for name in ("text.mp4", "text.png", "text.npz"):
        (tmp_path / name).write_text("not an image")
    with pytest.raises(SpikelineError, match=message):
        simulate(source, "out.dat", **{"size": "16x16"} | options)
    assert not list(tmp_path.glob("out*"))


def write_frames(directory, frames):
    directory.mkdir()
    for index, frame in enumerate(frames, 8):
        Image.fromarray(frame).save(directory / f"{index}.png")
    return directory


def write_video(path, frames):
    with av.open(path.with_suffix(".mkv"), "w") as container:
        stream = container.add_stream("ffv1", 30, width=frames[0].shape[1], height=frames[0].shape[0], pix_fmt="gray")
        for frame in [*(av.VideoFrame.from_ndarray(frame, "gray") for frame in frames), None]:
            container.mux(stream.encode(frame))
    return path.with_suffix(".mkv")


@pytest.mark.parametrize("write_source", [write_frames, write_video])
def test_video_interpolation_is_motion_compensated(tmp_path, write_source):
    panorama = (make_texture(0) * 255).astype(np.uint8)

    def crop_frame(shift):
        return np.ascontiguousarray(panorama[:64, shift : shift + 80])

    source = write_source(tmp_path / "pan", [crop_frame(shift) for shift in (0, 6, 12, 18)])
    simulate(str(source), str(tmp_path / "out.zarr"), size="80x64", frame_readouts=40, light=1)
    recording = open_run(tmp_path / "out.zarr")["pan"]
    assert set(recording) == {"spikes", "true_image"}
    assert len(recording["spikes"]) == 121
    assert np.abs(recording["true_image"].sel(readout=80).values * 255 - crop_frame(12)).max() < 0.1
    error = np.abs(recording["true_image"].sel(readout=60).values * 255 - crop_frame(9))[8:-8, 8:-8].mean()
    assert error < 0.2 * np.abs(crop_frame(6) / 2 + crop_frame(12) / 2 - crop_frame(9)).mean()


def test_photograph_source_has_motion_and_true_flow(tmp_path):
    Image.fromarray((make_texture(0) * 255).astype(np.uint8)).save(tmp_path / "photo.jpg")
    simulate(str(tmp_path / "photo.jpg"), str(tmp_path / "out.zarr"), size="32x24", length="61")
    assert np.abs(open_run(tmp_path / "out.zarr")["photo"]["true_flow"][1].values).mean() > 0.2


def test_float_image_is_read_unscaled_or_rejected_if_out_of_range(tmp_path):
    Image.fromarray(make_texture(0)).save(file := tmp_path / "floats.tif")
    assert np.array_equal(ImageSequence.open(Location.from_path(file))[0], make_texture(0))
    Image.fromarray(255 * make_texture(0)).save(file)
    with pytest.raises(SpikelineError, match="outside 0 to 1"):
        ImageSequence.open(Location.from_path(file))[0]
