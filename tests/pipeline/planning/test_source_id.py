"""Outputs are combined exactly when they show the same recorded data."""

import os
import shutil

import numpy as np
import pytest
import zarr

import spikeline
from spikeline import SpikelineError
from tests.support.recordings import FRAME_SIZE, make_spikes, read_output, run_pipeline, write_dat
from tests.support.toy_graphs import flip_bit, simulate_recording
from tests.support.toy_stages import build_graph

OTHER_GRAPH = build_graph(["tfp"])


def list_superseded(store):
    return [note.split()[0].rpartition("/")[2] for note in spikeline.verify(store).notes if "superseded" in note]


def test_outputs_of_another_layout_are_not_combined(clip, out):
    run_pipeline("tfp", clip, out)
    run_pipeline(OTHER_GRAPH, clip, out, flip=False)
    assert list_superseded(out) == ["image"]


def test_archives_that_differ_outside_the_sampled_bytes_are_not_combined(clip, out, tmp_path):
    spikes = make_spikes(2000)
    spikeline.ingest(write_dat(clip, spikes), tmp_path / "first", size=FRAME_SIZE)
    spikes[100:200, 3, 4] ^= True
    spikeline.ingest(write_dat(clip, spikes), tmp_path / "second", size=FRAME_SIZE)
    run_pipeline("tfp", tmp_path / "first", out)
    run_pipeline(OTHER_GRAPH, tmp_path / "second", out)
    assert list_superseded(out) == ["image"]


def test_outputs_of_an_archive_and_of_its_file_are_combined(clip, out, tmp_path):
    spikeline.ingest(clip, tmp_path / "archive", size=FRAME_SIZE)
    run_pipeline("tfp", tmp_path / "archive", out)
    os.utime(clip, (1, 1))
    run_pipeline(OTHER_GRAPH, clip, out, verify=True)
    assert list_superseded(out) == []


def test_a_restored_source_reuses_and_repairs_its_ingested_spikes(clip, out, spikes):
    run_pipeline("tfp", clip, out, save="spikes,image", chunk=100)
    os.utime(clip, (1, 1))
    assert run_pipeline("tfp", clip, out, save="spikes,image", overwrite=True).reused == {"clip": {"spikes": 333}}
    flip_bit(out / "clip/spikes/spikes/c.1.0.0")
    spikeline.ingest(clip, out, size=FRAME_SIZE, verify=True)
    np.testing.assert_array_equal(read_output(out, "spikes"), spikes)


def test_a_stored_rate_overrides_that_of_the_archive(clip, out, tmp_path):
    spikeline.ingest(clip, tmp_path / "archive", size=FRAME_SIZE, rate=20000)
    run_pipeline("tfp", tmp_path / "archive", out, rate=40000)
    run_pipeline("tfp", tmp_path / "archive", out)
    assert spikeline.open_run(out)["clip"]["image"].time.values[0] == 20 / 40000


def test_a_superseded_output_does_not_block_a_moved_source(clip, out, tmp_path):
    run_pipeline("tfp", clip, out)
    run_pipeline(OTHER_GRAPH, write_dat(clip, make_spikes(seed=1)), out)
    (tmp_path / "moved").mkdir()
    moved = shutil.move(clip, tmp_path / "moved")
    assert run_pipeline(OTHER_GRAPH, moved, out).reused == {"clip": {"tfp": 15}}


def test_simulate_does_not_write_into_a_real_recording(clip, out):
    run_pipeline("tfp", clip, out)
    with pytest.raises(SpikelineError, match="holds outputs of"):
        simulate_recording("--out", out, "--name", "clip", "--overwrite")


def test_a_users_zarr_group_is_not_taken_for_an_output(clip, out, tmp_path):
    run_pipeline("tfp", clip, out)
    zarr.create_group(out / "clip/mask")
    report = spikeline.verify(out)
    assert (report.problems, len(report.notes), list(dict(spikeline.open_run(out)["clip"]))) == ([], 1, ["image"])
    assert len(spikeline.export(out, "image", tmp_path / "image.npy").readouts) == 15
    assert "did not write" in str(spikeline.inspect(out))
