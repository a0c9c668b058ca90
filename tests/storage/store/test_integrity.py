"""Corrupt, misplaced and inconsistent data in a store is detected."""

import json
import os
import shutil
import warnings
import zlib

import numpy as np
import pytest
import xarray as xr
import zarr
from typer.testing import CliRunner

import spikeline
from spikeline import SpikelineError
from spikeline.cli.main import app
from spikeline.core.events import ProgressEvent
from spikeline.core.hashing import hash_json
from spikeline.storage.store.xarray_reader import SupersededWarning
from tests.support.http_server import serve_directory
from tests.support.recordings import (
    FRAME_SIZE,
    compute_reference_tfp,
    make_spikes,
    read_output,
    run_pipeline,
    write_dat,
)
from tests.support.toy_graphs import CHAIN_GRAPH, check_chain_output, flip_bit, run_until_failure
from tests.support.toy_stages import build_graph

TWO_IMAGES = build_graph(["tfp", "slow"], slow=("delay_frames", "tfp"))
LONG_SPIKES = make_spikes(2000)  # longer than the samples that identify a file


def write_unsampled_change(clip):
    """Change frames that the sampled hash does not cover, and keep the file's size and modification time."""
    spikes, status = LONG_SPIKES.copy(), clip.stat()
    spikes[100:200, 5, 5] ^= True
    write_dat(clip, spikes)
    os.utime(clip, ns=(status.st_atime_ns, status.st_mtime_ns))
    return spikes


def read_record(directory):
    return json.loads((directory / "zarr.json").read_text())["attributes"]["spikeline"]


def test_a_chunk_at_another_index_is_an_error(clip, out, spikes):
    run_pipeline(CHAIN_GRAPH, clip, out, chunk=60)
    shutil.copy(out / "clip/chain/image/c.1.0.0", out / "clip/chain/image/c.2.0.0")
    with pytest.raises(SpikelineError, match=r"c\.2\.0\.0 does not hold chunk 2 of this output"):
        read_output(out, "chain")
    assert len(spikeline.verify(out).problems) == 1
    run_pipeline(CHAIN_GRAPH, clip, out, verify=True)
    check_chain_output(out, spikes)


def test_a_new_record_over_old_chunks_is_an_error(clip, out, tmp_path):
    run_pipeline("tfp", clip, out, chunk=60)
    shutil.copytree(out, backup := tmp_path / "backup.zarr")
    run_pipeline("tfp", clip, out, chunk=60, set={"image.window": 5}, overwrite=True)
    shutil.copy(out / "clip/image/zarr.json", backup / "clip/image/zarr.json")
    with pytest.raises(SpikelineError, match="does not hold chunk"):
        read_output(backup, "image")
    assert len(spikeline.verify(backup).problems) == 5


def test_a_checkpoint_of_another_boundary_is_not_used(clip, out, spikes, monkeypatch, tmp_path):
    run_until_failure(monkeypatch, CHAIN_GRAPH, clip, tmp_path / "earlier", chunk=60, failing_readout=140)
    run_until_failure(monkeypatch, CHAIN_GRAPH, clip, out, chunk=60)
    shutil.copy(*(tmp_path / "earlier").glob(".spikeline/state/clip/*/*"), *out.glob(".spikeline/state/clip/*/*"))
    run_pipeline(CHAIN_GRAPH, clip, out)
    check_chain_output(out, spikes)


@pytest.mark.parametrize(
    ("path", "corrupt", "message"),
    [
        ("clip/spikes/spikes/c.0.0.0", flip_bit, "fails its checksum"),
        ("clip/spikes/spikes/c.0.0.0", lambda file: file.unlink(), "is missing"),
        ("clip/spikes/spikes/zarr.json", lambda file: flip_bit(file, b"333"), "disagrees with the commit record"),
        ("clip/spikes/readout/c.0", lambda file: shutil.copy(file.parents[1] / "time/c.0", file), "disagrees"),
        ("clip/spikes/zarr.json", lambda file: flip_bit(file, b"28,"), "not an intact commit record"),
        ("clip/spikes", lambda directory: (directory / "zarr.json").unlink(), "has lost its commit record"),
        ("clip/zarr.json", lambda file: file.unlink(), "is missing"),
        ("zarr.json", lambda file: file.write_text("{"), "is corrupt"),
    ],
)
def test_verify_needs_no_graph_or_source(clip, out, path, corrupt, message):
    spikeline.ingest(clip, out, size=FRAME_SIZE, rate=20000)
    clip.unlink()
    result = CliRunner().invoke(app, ["verify", str(out)])
    assert (result.exit_code, "intact (1 output" in result.output) == (0, True)
    corrupt(out / path)
    result = CliRunner().invoke(app, ["verify", str(out)])
    assert result.exit_code == 1
    assert result.output.startswith(f"{out / path} ")
    assert message in result.output


def test_run_with_verify_checks_an_ingested_input(clip, out):
    spikeline.ingest(clip, out, size=FRAME_SIZE)
    run_pipeline("tfp", out, out)
    flip_bit(out / "clip/spikes/spikes/c.0.0.0")
    with pytest.raises(SpikelineError, match="fails its checksum"):
        run_pipeline("tfp", out, out, verify=True)


@pytest.mark.parametrize("change", ["rewrite", "append", "rewrite with the same time"])
@pytest.mark.usefixtures("synchronous_commits")
def test_an_output_never_mixes_two_contents_of_its_source(clip, out, spikes, change):
    status, changes = clip.stat(), [change]

    def change_source(event):
        if isinstance(event, ProgressEvent) and event.done and changes:
            write_dat(clip, make_spikes(400) if changes.pop() == "append" else make_spikes(seed=1))
            if "same time" in change:
                os.utime(clip, ns=(status.st_atime_ns, status.st_mtime_ns))

    with pytest.raises(SpikelineError, match="changed during the run"):
        run_pipeline("tfp", clip, out, chunk=20, listener=change_source)
    with pytest.warns(UserWarning, match="unfinished"):
        committed = spikeline.open_run(out)["clip"]["image"]
    np.testing.assert_allclose(committed, compute_reference_tfp(spikes)[committed.readout // 20 - 1], atol=1e-5)


def test_outputs_of_different_sources_are_marked_and_not_combined(clip, out, tmp_path):
    run_pipeline("tfp", clip, out, save="spikes,image")
    run_pipeline("tfp", write_dat(clip, make_spikes(seed=1)), out, overwrite=True)
    with pytest.raises(SpikelineError, match="spikes and image come from different recorded data"):
        spikeline.export(out, "spikes,image", tmp_path / "both.gif")
    with pytest.warns(SupersededWarning):
        assert spikeline.open_run(out)["clip"]["spikes"].attrs["superseded"]
    assert not spikeline.open_run(out)["clip"]["image"].attrs["superseded"]
    assert CliRunner().invoke(app, ["inspect", str(out)]).output.count("superseded") == 1
    assert len(spikeline.export(out, "spikes", tmp_path / "spikes.npy").readouts) == 333


def test_outputs_of_a_copied_source_are_combined(clip, out, tmp_path):
    run_pipeline("tfp", clip, out, save="spikes,image")
    os.utime(clip, (1, 1))
    run_pipeline("tfp", clip, out, overwrite=True)
    assert len(spikeline.export(out, "spikes,image", tmp_path / "frames/").readouts) == 15


def test_a_recording_has_one_rate(clip, out):
    run_pipeline("tfp", clip, out, save="spikes,image", rate=20000)
    run_pipeline("tfp", clip, out, rate=40000)
    run_pipeline(CHAIN_GRAPH, clip, out)
    for name, array in spikeline.open_run(out)["clip"].items():
        np.testing.assert_array_equal(array.time, array.readout / 40000)
        np.testing.assert_array_equal(xr.open_zarr(out / "clip" / name).time, array.time)


def test_the_source_checksum_is_the_crc32_of_the_file(clip, out):
    spikeline.ingest(clip, out, size=FRAME_SIZE, chunk=50)
    assert read_record(out / "clip/spikes")["source_checksums"] == [[0, 333, zlib.crc32(clip.read_bytes())]]


def test_verify_compares_all_that_was_read(clip, out):
    run_pipeline(TWO_IMAGES, write_dat(clip, LONG_SPIKES), out, chunk=300)
    assert not run_pipeline(TWO_IMAGES, clip, out, verify=True).written
    spikes = write_unsampled_change(clip)
    assert not run_pipeline(TWO_IMAGES, clip, out).written
    with pytest.raises(SpikelineError, match="content has changed"):
        run_pipeline(TWO_IMAGES, clip, out, verify=True)
    run_pipeline(TWO_IMAGES, clip, out, save="slow", verify=True, overwrite=True)
    np.testing.assert_allclose(read_output(out, "slow"), compute_reference_tfp(spikes), atol=1e-5)
    with pytest.raises(SpikelineError, match="clip/tfp: the recording's content has changed"):
        run_pipeline(TWO_IMAGES, clip, out)


def test_missing_spike_chunk_does_not_read_as_zeros_in_xarray(clip, out, spikes):
    spikeline.ingest(clip, out, size=FRAME_SIZE, chunk=100)
    (out / "clip/spikes/spikes/c.1.0.0").unlink()
    assert (xr.open_zarr(out / "clip/spikes")["spikes"][100:200] == 255).all()
    with zarr.config.set({"array.read_missing_chunks": False}), pytest.raises(Exception, match="missing"):
        xr.open_zarr(out / "clip/spikes")["spikes"].load()


def test_other_readers_open_shards_of_several_chunks(clip, out, spikes, monkeypatch):
    monkeypatch.setattr("spikeline.storage.store.layout.ZARR_CHUNK_BYTES", 2100)
    run_pipeline("tfp", clip, out, chunk=120)
    array = zarr.open_array(out / "clip/image/image")
    assert (array.chunks[0], array.shards[0]) == (2, 6)
    np.testing.assert_allclose(xr.open_zarr(out / "clip/image")["image"], compute_reference_tfp(spikes), atol=1e-5)
    np.testing.assert_allclose(
        spikeline.open_run(out)["clip"]["image"][3:9], compute_reference_tfp(spikes)[3:9], atol=1e-5
    )


def test_an_unknown_format_extension_is_rejected(clip, out):
    run_pipeline("tfp", clip, out)
    document = json.loads((out / "clip/image/zarr.json").read_text())
    record = document["attributes"]["spikeline"]
    del record["checksum"]
    record["extensions"] = {"color": {}}
    record["checksum"] = hash_json(record)
    (out / "clip/image/zarr.json").write_text(json.dumps(document))
    with pytest.raises(SpikelineError, match="needs the format extension 'color'"):
        read_output(out, "image")


def test_a_store_opens_by_name_on_a_server_without_index_pages(clip, out, spikes):
    run_pipeline("tfp", clip, out)
    with serve_directory(out.parent) as server, warnings.catch_warnings(action="error", category=UserWarning):
        server.directory_status = 404
        np.testing.assert_allclose(
            read_output(f"{server.url}/{out.name}", "image"), compute_reference_tfp(spikes), atol=1e-5
        )


def test_a_chunk_of_zero_readouts_is_rejected(clip, out):
    with pytest.raises(SpikelineError, match="at least one read-out"):
        run_pipeline("tfp", clip, out, chunk=0)
