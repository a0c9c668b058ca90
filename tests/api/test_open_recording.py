import pickle
import tracemalloc

import numpy as np
import pytest
import xarray as xr

import spikeline
from spikeline.api import lazy_recording
from spikeline.storage.filesystem.location import Location
from tests.support.recording_files import make_scene, save_dat, save_npz, simulate_spikes
from tests.support.recordings import FRAME_SIZE, write_dat


def test_raw_file_equals_its_ingested_spikes(clip, spikes, out, monkeypatch):
    monkeypatch.setattr(lazy_recording, "CHUNK_BYTES", spikes[:50].size)
    recording = spikeline.open_recording(clip, size=FRAME_SIZE, rate="20kHz")
    assert (recording.dims, recording.dtype, len(recording.chunks[0])) == (("readout", "y", "x"), np.uint8, 7)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(recording)), spikes)
    np.testing.assert_array_equal(recording.sel(readout=slice(40, 120, 7)), spikes[40:121:7])
    spikeline.ingest(clip, out, size=FRAME_SIZE, rate="20kHz", executor="local")
    xr.testing.assert_equal(recording, spikeline.open_run(out)["clip"]["spikes"])


def test_array_files_joined_parts_and_stores_are_opened(clip, spikes, out, tmp_path):
    np.testing.assert_array_equal(spikeline.open_recording(save_npz(tmp_path / "a.npz", spikes=spikes)), spikes)
    for index, part in enumerate(np.split(spikes, 3)):
        write_dat(tmp_path / f"parts/{index}.dat", part)
    np.testing.assert_array_equal(spikeline.open_recording(tmp_path / "parts", size=FRAME_SIZE, join=True), spikes)
    with pytest.raises(spikeline.ParameterError, match="one recording, not 3"):
        spikeline.open_recording(tmp_path / "parts", size=FRAME_SIZE, join=False)
    spikeline.ingest(clip, out, size=FRAME_SIZE, start=100, executor="local")
    np.testing.assert_array_equal(spikeline.open_recording(out).sel(readout=150), spikes[150])


def test_one_frame_of_an_hour_reads_and_allocates_little(tmp_path, monkeypatch):
    spikes, readout_count = simulate_spikes(0.5 * make_scene((40, 24)), 41), 3600 * 40_000
    with (path := save_dat(tmp_path / "hour.dat", spikes)).open("ab") as file:
        file.truncate(readout_count * spikes[0].size // 8)
    options = {"size": (40, 24), "rate": "40kHz", "insist": True}
    spikeline.open_recording(path, **options)[0].load()  # imports and compiles outside the measurement
    read_range, byte_counts = Location.read_range, []

    def count_and_read(file, start, stop):
        byte_counts.append(stop - start)
        return read_range(file, start, stop)

    monkeypatch.setattr(Location, "read_range", count_and_read)
    tracemalloc.start()
    try:
        recording = spikeline.open_recording(path, **options)
        frame, last_frame = recording.sel(readout=30).load(), recording[-1].load()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(frame, spikes[30])
    assert (int(last_frame.readout), float(frame.time)) == (readout_count - 1, 30 / 40_000)
    assert sum(byte_counts) < 10**6
    assert peak_bytes < 10**7
