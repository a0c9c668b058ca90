import os
import tracemalloc

import numpy as np
import pytest

import spikeline
from spikeline import SpikelineError
from spikeline.storage.filesystem import location
from spikeline.storage.filesystem.location import Location
from tests.support.http_server import serve_directory
from tests.support.recordings import (
    FRAME_SIZE,
    compute_reference_tfp,
    make_spikes,
    read_output,
    run_pipeline,
    write_dat,
)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(location, "RETRY_DELAYS", (0, 0, 0))
    with serve_directory(tmp_path) as server:
        yield server


def test_last_modified_versions_a_file_without_an_etag(server, tmp_path):
    path = write_dat(tmp_path / "clip.dat", make_spikes(61))
    run_pipeline("tfp", f"{server.url}/clip.dat", tmp_path / "out")
    assert not run_pipeline("tfp", f"{server.url}/clip.dat", tmp_path / "out").written
    os.utime(path, (1e9, 1e9))
    with pytest.raises(SpikelineError, match="overwrite"):
        run_pipeline("tfp", f"{server.url}/clip.dat", tmp_path / "out")


def test_only_a_404_means_that_a_file_is_missing(server, tmp_path):
    (tmp_path / "a.dat").write_bytes(b"abc")
    file = Location.from_path(f"{server.url}/a.dat")
    assert Location.from_path(f"{server.url}/b.dat").stat() is None
    server.error_statuses = [503] * 4
    assert file.stat().size == 3
    for status in (503, 403):
        server.error_statuses = [status] * 100
        with pytest.raises(SpikelineError, match=str(status)):
            file.stat()
    server.request_count = 0
    with pytest.raises(SpikelineError, match="403"):
        file.read()
    assert server.request_count == 1


def test_a_server_that_ignores_ranges_is_rejected_before_the_download(server, tmp_path):
    with (tmp_path / "a.dat").open("wb") as file:
        file.truncate(50_000_000)
    server.supports_ranges = False
    assert Location.from_path(f"{server.url}/a.dat").stat()
    tracemalloc.start()
    try:
        with pytest.raises(SpikelineError, match="ignores Range"):
            Location.from_path(f"{server.url}/a.dat").read_range(0, 1000)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_range_past_the_end_is_a_short_read(server, tmp_path):
    (tmp_path / "a.dat").write_bytes(b"abc")
    for root in (server.url, tmp_path):
        file = Location.from_path(root) / "a.dat"
        assert bytes(file.read_range(1, 3)) == b"bc"
        for start in (1, 5):
            with pytest.raises(location.ShortReadError):
                file.read_range(start, 9)


@pytest.mark.parametrize("directory_status", [None, 403, 404])
def test_an_ingested_store_is_an_input(server, tmp_path, directory_status):
    spikes = make_spikes(61)
    spikeline.ingest(
        write_dat(tmp_path / "take #2.dat", spikes), tmp_path / "a.zarr", size=FRAME_SIZE, executor="local"
    )
    server.directory_status = directory_status
    url = f"{server.url}/a.zarr"
    if directory_status:
        with pytest.raises(SpikelineError, match="no index pages"):
            run_pipeline("tfp", url, tmp_path / "out")
        np.testing.assert_array_equal(read_output(url, "spikes", "take #2"), spikes)
        url += "/take%20%232"
    run_pipeline("tfp", url, tmp_path / "out")
    (recording,) = spikeline.open_run(tmp_path / "out")
    assert directory_status or recording == "take #2"
    np.testing.assert_allclose(
        read_output(tmp_path / "out", "image", recording), compute_reference_tfp(spikes), atol=1e-5
    )


def test_a_cached_url_is_an_input(server, tmp_path):
    spikes = make_spikes(61)
    write_dat(tmp_path / "clip.dat", spikes)
    run_pipeline("tfp", f"simplecache::{server.url}/clip.dat", tmp_path / "out")
    np.testing.assert_allclose(read_output(tmp_path / "out", "image"), compute_reference_tfp(spikes), atol=1e-5)
