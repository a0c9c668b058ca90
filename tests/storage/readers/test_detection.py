"""Layouts and axes are detected from the content, and contradictory options are rejected."""

import numpy as np
import pytest

from spikeline.core.frame_layout import DEFAULT_LAYOUT, PADDED_LAYOUT, make_plain_layout
from spikeline.errors import SpikelineError
from tests.support.recording_files import (
    decode_recording,
    encode_pcie_records,
    make_scene,
    open_test_recording,
    save_dat,
    save_hdf5,
    save_npy,
    simulate_spikes,
    to_time_last,
    to_time_packed,
)

SCENES = {
    "typical": lambda: simulate_spikes(0.6 * make_scene(), 26),
    "dark": lambda: simulate_spikes(0.02 * make_scene(), 130),
    "saturated": lambda: simulate_spikes(3 * make_scene(), 26),
    "fast": lambda: simulate_spikes(0.6 * make_scene(), 26, speed=8),
    "without refractory effect": lambda: (
        np.random.default_rng(0).random((26, 250, 400), np.float32) < 0.6 * make_scene()
    ),
}


@pytest.fixture(scope="module")
def spikes():
    return simulate_spikes(0.6 * make_scene(), 40)


@pytest.mark.parametrize("kind", SCENES)
def test_content_selects_layout_when_file_size_is_ambiguous(kind, tmp_path):
    spikes, path = SCENES[kind](), tmp_path / "a.dat"
    recording = open_test_recording(save_dat(path, spikes))
    assert recording.layout == DEFAULT_LAYOUT
    assert "read as 400x250, stored bottom-up: " in recording.notes[0].text
    assert path.stat().st_size % PADDED_LAYOUT.frame_bytes == 0
    with pytest.raises(SpikelineError, match="but like --size 400x250"):
        open_test_recording(path, size="250x400")
    assert open_test_recording(save_dat(path, spikes[:25], padding_bits=16)).layout == PADDED_LAYOUT
    with pytest.raises(SpikelineError, match="--bit-order msb"):
        open_test_recording(save_dat(path, spikes, bit_order="big"))
    assert np.array_equal(decode_recording(open_test_recording(path, bit_order="MSB")), spikes)


@pytest.mark.parametrize("size", [(1000, 1000), (854, 480)])
def test_large_camera_sizes_are_detected(size, tmp_path):
    path = save_dat(tmp_path / "a.dat", simulate_spikes(0.6 * make_scene(size), 4))
    assert open_test_recording(path).layout == make_plain_layout(*size)
    with pytest.raises(SpikelineError, match="but like --size {}x{}".format(*size)):
        open_test_recording(path, size="400x250")


@pytest.mark.parametrize(
    "size", ["250x400", "400x200", "400x125", "400x500", "800x125", "416x250", "1000x1000", "40x25"]
)
def test_wrong_size_is_rejected_without_insist(size, spikes, tmp_path):
    path = save_dat(tmp_path / "a.dat", spikes)
    with pytest.raises(SpikelineError, match=rf"not look like {size} \(--size\), but like --size 400x250.*--insist"):
        open_test_recording(path, size=size)
    assert str(open_test_recording(path, size=size, insist=True).layout) == size


@pytest.mark.parametrize("size", [(400, 300), (200, 125), (320, 240)])
def test_unknown_size_is_proposed_but_not_assumed(size, tmp_path):
    path = save_dat(tmp_path / "a.dat", simulate_spikes(0.6 * make_scene(size), 40))
    for options in ({}, {"size": size[::-1]}):
        with pytest.raises(SpikelineError, match="--size {}x{}".format(*size)):
            open_test_recording(path, **options)
    assert open_test_recording(path, size=size).notes == ()


@pytest.mark.parametrize("fill", ["zeros", "ones", "random"])
def test_content_without_evidence_requires_size(fill, tmp_path):
    data = {"zeros": bytes(325_000), "ones": b"\xff" * 325_000, "random": np.random.default_rng(0).bytes(325_000)}
    (path := tmp_path / "a.dat").write_bytes(data[fill])
    with pytest.raises(SpikelineError, match=r"matches --size 400x250 or --size 400x250 --layout 416\. Give --size"):
        open_test_recording(path)
    assert open_test_recording(path, size="250x400").layout == make_plain_layout(250, 400)
    assert open_test_recording(path, layout="416").layout == PADDED_LAYOUT


@pytest.mark.parametrize("size", [(32, 24), (80, 50), (96, 64)])
@pytest.mark.parametrize("period", [3, 5, 8, 15])
def test_periodic_patterns_are_accepted_at_their_size(size, period, tmp_path):
    t, y, x = np.ogrid[:200, : size[1], : size[0]]
    stripes = np.broadcast_to(0.3 + 0.25 * np.sin(2 * np.pi * x / period + y / 9), (1, *size[::-1]))
    for spikes in (
        (t + x + y) % period == 0,
        simulate_spikes(stripes[0], 200),
        np.diff((t + 1) * stripes // 1, axis=0) > 0,
    ):
        assert open_test_recording(save_dat(tmp_path / "a.dat", spikes), size=size).layout == make_plain_layout(*size)


def test_layout_is_detected_when_middle_is_blank(spikes, tmp_path):
    assert (
        open_test_recording(save_dat(tmp_path / "a.dat", np.pad(spikes, ((0, 240), (0, 0), (0, 0))))).layout
        == DEFAULT_LAYOUT
    )


@pytest.mark.parametrize("options", [{}, {"light": 0.03, "hot_pixels": 0.01}, {"speed": 3.0, "light": 1.0}])
def test_simulated_recordings_need_no_size(options, tmp_path):
    from spikeline.api.simulate import simulate

    simulate("scene", str(tmp_path / "a.dat"), length="41", **options)
    assert open_test_recording(tmp_path / "a.dat").layout == DEFAULT_LAYOUT


def test_pcie_tags_contradict_another_size(tmp_path):
    encode_pcie_records(np.zeros((2, 1000, 1000), bool)).tofile(path := tmp_path / "a.dat")
    with pytest.raises(SpikelineError, match="--layout pcie"):
        open_test_recording(path, size="400x250")
    path.write_bytes(bytes(256_000))
    with pytest.raises(SpikelineError, match="no PCIe tags"):
        open_test_recording(path, layout="pcie")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spikecv_config_in_parent_directory_sets_size(encoding, tmp_path):
    (directory := tmp_path / "train/input").mkdir(parents=True)
    path = save_dat(directory / "a.dat", simulate_spikes(0.6 * make_scene((96, 64)), 100))
    (tmp_path / "train/config.yaml").write_text("!!python/object:another.Program {}")
    (config := tmp_path / "config.yaml").write_text("spike_h: 64 # rows\r\nspike_w: 96\r\n", encoding)
    assert open_test_recording(path).layout == make_plain_layout(96, 64)
    assert f"{config} gives its size" in open_test_recording(path).notes[0].text
    for text, message in [("spike_h: 96\nspike_w: 64", "like --size 96x64"), ("spike_w: 96", "needs both")]:
        config.write_text(text, encoding)
        with pytest.raises(SpikelineError, match=message):
            open_test_recording(path)
        assert open_test_recording(path, size="96x64").layout == make_plain_layout(96, 64)


def test_time_axis_is_detected_checked_or_required(tmp_path):
    spikes = simulate_spikes(0.5 * make_scene((64, 64)), 64)
    path = save_npy(tmp_path / "a.npy", to_time_last(spikes))
    assert np.array_equal(decode_recording(open_test_recording(path)), spikes)
    with pytest.raises(SpikelineError, match=r"but like \(height, width, time\)"):
        open_test_recording(path, layout="thw")
    assert np.array_equal(decode_recording(open_test_recording(path, layout="thw", insist=True)), to_time_last(spikes))
    with pytest.raises(SpikelineError, match="cannot tell which axis"):
        open_test_recording(save_npy(path, np.zeros((50, 30, 40), bool)))
    assert open_test_recording(path, size="30x50").readouts == range(40)
    with pytest.raises(SpikelineError, match="40x30 or 30x50 frames"):
        open_test_recording(path, size="30x40")


@pytest.mark.parametrize("kind", ["gray", "even gray", "noise", "intervals", "rates", "NaN", "0 and 255"])
def test_non_binary_arrays_are_rejected(kind, tmp_path):
    rng, light = np.random.default_rng(0), np.tile(make_scene((120, 80)), (50, 1, 1))
    values = {
        "gray": (255 * light).astype("u1"),
        "even gray": (light.argsort(None).argsort() * 256 // light.size).reshape(light.shape).astype("u1"),
        "noise": rng.integers(256, size=light.shape, dtype="u1"),
        "intervals": (1 / (0.05 + light / 2) + rng.random(light.shape)).astype("u1"),
        "rates": light,
        "NaN": light * np.nan,
        "0 and 255": simulate_spikes(light[0] / 2, 50) * np.uint8(255),
    }[kind]
    for path in (save_npy(tmp_path / "a.npy", values), save_hdf5(tmp_path / "a.h5", values)):
        with pytest.raises(SpikelineError, match="not only 0 and 1"):
            open_test_recording(path)
    if kind == "intervals":
        with pytest.raises(SpikelineError, match="does not look packed along time"):
            open_test_recording(path, layout="time-packed")


@pytest.mark.parametrize("light", [0.05, 0.6, 1.5])
def test_time_packing_is_detected_at_any_brightness(light, tmp_path):
    spikes = simulate_spikes(light * make_scene((200, 120)), 160)
    assert np.array_equal(
        decode_recording(open_test_recording(save_npy(tmp_path / "a.npy", to_time_packed(spikes)))), spikes
    )


def test_non_binary_value_in_last_frame_is_rejected(spikes, tmp_path):
    values = spikes.astype("u1")
    values[-1, 5, 5] = 7
    recording = open_test_recording(save_npy(tmp_path / "a.npy", values))
    with pytest.raises(SpikelineError, match="from 0 to 7"):
        decode_recording(recording)
