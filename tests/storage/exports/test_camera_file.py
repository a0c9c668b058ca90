"""`export` gives the camera's file back byte for byte, or says why it cannot."""

import numpy as np
import pytest

import spikeline
from spikeline.errors import ParameterError, StoreError
from spikeline.storage.store import layout
from tests.support.growth import append_bytes
from tests.support.recording_files import encode_pcie_records
from tests.support.recordings import FRAME_SIZE, make_spikes, run_pipeline

RANDOM = np.random.default_rng(0)


def make_random_bytes(count):
    return RANDOM.integers(256, size=count, dtype=np.uint8).tobytes()


def ingest_and_export(file, store, **options):
    spikeline.ingest(file, store, executor="local", **options)
    assert spikeline.verify(store)
    return spikeline.export(store, "spikes", store.parent / "restored.dat", overwrite=True).path.read_bytes()


@pytest.mark.parametrize(
    ("byte_count", "options"),
    [
        (63 * 50, {"size": FRAME_SIZE}),
        (63 * 50 + 62, {"size": FRAME_SIZE, "flip": False, "bit_order": "msb"}),
        (11 + 68 * 50 + 3, {"size": FRAME_SIZE, "frame_header": 5, "offset": 11}),
        (64 * 50, {"size": (32, 16), "flip": False}),
        (13_000 * 23 + 1, {"layout": "416"}),
    ],
)
def test_random_bytes_come_back_in_every_layout(tmp_path, out, monkeypatch, byte_count, options):
    monkeypatch.setattr(layout, "MAX_UNMERGED_PARTS", 2)
    monkeypatch.setattr(layout, "SHARD_READOUTS", 16)
    monkeypatch.setattr(layout, "ZARR_CHUNK_BYTES", 1)
    monkeypatch.setattr(layout, "MIN_SPIKE_CHUNK_READOUTS", 4)
    (file := tmp_path / "clip.dat").write_bytes(data := make_random_bytes(byte_count))
    assert ingest_and_export(file, out, insist=True, chunk=8, **options) == data


def test_pcie_capture_that_begins_and_ends_inside_frames(tmp_path, out):
    data = encode_pcie_records(RANDOM.random((5, 1000, 1000), np.float32) < 0.2).tobytes()[70_001:-999]
    (file := tmp_path / "clip.dat").write_bytes(data)
    assert ingest_and_export(file, out, chunk=2) == data


@pytest.mark.parametrize(
    ("name", "min_ratio"), [("real/car", 2.4), ("captures/balloon", 2.4), ("captures/fan-pcie", 1)]
)
def test_real_recordings_are_smaller_and_come_back(shared, out, name, min_ratio):
    data = (file := shared / "data" / f"{name}.dat").read_bytes()
    assert ingest_and_export(file, out) == data
    assert len(data) >= min_ratio * sum(path.stat().st_size for path in out.rglob("*") if path.is_file())


def test_extension_stores_the_new_end_of_the_file(tmp_path, out):
    file, data = tmp_path / "clip.dat", make_random_bytes(67 * 40 + 9)
    for start, stop in (0, 67 * 21 + 5), (67 * 21 + 5, 67 * 21 + 30), (67 * 21 + 30, len(data)):
        append_bytes(file, data[start:stop])
        assert ingest_and_export(file, out, size=FRAME_SIZE, frame_header=4, insist=True, chunk=10) == data[:stop]
    assert len(list(out.glob("clip/spikes/spikes/ends.*"))) == 1


def test_live_source_comes_back(clip, out):
    data = clip.read_bytes() + b"tail"
    assert ingest_and_export([data[:9000], data[9000:]], out, follow=True, size=FRAME_SIZE) == data


def test_deleted_source_is_restored_to_its_own_path(clip, out):
    data = clip.read_bytes()
    run_pipeline("tfp", clip, out, save="spikes,image", stride=200)
    with pytest.raises(ParameterError, match="is the recording itself"):
        spikeline.export(out, "spikes", clip, overwrite=True)
    clip.unlink()
    assert spikeline.export(out, "spikes", clip).path.read_bytes() == data


def test_lost_file_ends_are_reported_and_repaired(clip, out):
    spikeline.ingest(clip, out, size=FRAME_SIZE)
    (ends_file,) = out.glob("clip/spikes/spikes/ends.*")
    ends_file.unlink()
    assert spikeline.verify(out).problems == [f"{ends_file} is missing"]
    assert ingest_and_export(clip, out, size=FRAME_SIZE, verify=True) == clip.read_bytes()


@pytest.mark.parametrize(
    ("run_options", "export_options", "message"),
    [
        ({"stop": 100}, {}, "read-outs 0 to 99, which are 6,300 of the file's 20,979 bytes"),
        ({"crop": (0, 0, 16, 8)}, {}, "a crop or a stage has changed them"),
        ({}, {"start": 5}, "is the camera's whole file"),
        ({}, {"outputs": "image"}, "holds spikes, and image is of the kind image"),
    ],
)
def test_refusal_names_its_cause(clip, out, run_options, export_options, message):
    run_pipeline("tfp", clip, out, save="spikes,image", **run_options)
    with pytest.raises((StoreError, ParameterError), match=message):
        spikeline.export(out, **{"outputs": "spikes", "to": clip.with_name("restored.dat")} | export_options)
    assert not clip.with_name("restored.dat").exists()


def test_spikes_of_an_array_file_are_refused(tmp_path, out):
    np.save(tmp_path / "clip.npy", make_spikes(50))
    spikeline.ingest(tmp_path / "clip.npy", out, layout="thw")
    with pytest.raises(StoreError, match=r"kept only of a \.dat or \.bin file"):
        spikeline.export(out, "spikes", tmp_path / "restored.dat")


def test_wrong_result_is_never_published(clip, out, monkeypatch):
    spikeline.ingest(clip, out, size=FRAME_SIZE)
    monkeypatch.setattr(
        "spikeline.storage.exports.camera_file.restore_frames", lambda spikes, *_: np.zeros((len(spikes), 63), "u1")
    )
    with pytest.raises(StoreError, match="differs from the checksums"):
        spikeline.export(out, "spikes", clip.with_name("restored.dat"))
    assert not clip.with_name("restored.dat").exists()
