import csv

import numpy as np
import pytest

import spikeline
from spikeline.core.tracks import TRACK_COLUMNS
from tests.stages.tracking.scenes import HEIGHT, WIDTH, Rectangle, render_image
from tests.support.recordings import integrate_and_fire, read_output, run_pipeline, write_dat

RECTANGLE, CAMERA_VELOCITY, LENGTH = Rectangle(24 + 20j, 32 + 28j, 0.24 + 0.07j), -0.05, 161
SIZE = WIDTH, HEIGHT


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    light = np.stack([render_image(readout, [RECTANGLE], CAMERA_VELOCITY) for readout in range(LENGTH)])
    return write_dat(tmp_path_factory.mktemp("track") / "clip.dat", integrate_and_fire(light))


@pytest.fixture(scope="module")
def store(recording):
    run_pipeline("track", recording, recording.with_suffix(".zarr"), size=SIZE, rate="20kHz")
    return recording.with_suffix(".zarr")


def get_rows(tracks):
    return tracks.to_dataset("column").to_dataframe().dropna(subset="track_id").reset_index()


def check_rows(rows, readouts, offset=(0, 0)):
    assert (rows.readout.tolist(), set(rows.track_id)) == (list(readouts), {1})
    boxes = np.array([RECTANGLE.compute_box(readout) - offset * 2 for readout in readouts])
    np.testing.assert_allclose(rows[["left", "top"]], boxes[:, :2], atol=4)
    np.testing.assert_allclose(rows[["x", "y"]], boxes.reshape(-1, 2, 2).mean(1), atol=3)
    velocities = rows.velocity_x + 1j * rows.velocity_y
    np.testing.assert_allclose(velocities, RECTANGLE.velocity, rtol=0.02)


def test_object_under_a_moving_camera_has_one_track_with_its_speed(store):
    rows = get_rows(spikeline.open_run(store)["clip"]["tracks"])
    check_rows(rows, range(20, LENGTH - 20, 20))
    np.testing.assert_allclose(rows.speed, abs(RECTANGLE.velocity) * 20_000, rtol=0.02)


def test_extension_in_small_chunks_gives_the_same_bits(recording, store, out):
    options = {"size": SIZE, "rate": "20kHz", "chunk": 20}
    run_pipeline("track", recording, out, stop=101, **options)
    run_pipeline("track", recording, out, **options)
    np.testing.assert_array_equal(read_output(out, "tracks"), read_output(store, "tracks"))


@pytest.mark.parametrize(("stride", "first_readout"), [(10, 20), (50, 70)])
def test_positions_count_from_the_crop_at_any_stride(recording, stride, first_readout):
    options = {"size": SIZE, "stop": 121, "executor": "local"}
    tracks = spikeline.compute("track", recording, stride=stride, crop=(8, 6, 104, 68), **options)["tracks"]
    rows = get_rows(tracks)
    check_rows(rows, range(first_readout, 101, stride), offset=(8, 6))
    assert rows.speed.isna().all()


def test_speed_follows_the_rate(recording, out, tmp_path):
    def read_speed():
        return read_output(out, "tracks")[0, 0, TRACK_COLUMNS.index("speed")]

    run_pipeline("track", recording, out, size=SIZE, stop=61)
    assert np.isnan(read_speed())
    spikeline.export(out, "tracks", to=tmp_path / "tracks.csv", rate=1000)
    speed = float(next(csv.DictReader((tmp_path / "tracks.csv").read_text().splitlines()))["speed"])
    assert speed == pytest.approx(abs(RECTANGLE.velocity) * 1000, rel=0.05)
    with pytest.raises(spikeline.SpikelineError, match=r"tracks.\(rate\) was unset, is 1000"):
        run_pipeline("track", recording, out, size=SIZE, stop=61, rate=1000)
    run_pipeline("track", recording, out, size=SIZE, stop=61, rate=1000, overwrite=True)
    assert read_speed() == pytest.approx(speed)


@pytest.mark.parametrize("light", [render_image(0, []), 0.1 * render_image(0, [], is_blank=True)], ids=["still", "dim"])
def test_scene_without_motion_has_no_tracks(light):
    photons = np.random.default_rng(0).poisson(100 * light, (101, HEIGHT, WIDTH))
    assert spikeline.compute("track", integrate_and_fire(photons / 100), layout="thw")["tracks"].isnull().all()


def test_real_car_has_one_track_with_its_speed(shared):
    rows = get_rows(spikeline.compute("track", shared / "data/real/car.dat", executor="local")["tracks"])
    assert rows.track_id.tolist() == [1] * 8
    assert np.hypot(rows.velocity_x, rows.velocity_y).median() * 20 == pytest.approx(9.3, rel=0.03)
