"""Frame headers, packed arrays, MATLAB and HDF5 files, and the files beside a recording."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

import spikeline
from spikeline.errors import SpikelineError
from spikeline.storage.readers.discovery import find_sources
from tests.support.recording_files import (
    decode_recording,
    make_scene,
    open_test_recording,
    save_dat,
    save_hdf5,
    save_npy,
    save_npz,
    simulate_spikes,
    to_time_last,
    to_time_packed,
    write_blosc,
    write_mat,
    write_with_headers,
)

SIZE = (200, 120)
SPIKES = simulate_spikes(0.05 + 0.5 * make_scene(SIZE), 60)


def test_bin_file_is_read_as_dat_file(tmp_path):
    save_dat(tmp_path / "capture.bin", SPIKES)
    assert np.array_equal(decode_recording(open_test_recording(tmp_path, size=SIZE)), SPIKES)


def test_two_megapixel_camera_is_detected_by_marker(tmp_path):
    spikes = np.random.default_rng(0).integers(2, size=(4, 1920, 1080), dtype=bool)
    path = write_with_headers(tmp_path / "a.dat", spikes, b"\xf0\xf0\xf1\xf1" + bytes(236), flip=False)
    for options in ({}, {"size": "1080x1920"}, {"size": "1080x1920", "frame_header": 240}):
        assert np.array_equal(decode_recording(open_test_recording(path, **options)), spikes)
    with pytest.raises(SpikelineError, match="Give --size 1080x1920 --frame-header 240"):
        open_test_recording(path, size="1920x1080")
    path.write_bytes(path.read_bytes()[1001:])
    assert np.array_equal(decode_recording(open_test_recording(path)), spikes[1:])


@pytest.mark.parametrize("length", [2, 25, 241])
def test_header_with_marker_is_detected(length, tmp_path):
    path = write_with_headers(tmp_path / "a.dat", SPIKES, b"\x12\x34".ljust(length, b"\0"))
    with pytest.raises(SpikelineError, match=f"matches --size 200x120 --frame-header {length}\\."):
        open_test_recording(path)
    recording = open_test_recording(path, size=SIZE)
    assert f"after headers of {length} bytes" in recording.notes[0].text
    assert np.array_equal(decode_recording(recording), SPIKES)
    with pytest.raises(SpikelineError, match=f"every {3000 + length:,} bytes"):
        open_test_recording(path, size=SIZE, frame_header=length + 1)


@pytest.mark.parametrize("length", [1, 7, 1001, 4000])
def test_frame_header_option_accepts_any_length(length, tmp_path):
    path = write_with_headers(tmp_path / "a.dat", SPIKES, bytes(length))
    with pytest.raises(SpikelineError, match="does not look like 200x120"):
        open_test_recording(path, size=SIZE)
    recording = open_test_recording(path, size=SIZE, frame_header=length)
    assert np.array_equal(decode_recording(recording), SPIKES)
    assert recording.identity["frame_header"] == length


def test_size_is_not_proposed_without_row_correlation(tmp_path):
    path = save_dat(tmp_path / "a.dat", simulate_spikes(np.full((120, 200), 0.3, np.float32), 60))
    for options in ({}, {"size": "400x250"}):
        with pytest.raises(SpikelineError, match=r"frames of 3,000 bytes.*Give the camera's --size WIDTHxHEIGHT"):
            open_test_recording(path, **options)


def test_size_that_only_matches_frame_length_is_not_proposed(tmp_path):
    path = write_with_headers(
        tmp_path / "a.dat", simulate_spikes(0.1 + 0.3 * make_scene((160, 120), 1), 32, speed=1), bytes(24)
    )
    with pytest.raises(SpikelineError, match=r"frames of 2,424 bytes.*Give the camera's --size WIDTHxHEIGHT"):
        open_test_recording(path, size="160x120")  # 2,424 bytes are also 202x96


@pytest.mark.parametrize("options", [{"offset": -1}, {"frame_header": "a"}, {"offset": 10**9}, {"offset": True}])
def test_invalid_byte_counts_are_rejected(options, tmp_path):
    with pytest.raises(SpikelineError, match=r"number of bytes|beyond the end"):
        open_test_recording(save_dat(tmp_path / "a.dat", SPIKES), **options)


@pytest.mark.parametrize("order", ["little", "big"])
@pytest.mark.parametrize(("axis", "other_layout"), [(0, "row-packed"), (2, "time-packed")])
def test_packed_axis_and_bit_order_are_detected(axis, other_layout, order, tmp_path):
    path = save_npy(tmp_path / "a.npy", np.packbits(SPIKES[:56], axis=axis, bitorder=order))
    assert np.array_equal(decode_recording(open_test_recording(path)), SPIKES[:56])
    with pytest.raises(SpikelineError, match=f"does not look {other_layout}"):
        open_test_recording(path, layout=other_layout)
    with pytest.raises(SpikelineError, match=f"Give --bit-order {'lsb' if order == 'little' else 'msb'}"):
        open_test_recording(path, bit_order="msb" if order == "little" else "lsb")


def test_size_option_drops_padding_of_packed_rows(tmp_path):
    spikes = SPIKES[:41, :, :197]
    image = spikeline.compute("tfp", np.packbits(spikes, axis=2), size="197x120", executor="local")["image"]
    assert np.allclose(image[0], spikes.mean(0), atol=1e-4)


def test_stated_length_excludes_padding(tmp_path):
    planes = to_time_packed(SPIKES)
    path = save_hdf5(tmp_path / "a.h5", planes)
    with h5py.File(path, "a") as file:
        file["length"] = 60
    archive = save_npz(tmp_path / "a.npz", seq=planes, tag=make_scene(SIZE), length=np.array(60))
    for recording in (open_test_recording(path), open_test_recording(archive), open_test_recording(archive, key="seq")):
        assert np.array_equal(decode_recording(recording), SPIKES)
    with pytest.raises(SpikelineError, match="57 to 64 read-outs, but the file states a length of 70"):
        open_test_recording(save_npz(archive, seq=planes, length=np.array(70)))


def test_npy_with_concatenated_arrays_is_rejected(tmp_path):
    with (path := tmp_path / "a.npy").open("wb") as file:
        np.save(file, SPIKES[:30])
        np.save(file, SPIKES[30:])
    with pytest.raises(SpikelineError, match="several arrays"):
        open_test_recording(path)


@pytest.mark.parametrize("pattern", ["", "0000*"])
def test_depth_map_beside_recording_is_skipped_with_note(pattern, tmp_path):
    save_dat(tmp_path / "0000.dat", SPIKES)
    depth = save_npy(tmp_path / "0000_gt.npy", make_scene(SIZE))
    assert open_test_recording(tmp_path / pattern, size=SIZE).notes[0].text.startswith(f"skipped {depth}: ")
    with pytest.raises(SpikelineError, match="three axes"):
        open_test_recording(depth)
    depth.write_bytes(depth.read_bytes()[:50])  # a damaged file may be a recording
    assert len(find_sources(tmp_path / pattern, join=None)) == 2


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("dtype", ["?", "u1", "f8"])
def test_matlab_file_is_read_upright(dtype, compress, tmp_path):
    for values in (to_time_last(SPIKES), SPIKES):
        other_variables = {"rate": 20_000, "name": "take", "options": {"a": 1}}
        path = write_mat(tmp_path / "a.mat", compress=compress, **other_variables, S=values.astype(dtype))
        assert np.array_equal(decode_recording(open_test_recording(path)), SPIKES)


@pytest.mark.parametrize("name", ["a.h5", "a.mat"])
def test_hdf5_from_matlab_is_read_upright(name, tmp_path):
    with h5py.File(path := tmp_path / name, "w", userblock_size=512) as file:
        file["spikes"] = to_time_last(SPIKES).T.astype("u1")
        file["spikes"].attrs["MATLAB_class"] = np.bytes_("uint8")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert np.array_equal(decode_recording(open_test_recording(path)), SPIKES)


def test_twh_layout_transposes_frames(tmp_path):
    assert np.array_equal(
        decode_recording(open_test_recording(save_hdf5(tmp_path / "a.h5", SPIKES.transpose(0, 2, 1)), layout="twh")),
        SPIKES,
    )


def test_hdf5_internal_links_and_channel_axes_are_resolved(tmp_path):
    path = save_hdf5(tmp_path / "a.h5", SPIKES[:, None], "group/first", chunks=(7, 1, 50, 64))
    with h5py.File(path, "a") as file:
        file["hard"], file["soft"] = file["group/first"], h5py.SoftLink("/group")
        file["group/relative"], file["loop"] = h5py.SoftLink("first"), h5py.SoftLink("/loop")
        file["external"] = h5py.ExternalLink(save_hdf5(tmp_path / "b.h5", SPIKES), "/")
        file["indirect"] = h5py.SoftLink("/external/raw_spike")
    for key in (None, "hard", "/soft/relative"):
        assert np.array_equal(decode_recording(open_test_recording(path, key=key)), SPIKES)
    for key in ("loop", "external/raw_spike", "indirect"):
        with pytest.raises(SpikelineError, match="unknown array"):
            open_test_recording(path, key=key)


def test_hdf5_blosc_is_decoded_and_unknown_filter_is_rejected(tmp_path):
    recording = open_test_recording(write_blosc(path := tmp_path / "a.h5", SPIKES.view("u1"), (7, 50, 60)))
    assert np.array_equal(decode_recording(recording, range(5, 58)), SPIKES[5:58])
    with h5py.File(path, "w") as file:
        file.create_dataset("raw_spike", (8, 8, 8), "u1", compression=32008, allow_unknown_filter=True)
    with pytest.raises(SpikelineError, match=r"filters \[32008\].*h5repack"):
        open_test_recording(path)


def test_hdf5_open_for_writing_is_reported_as_locked(tmp_path):
    path = save_hdf5(tmp_path / "a.h5", SPIKES)
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        with pytest.raises(SpikelineError, match="open for writing in another process"):
            open_test_recording(path)
