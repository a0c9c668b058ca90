"""Every format and layout decodes to the spikes that were written."""

import multiprocessing
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spikeline
from spikeline.errors import SpikelineError
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.arrays import base as arrays_base
from tests.support.recording_files import (
    decode_recording,
    encode_pcie_records,
    make_scene,
    open_test_recording,
    save_dat,
    save_hdf5,
    save_npy,
    save_npz,
    simulate_spikes,
    to_time_last,
    to_time_packed,
)

WRITERS = {
    "dat": lambda directory, spikes: save_dat(directory / "a.dat", spikes),
    "416": lambda directory, spikes: save_dat(directory / "a.dat", spikes, padding_bits=16),
    "npy": lambda directory, spikes: save_npy(directory / "a.npy", spikes),
    "npy, time last": lambda directory, spikes: save_npy(directory / "a.npy", to_time_last(spikes)),
    "npy, Fortran order": lambda directory, spikes: save_npy(
        directory / "a.npy", np.asfortranarray(to_time_last(spikes))
    ),
    "time-packed": lambda directory, spikes: save_npy(directory / "a.npy", to_time_packed(spikes)),
    "npz": lambda directory, spikes: save_npz(
        directory / "a.npz", compress=False, spk=spikes.view("u1"), label=np.array(3)
    ),
    "npz, time last": lambda directory, spikes: save_npz(directory / "a.npz", arr_0=to_time_last(spikes)),
    "h5": lambda directory, spikes: save_hdf5(directory / "a.h5", spikes.view("u1"), compression="lzf"),
    "array": lambda _, spikes: spikes,
    "array, time last": lambda _, spikes: to_time_last(spikes),
}


@pytest.fixture(scope="module")
def spikes():
    return simulate_spikes(0.6 * make_scene(), 48)


@pytest.mark.parametrize("layout", WRITERS)
def test_every_layout_gives_same_image_without_options(layout, spikes, tmp_path):
    image = spikeline.compute("tfp", WRITERS[layout](tmp_path, spikes), executor="local")["image"]
    assert np.array_equal(np.rint(image.values[0] * 65534), np.rint(spikes[:41].mean(0) * 65534))


@st.composite
def draw_spikes_and_range(draw, step=1, whole_bytes=False):
    length, height, width = draw(st.integers(1, 30)) * step, draw(st.integers(1, 20)), draw(st.integers(1, 40))
    width += draw(st.sampled_from([0, 0, 240]))  # rows of at least one SIMD vector use another code path
    height *= 8 if whole_bytes and height * width % 8 else 1
    spikes = np.random.default_rng(draw(st.integers(0, 99))).random((length, height, width)) < draw(st.floats(0, 1))
    first = draw(st.integers(0, length - 1))
    return spikes, range(first, draw(st.integers(first + 1, length)))


def assert_recording_matches(recording, spikes, readouts):
    assert recording.readouts == range(len(spikes))
    copy = pickle.loads(pickle.dumps(recording))
    assert np.array_equal(decode_recording(copy, readouts), spikes[readouts.start : readouts.stop])
    assert np.array_equal(decode_recording(copy), spikes)


@given(
    draw_spikes_and_range(whole_bytes=True),
    st.booleans(),
    st.sampled_from(["lsb", "msb"]),
    st.integers(1, 4),
    st.integers(0, 99),
)
def test_dat_parts_round_trip(case, flip, order, part_count, trailing_bytes):
    spikes, readouts = case
    with tempfile.TemporaryDirectory() as directory:
        for index, part in enumerate(np.array_split(spikes, min(part_count, len(spikes))), 8):
            last_path = save_dat(
                Path(directory, f"{index}.dat"), part, flip=flip, bit_order="big" if order == "msb" else "little"
            )
        trailing_bytes %= spikes[0].size // 8
        last_path.write_bytes(last_path.read_bytes() + bytes(trailing_bytes))
        recording = open_test_recording(directory, join=True, size=spikes.shape[:0:-1], flip=flip, bit_order=order)
        assert_recording_matches(recording, spikes, readouts)
        assert [f"dropped the last {trailing_bytes} byte" in note.text for note in recording.notes] == [True] * bool(
            trailing_bytes
        )


@settings(max_examples=150)
@given(
    draw_spikes_and_range(),
    st.sampled_from(["npy", "npz", "compressed", "h5", "chunked"]),
    st.sampled_from(["thw", "hwt"]),
    st.sampled_from(["?", "u1", "i1", ">i2", "f4", "f8"]),
    st.sampled_from("CF"),
    st.sampled_from([64, 1000, 2**21]),
    st.booleans(),
)
def test_arrays_round_trip(case, container, axes, dtype, order, block_value_count, flip):
    spikes, readouts = case
    stored = spikes[:, ::-1] if flip else spikes
    values = np.array(stored if axes == "thw" else to_time_last(stored), dtype, order=order)
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(arrays_base, "BLOCK_VALUE_COUNT", block_value_count),
    ):
        if container == "npy":
            path = save_npy(Path(directory, "a.npy"), values)
        elif container in ("npz", "compressed"):
            path = save_npz(Path(directory, "a.npz"), compress=container == "compressed", label=np.array(1), a=values)
        else:
            chunks = tuple(min(side, 3) for side in values.shape) if container == "chunked" else None
            path = save_hdf5(Path(directory, "a.h5"), values, "group/a", chunks=chunks)
        assert_recording_matches(open_test_recording(path, layout=axes, flip=flip), spikes, readouts)


@given(draw_spikes_and_range(step=8), st.booleans(), st.integers(1, 3))
def test_time_packed_parts_round_trip(case, compressed, part_count):
    spikes, readouts = case
    with tempfile.TemporaryDirectory() as directory:
        for index, part in enumerate(np.array_split(to_time_packed(spikes), min(part_count, len(spikes) // 8))):
            if compressed:
                save_npz(Path(directory, f"{index}.npz"), a=part)
            else:
                save_npy(Path(directory, f"{index}.npy"), part)
        assert_recording_matches(open_test_recording(directory, join=True, layout="time-packed"), spikes, readouts)


@pytest.fixture(scope="module")
def megapixel_spikes():
    return np.random.default_rng(0).integers(2, size=(4, 1000, 1000), dtype=bool)


@settings(max_examples=8)
@given(skipped_records=st.integers(0, 1999), truncated_bytes=st.integers(0, 127_999))
def test_pcie_capture_may_begin_and_end_inside_frame(megapixel_spikes, skipped_records, truncated_bytes):
    data = encode_pcie_records(megapixel_spikes)[skipped_records:].tobytes()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "a.dat").write_bytes(data[: len(data) - truncated_bytes])
        assert_recording_matches(
            open_test_recording(directory),
            megapixel_spikes[bool(skipped_records) : 4 - bool(truncated_bytes)],
            range(1, 2),
        )


def test_pcie_capture_is_readable_up_to_lost_record(megapixel_spikes, tmp_path):
    np.delete(encode_pcie_records(megapixel_spikes), 4500, axis=0).tofile(tmp_path / "a.dat")
    recording = open_test_recording(tmp_path / "a.dat", size="1000x1000")
    assert np.array_equal(decode_recording(recording, range(2)), megapixel_spikes[:2])
    with pytest.raises(SpikelineError, match="read-out 2 is unusable"):
        decode_recording(recording)


@pytest.mark.parametrize("kind", ["compressed", "time last", "long chunks"])
def test_non_seekable_array_is_read_once_by_concurrent_reads(kind, tmp_path, monkeypatch):
    spikes = np.random.default_rng(0).random((3000, 24, 40)) < 0.4
    if kind == "long chunks":
        path = save_hdf5(tmp_path / "a.h5", spikes, chunks=(1500, 8, 8))
    else:
        path = save_npz(
            tmp_path / "a.npz",
            compress=kind == "compressed",
            a=spikes if kind == "compressed" else to_time_last(spikes),
        )
    monkeypatch.setattr(arrays_base, "BLOCK_VALUE_COUNT", 2**16)
    recording = open_test_recording(path, size="40x24")
    pickled = pickle.dumps(recording)
    assert len(pickled) < 2000
    array_type = type(recording.parts[0].array)
    with (
        mock.patch.object(
            array_type, "iter_blocks", autospec=True, side_effect=array_type.iter_blocks
        ) as iter_blocks_mock,
        ThreadPoolExecutor(4) as pool,
    ):
        starts = np.random.default_rng(0).permutation(30) * 100
        actual = list(
            pool.map(lambda first: decode_recording(pickle.loads(pickled), range(first, first + 100)), starts)
        )
    assert np.array_equal(actual, spikes.reshape(30, 100, 24, 40)[starts // 100])
    assert iter_blocks_mock.call_count == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.forks
def test_forked_process_and_parent_read_compressed_array_independently(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays_base, "BLOCK_VALUE_COUNT", 2**14)
    spikes = np.random.default_rng(0).random((600, 24, 40)) < 0.4
    recording = open_test_recording(save_npz(tmp_path / "a.npz", spk=spikes), size="40x24")
    decode_recording(recording, range(100))  # starts the threads, and fills part of the spill file
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(decode_recording, [recording]).get(timeout=60), spikes)
    assert np.array_equal(decode_recording(recording), spikes)


@pytest.mark.parametrize("layout", ["dat", "npy", "npz", "npz, time last", "h5"])
def test_readers_support_fsspec_urls(layout, spikes, tmp_path):
    path = WRITERS[layout](tmp_path, spikes[:16])
    url = f"memory://{tmp_path.name}/{path.name}"
    fsspec.filesystem("memory").pipe_file(url, path.read_bytes())
    assert np.array_equal(decode_recording(open_test_recording(url)), spikes[:16])
    Location.from_path(url).remove()


def test_tensor_outputs_are_reused_by_content(tmp_path):
    import torch

    spikes = torch.from_numpy(simulate_spikes(0.5 * make_scene((24, 16)), 61)).float()[None]
    options = {"out": tmp_path / "a.zarr", "executor": "local"}
    assert spikeline.run("tfp", spikes, **options).written == {"array": {"image": 2}}
    assert spikeline.run("tfp", spikes.bool().numpy(), **options).reused == {"array": {"image": 2}}
    spikes[0, 30, 3, 3] = 1 - spikes[0, 30, 3, 3]
    with pytest.raises(SpikelineError, match="out of date"):
        spikeline.run("tfp", spikes, **options)


def test_real_recordings_need_no_options(shared):
    directory = shared / "data/real"
    car = np.unpackbits(np.fromfile(directory / "car.dat", np.uint8), bitorder="little").reshape(-1, 250, 400)[:, ::-1]
    with np.load(directory / "street.npz") as street, np.load(directory / "uhsr.npz") as uhsr:
        expected = {"car.dat": car, "street.npz": street["arr_0"].transpose(2, 0, 1), "uhsr.npz": uhsr["spk"]}
    for name, spikes in expected.items():
        image = spikeline.compute("tfp", directory / name, executor="local")["image"]
        assert np.allclose(image.sel(readout=100), spikes[80:121].mean(0), atol=1e-5)
