"""Lost bytes are located, and no loss is reported in an intact recording."""

import pickle

import numpy as np
import pytest

import spikeline
from spikeline.errors import SpikelineError
from spikeline.storage.readers.base import RecordingGapError
from spikeline.storage.readers.dat import continuity
from tests.support.recording_files import (
    decode_recording,
    encode_pcie_records,
    make_scene,
    open_test_recording,
    save_dat,
    simulate_spikes,
    write_with_headers,
)

SIZE = (200, 120)
FRAME_BYTES = 3000
GAINS = 1 + 0.04 * np.random.default_rng(0).standard_normal(SIZE[::-1], np.float32)
LIGHT = 0.1 + 0.4 * make_scene(SIZE)


def simulate_sensor(lights, seed=0):
    """Return the spikes, bool (read-out, y, x), of one sensor under a sequence of `lights` (y, x)."""
    charge, spikes = np.random.default_rng(seed).random(SIZE[::-1], np.float32), []
    for light in lights:
        charge += light.clip(max=1)
        spikes.append(charge >= 1)
        charge -= spikes[-1]
    return np.stack(spikes)


def delete_bytes(path, *spans):
    """Delete `spans` from the file, each a byte offset in the intact file and a byte count."""
    data = np.fromfile(path, np.uint8)
    np.delete(data, np.concatenate([np.arange(start, start + count) for start, count in spans])).tofile(path)
    return path


def find_first_gap(recording, length):
    """Return the first gap that sequential reads of `length` read-outs encounter, or None."""
    try:
        for start in recording.readouts[::length]:
            recording.read(recording.readouts[start : start + length])
    except RecordingGapError as error:
        return error.readouts
    return None


@pytest.fixture(params=["scanned", "bisected"])
def search_mode(request, monkeypatch):
    if request.param == "bisected":
        monkeypatch.setattr(continuity, "MAX_SCAN_BYTES", 0)


@pytest.fixture(scope="module")
def moving_spikes():
    wide_scene = 0.1 + 0.4 * make_scene((400, 120))
    return simulate_sensor(GAINS * wide_scene[:, readout // 3 :][:, :200] for readout in range(500))


@pytest.mark.usefixtures("search_mode")
@pytest.mark.parametrize(("readout", "count"), [(4, 1), (40, 1220), (250, 25), (333, 2999), (493, 512)])
def test_loss_is_located_and_other_frames_keep_their_indices(readout, count, moving_spikes, tmp_path):
    position = readout * FRAME_BYTES + 1700
    recording = open_test_recording(
        delete_bytes(save_dat(tmp_path / "a.dat", moving_spikes), (position, count)), size=SIZE
    )
    (gap,) = {find_first_gap(recording, length) for length in (1, 7, 500)}
    assert readout in gap
    assert len(gap) <= 4
    assert position in recording.losses[0].byte_range
    assert f"--stop {gap.start} to end before the gap, or --start {gap.stop}" in recording.notes[-1].text
    assert recording.readouts == range(500)
    for part in (range(gap.start), range(gap.stop, 500)):
        assert np.array_equal(decode_recording(recording, part), moving_spikes[part])


@pytest.mark.usefixtures("search_mode")
def test_several_losses_are_located_in_dim_light(tmp_path):
    spikes = simulate_spikes(GAINS**3 * 0.15 * LIGHT, 700)
    path = delete_bytes(save_dat(tmp_path / "a.dat", spikes), (200 * FRAME_BYTES, 700), (450 * FRAME_BYTES + 9, 1001))
    recording = open_test_recording(path, size=SIZE)
    first, second = (loss.readouts for loss in recording.losses)
    assert (200 in first, 450 in second) == (True, True)
    for part in (range(first.start), range(first.stop, second.start), range(second.stop, 700)):
        assert np.array_equal(decode_recording(recording, part), spikes[part])


def test_losses_that_sum_to_whole_frame_are_found_while_reading(moving_spikes, tmp_path, monkeypatch):
    monkeypatch.setattr(continuity, "MAX_SCAN_BYTES", 0)
    path = delete_bytes(
        save_dat(tmp_path / "a.dat", moving_spikes), (200 * FRAME_BYTES + 5, 1000), (300 * FRAME_BYTES, 2000)
    )
    recording = open_test_recording(path, size=SIZE)
    assert not recording.losses
    (gap,) = {find_first_gap(recording, length) for length in (1, 7, 100, 201, 500)}
    assert 198 <= gap.start <= 200


def test_run_fails_at_loss_and_succeeds_on_either_side(moving_spikes, tmp_path):
    path = delete_bytes(save_dat(tmp_path / "a.dat", moving_spikes), (250 * FRAME_BYTES, 1220))
    options = {"size": SIZE, "executor": "local"}
    with pytest.raises(SpikelineError, match="has lost data between byte offsets"):
        spikeline.compute("tfp", path, **options)
    for limits, readout in (({"stop": 240}, 200), ({"start": 260}, 300)):
        image = spikeline.compute("tfp", path, **options, **limits)["image"].sel(readout=readout)
        assert np.allclose(image, moving_spikes[readout - 20 : readout + 21].mean(0), atol=1e-4)


@pytest.mark.parametrize("whole_frames", [False, True])
@pytest.mark.parametrize("skipped_bytes", [1220, 7, 2000])
def test_start_inside_frame_is_rejected_with_offset(skipped_bytes, whole_frames, tmp_path):
    y, x = np.ogrid[:120, :200]
    spikes = simulate_spikes((0.1 + x / 900 + y / 500 + 0.05 * np.sin(x / 7) * np.cos(y / 9)).astype("f4"), 80)
    data = save_dat(path := tmp_path / "a.dat", spikes).read_bytes()
    path.write_bytes(data[skipped_bytes : skipped_bytes - FRAME_BYTES if whole_frames else None])
    with pytest.raises(SpikelineError, match=f"Give --offset {FRAME_BYTES - skipped_bytes},"):
        open_test_recording(path, size=SIZE)
    assert np.array_equal(
        decode_recording(open_test_recording(path, size=SIZE, offset=FRAME_BYTES - skipped_bytes)),
        spikes[1 : 80 - whole_frames],
    )


def iter_panned_scenes(step, axis, start=0):
    return (np.roll(LIGHT, start + int(step * readout), axis) for readout in range(300))


def draw_rectangle(rows, columns):
    light = np.full(SIZE[::-1], 0.1, np.float32)
    light[rows, columns] = 0.5
    return light


INTACT_RECORDINGS = {
    "scene cuts": lambda: simulate_sensor(0.1 + 0.4 * make_scene(SIZE, seed) for seed in range(5) for _ in range(60)),
    "splices": lambda: np.concatenate(
        [simulate_spikes(0.5 * make_scene(SIZE, seed), 60, seed=seed) for seed in range(5)]
    ),
    "a repeated clip": lambda: np.tile(
        simulate_sensor(GAINS * light for light in iter_panned_scenes(0.5, 1))[:100], (3, 1, 1)
    ),
    "a jump by whole bytes": lambda: simulate_sensor(
        np.roll(LIGHT, 16 * (readout // 100), 1) for readout in range(300)
    ),
    "a fast horizontal pan": lambda: simulate_sensor(iter_panned_scenes(8, 1)),
    "a fast vertical pan": lambda: simulate_sensor(iter_panned_scenes(3, 0)),
    "a slow horizontal pan": lambda: simulate_sensor(iter_panned_scenes(0.08, 1)),
    "a slow vertical pan": lambda: simulate_sensor(iter_panned_scenes(0.08, 0, start=30)),
    "flicker": lambda: simulate_sensor(LIGHT * (readout % 23 < 9) * 2 for readout in range(300)),
    "dark": lambda: simulate_spikes(0.004 * GAINS, 300),
    "featureless": lambda: simulate_spikes(np.full(SIZE[::-1], 0.25, np.float32), 300),
    "saturated": lambda: simulate_spikes(4 * LIGHT, 300),
    "a horizontal bar": lambda: simulate_spikes(draw_rectangle(slice(40, 60), slice(None)), 300),
    "a vertical bar": lambda: simulate_spikes(draw_rectangle(slice(None), slice(64, 91)), 299),
    "a horizon": lambda: simulate_spikes(draw_rectangle(slice(60), slice(None)), 300),
    "independent spikes": lambda: np.random.default_rng(0).random((300, 120, 200), np.float32) < LIGHT,
}


@pytest.mark.parametrize("content", INTACT_RECORDINGS)
def test_intact_recording_has_no_loss(content, tmp_path, monkeypatch):
    path = save_dat(tmp_path / "a.dat", INTACT_RECORDINGS[content]())
    for scan_bytes in (continuity.MAX_SCAN_BYTES, 0):
        monkeypatch.setattr(continuity, "MAX_SCAN_BYTES", scan_bytes)
        recording = open_test_recording(path, size=SIZE)
        assert recording.identity.keys() == {"bytes", "content", "modified"}
        assert [find_first_gap(recording, length) for length in (11, 300)] == [None, None]


def test_loss_and_offset_are_located_with_frame_headers(moving_spikes, tmp_path):
    path = write_with_headers(tmp_path / "a.dat", moving_spikes[:100], b"SPK1" + bytes(13))
    data = path.read_bytes()
    recording = open_test_recording(delete_bytes(path, (50 * 3017 + 100, 333)), size=SIZE)
    after = range(recording.losses[0].readouts.stop, 100)
    assert np.array_equal(decode_recording(recording, after), moving_spikes[after])
    path.write_bytes(data[1000:])
    with pytest.raises(SpikelineError, match="Give --offset 2017,"):
        open_test_recording(path, size=SIZE, frame_header=17)


@pytest.fixture(scope="module")
def megapixel_spikes():
    return np.random.default_rng(0).integers(2, size=(8, 1000, 1000), dtype=bool)


def test_pcie_capture_may_begin_inside_record(megapixel_spikes, tmp_path):
    encode_pcie_records(megapixel_spikes[:3]).ravel()[1235 * 64 + 16 :].tofile(path := tmp_path / "a.dat")
    assert np.array_equal(decode_recording(open_test_recording(path)), megapixel_spikes[1:3])


def test_pcie_frames_after_losses_keep_their_indices(megapixel_spikes, tmp_path):
    encode_pcie_records(megapixel_spikes).tofile(path := tmp_path / "a.dat")
    recording = open_test_recording(delete_bytes(path, (128_000 + 300 * 64, 6400), (5 * 128_000 - 70, 101)))
    assert [loss.readouts for loss in recording.losses] == [range(1, 2), range(4, 6)]
    for part in (range(1), range(2, 4), range(6, 8)):
        assert np.array_equal(decode_recording(recording, part), megapixel_spikes[part])
    with pytest.raises(RecordingGapError, match="read-outs 4 to 5 are unusable") as raised:
        recording.read(range(3, 5))
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.readouts, str(copy)) == (range(4, 6), str(raised.value))


def test_real_recordings_have_no_loss(shared, monkeypatch):
    paths = sorted((shared / "data").rglob("*.dat"))
    assert paths
    for scan_bytes in (continuity.MAX_SCAN_BYTES, 0):
        monkeypatch.setattr(continuity, "MAX_SCAN_BYTES", scan_bytes)
        assert [find_first_gap(open_test_recording(path), 50) for path in paths] == [None] * len(paths)


@pytest.mark.usefixtures("search_mode")
@pytest.mark.parametrize("name", ["real/car.dat", "captures/balloon.dat", "captures/card.dat"])
def test_loss_and_offset_are_located_in_real_recordings(name, shared, tmp_path):
    intact, data = open_test_recording(shared / "data" / name), (shared / "data" / name).read_bytes()
    (path := tmp_path / "a.dat").write_bytes(data[: len(data) // 2] + data[len(data) // 2 + 5020 :])
    recording = open_test_recording(path)
    (loss,) = recording.losses
    assert len(data) // 2 in loss.byte_range
    after = range(loss.readouts.stop, intact.readouts.stop)
    assert np.array_equal(recording.read(after).data, intact.read(after).data)
    path.write_bytes(data[5020:])
    with pytest.raises(SpikelineError, match="Give --offset 7480,"):
        open_test_recording(path)


def test_real_pcie_capture_is_stored_bottom_up(shared):
    recording = open_test_recording(shared / "data/captures/fan-pcie.dat")
    last_stored_row = np.unpackbits(recording.read(range(20)).data[:, -128:], axis=1, bitorder="little")
    assert np.array_equal(decode_recording(recording, range(20))[:, 0, :500], last_stored_row[:, :500])
    assert np.array_equal(decode_recording(recording, range(20))[:, 0, 500:], last_stored_row[:, 512:1012])
    assert recording.layout.bottom_up
