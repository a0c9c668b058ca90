"""Common spellings of inputs work, and invalid files give either the correct spikes or a clear error."""

import io
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spikeline
from spikeline.core.units import parse_rate, parse_readouts, parse_size
from spikeline.errors import ParameterError, SpikelineError
from spikeline.parameters import format_keyword, use_parameter_formatter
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
)
from tests.support.recordings import integrate_and_fire

SPIKES = simulate_spikes(0.5 * make_scene((24, 16)), 100)


def test_sizes_rates_and_times_parse_in_common_spellings():
    assert {parse_size(text) for text in ("400x250", "400X250", "400*250", " 400 x 250 ")} == {(400, 250)}
    assert {parse_rate(text) for text in ("20k", "20 kHz", "20000", "20KHZ")} == {20_000}
    assert parse_readouts("1.5s", 20_000) == 30_000


def test_paths_with_tilde_unicode_and_brackets_are_resolved(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (directory := tmp_path / "my 脉冲 [1]").mkdir()
    for index in (9, 10):
        save_dat(directory / f"clip é {index}.DAT", SPIKES[50 * (index - 9) :][:50])
    for other_name in (".DS_Store", "._clip é 9.DAT", "notes.txt"):
        (directory / other_name).write_bytes(b"\0\0\0\1Bud1")
    assert [source.name for source in find_sources("~/my 脉冲 [1]/", join=False)] == ["clip é 10", "clip é 9"]
    options = {"size": "24X16", "rate": "20 kHz", "start": "1ms", "executor": "local"}
    image = spikeline.compute("tfp", "~/my 脉冲 [1]/", join=True, **options)["image"]
    assert np.allclose(image[0], SPIKES[20:61].mean(0), atol=1e-5)
    assert image.time[0] == 0.002


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.dat", "2.dat", "4.dat"], "part 3 is missing"),
        (["1.dat", "01.dat"], "same number"),
        (["1.dat", "2.npy"], "several kinds"),
        (["a.dat", "b.dat"], "more than a number"),
    ],
)
def test_non_consecutive_parts_are_not_joined(names, message, tmp_path):
    for name in names:
        save_dat(tmp_path / name, SPIKES)
    with pytest.raises(SpikelineError, match=message):
        open_test_recording(tmp_path, join=True, size="24x16")


def test_parts_that_cut_frames_are_joined_only_if_their_spikes_continue(tmp_path):
    light = np.random.default_rng(0).uniform(0.2, 0.5, (64, 96))
    spikes = integrate_and_fire(np.broadcast_to(light, (120, 64, 96)))
    data = save_dat(tmp_path / "1.dat", spikes).read_bytes()
    (tmp_path / "1.dat").write_bytes(data[:40000]), (tmp_path / "2.dat").write_bytes(data[40000:])
    (tmp_path / "3.dat").touch()
    assert len(open_test_recording(tmp_path, join=True, size="96x64").readouts) == 120
    other_take = save_dat(tmp_path / "2.dat", integrate_and_fire(np.full((60, 64, 96), 0.37), seed=1)).read_bytes()
    (tmp_path / "2.dat").write_bytes(other_take[:-7])
    with pytest.raises(SpikelineError, match=r"1\.dat ends inside a 96x64 frame, and its spikes do not continue"):
        open_test_recording(tmp_path, join=True, size="96x64")


def test_parts_with_incompatible_frames_are_not_joined(tmp_path):
    (tmp_path / "1.dat").write_bytes(save_dat(tmp_path / "2.dat", SPIKES).read_bytes()[:-5])
    with pytest.raises(SpikelineError, match=r"1\.dat ends inside a 24x16 frame"):
        open_test_recording(tmp_path, join=True, size="24x16")
    (directory := tmp_path / "arrays").mkdir()
    save_npy(directory / "1.npy", SPIKES), save_npy(directory / "2.npy", SPIKES[:, :8])
    with pytest.raises(SpikelineError, match=r"cannot join .*2\.npy"):
        open_test_recording(directory, join=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sise": "24x16"}, "unknown option 'sise'; did you mean 'size'"),
        ({"layout": "pci"}, "did you mean 'pcie'"),
        ({"layout": "thw"}, "does not apply"),
        ({"key": "spk"}, "--key does not apply"),
        ({"flip": "no"}, "True or False"),
        ({"insist": True}, "needs a --size"),
        ({"size": "3x3"}, "not a whole number of bytes"),
        ({"size": "400x250"}, "no whole frame"),
    ],
)
def test_invalid_options_are_rejected(options, message, tmp_path):
    with pytest.raises(SpikelineError, match=message):
        spikeline.run("tfp", save_dat(tmp_path / "a.dat", SPIKES), tmp_path / "a.zarr", **options)


def test_errors_name_keywords_in_python(tmp_path):
    with use_parameter_formatter(format_keyword), pytest.raises(ParameterError, match="`insist=True` needs a `size`"):
        open_test_recording(save_dat(tmp_path / "a.dat", SPIKES), insist=True)


@pytest.mark.parametrize("spikes", [SPIKES[0], SPIKES[:0], SPIKES[0, 0], [SPIKES], SPIKES * 1j, None])
def test_objects_that_are_not_spike_arrays_are_rejected(spikes):
    with pytest.raises(SpikelineError, match=r"three axes|complex"):
        spikeline.compute("tfp", spikes)


@pytest.fixture(scope="module")
def file_contents(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    paths = [
        save_dat(directory / "a.dat", SPIKES),
        save_npy(directory / "a.npy", SPIKES),
        save_npz(directory / "a.npz", a=SPIKES),
    ]
    return {path.suffix: path.read_bytes() for path in [*paths, save_hdf5(directory / "a.h5", SPIKES)]}


SUFFIXES = st.sampled_from([".dat", ".npy", ".npz", ".h5"])


def try_read_spikes(data, suffix):
    """Return the spikes in a file with `data` and `suffix`, or None after an error, which must name the file."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, f"a{suffix}")).write_bytes(data)
        try:
            return decode_recording(open_test_recording(path, size="24x16"))
        except SpikelineError as error:
            message = str(error)
        assert str(path) in message
        return None


@given(SUFFIXES, st.floats(0, 1, exclude_max=True))
def test_truncated_file_yields_whole_frames_or_error(file_contents, suffix, fraction):
    data = file_contents[suffix][: int(fraction * len(file_contents[suffix]))]
    actual = try_read_spikes(data, suffix)
    assert np.array_equal(actual, SPIKES[: len(data) // 48]) if suffix == ".dat" and len(data) >= 48 else actual is None


@given(SUFFIXES, SUFFIXES)
def test_file_with_wrong_suffix_is_rejected(file_contents, actual_suffix, file_suffix):
    assert (try_read_spikes(file_contents[actual_suffix], file_suffix) is None) == (actual_suffix != file_suffix)


@given(st.sampled_from([".npy", ".npz", ".h5"]), st.binary(max_size=300), st.sampled_from([0, 4, 8, 10]))
def test_random_bytes_are_rejected(file_contents, suffix, data, prefix_length):
    assert try_read_spikes(file_contents[suffix][:prefix_length] + data, suffix) is None


@settings(max_examples=150)
@given(st.sampled_from([".npy", ".npz"]), st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_corrupt_header_or_archive_yields_correct_spikes_or_error(file_contents, suffix, relative_position, xor_mask):
    data = bytearray(file_contents[suffix])
    data[int(relative_position * (128 if suffix == ".npy" else len(data)))] ^= xor_mask
    actual = try_read_spikes(data, suffix)
    assert actual is None or np.array_equal(actual, SPIKES)


class UnpickleDetector:
    """Creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_object_arrays_are_never_unpickled(tmp_path):
    objects = np.full((2, 2, 2), UnpickleDetector(tmp_path / "unpickled"))
    for path in (save_npy(tmp_path / "a.npy", objects), save_npz(tmp_path / "a.npz", a=objects)):
        with pytest.raises(SpikelineError, match="never loaded"):
            open_test_recording(path)
    assert np.array_equal(decode_recording(open_test_recording(save_npz(path, spk=SPIKES, label=objects))), SPIKES)
    assert not (tmp_path / "unpickled").exists()


def test_key_selects_one_of_several_arrays(tmp_path):
    path = save_npz(tmp_path / "a.npz", left=SPIKES, right=SPIKES[:50])
    with pytest.raises(SpikelineError, match=r"'left' \(100, 16, 24\), 'right' .* --key"):
        open_test_recording(path)
    with pytest.raises(SpikelineError, match="did you mean 'right'"):
        open_test_recording(path, key="rigth")
    assert open_test_recording(path, key="right").readouts == range(50)


def test_hdf5_external_links_and_storage_are_rejected(tmp_path):
    other = save_hdf5(tmp_path / "other.h5", SPIKES)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["raw_spike"] = h5py.ExternalLink(other, "raw_spike")
    with pytest.raises(SpikelineError, match="no array"):
        open_test_recording(path)
    with h5py.File(path, "w") as file:
        file.create_dataset("raw_spike", (2, 8, 8), "u1", external=[(other, 0, 128)])
    with pytest.raises(SpikelineError, match="in other files"):
        open_test_recording(path)


def write_zeros_npz(path, shape, frame_count):
    """Write an archive that declares a float64 array of `shape`, and holds `frame_count` frames of zeros."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"shape": shape, "fortran_order": False, "descr": "<f8"})
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("spk.npy", "w", force_zip64=True) as member:
            member.write(header.getvalue())
            for _ in range(frame_count):
                member.write(bytes(8 * shape[1] * shape[2]))
        archive.getinfo("spk.npy").file_size = header.tell() + 8 * int(np.prod(shape))
    return path


MEMORY_LIMITED_SCRIPT = """
import resource, sys, psutil
from spikeline.storage.readers.registry import ReaderOptions, open_recording
from spikeline.storage.readers.discovery import find_sources
from tests.support.recordings import integrate_and_fire
limit = psutil.Process().memory_info().vms + 120 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
recording = open_recording(find_sources(sys.argv[1], join=None)[0], ReaderOptions())
print(recording.read(recording.readouts[-5:]).data.sum(), {"torch", "numba", "h5py"} & sys.modules.keys())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_npz_larger_than_memory_limit_is_read(tmp_path):
    path = write_zeros_npz(tmp_path / "a.npz", (600, 250, 400), 600)  # 480 MB
    result = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, path], capture_output=True, text=True, check=False
    )
    assert result.stdout == "0 set()\n", result.stderr


def test_npz_over_spill_limit_is_rejected_with_remedy(tmp_path):
    with pytest.raises(SpikelineError, match=r"12\.5 GB of temporary disk, and the limit is 4 GB\. Save it as"):
        open_test_recording(write_zeros_npz(tmp_path / "a.npz", (10**6, 250, 400), 30))
    with pytest.raises(SpikelineError, match="damaged"):
        decode_recording(open_test_recording(write_zeros_npz(tmp_path / "b.npz", (100, 250, 400), 30)))
