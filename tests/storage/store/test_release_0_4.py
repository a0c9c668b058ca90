"""Stores of 0.4.0 still open, resume and extend. That release wrote the archive, which is never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import spikeline
from spikeline.errors import StoreError
from spikeline.storage.store import layout
from tests.support.growth import check_finished_outputs, load_outputs
from tests.support.recordings import compute_reference_tfp, make_spikes, run_pipeline

SPIKES = make_spikes(400)


@pytest.fixture
def archive(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "support/release-0.4.0.tar.xz", tmp_path, filter="data")
    return tmp_path


def run_tfstp(archive, store_name):
    return run_pipeline("tfstp", archive / "clip.dat", archive / store_name, save="spikes,image")


def read_extensions(output_directory):
    return json.loads((output_directory / "zarr.json").read_text())["attributes"]["spikeline"]["extensions"]


def test_finished_store_opens_and_gives_a_plain_file_back(archive):
    store = archive / "whole.zarr"
    np.testing.assert_array_equal(load_outputs(store)["spikes"], SPIKES)
    np.testing.assert_allclose(load_outputs(store)["image"], compute_reference_tfp(SPIKES), atol=1e-5)
    assert spikeline.verify(store)
    spikeline.export(store, "spikes", archive / "restored.dat", recording="clip")
    assert (archive / "restored.dat").read_bytes() == (archive / "clip.dat").read_bytes()
    with pytest.raises(StoreError, match=r"that release 0\.5 or later has read"):
        spikeline.export(store, "spikes", archive / "restored-tail.dat", recording="tail")


@pytest.mark.parametrize("store_name", ["unfinished.zarr", "short.zarr"])
def test_output_is_continued_in_its_own_format(archive, store_name):
    run_tfstp(archive, "new.zarr")
    first_file = archive / store_name / "clip/spikes/spikes/c.0.0.0"
    inode = first_file.stat().st_ino
    run_tfstp(archive, store_name)
    check_finished_outputs(archive / store_name, load_outputs(archive / "new.zarr"))
    assert (first_file.stat().st_ino, read_extensions(first_file.parents[1])) == (inode, {})
    # Earlier releases refuse an output with an extension that they do not know.
    assert read_extensions(archive / "new.zarr/clip/spikes").keys() == {"codecs", "residuals"}


def test_output_that_an_extension_makes_long_is_merged(archive, monkeypatch):
    monkeypatch.setattr(layout, "MAX_UNMERGED_PARTS", 8)
    run_tfstp(archive, "short.zarr")
    directory = archive / "short.zarr/clip/spikes"
    assert read_extensions(directory).keys() == {"merging"}
    assert [file.name for file in directory.glob("spikes/*.0.0")] == ["0.0.0"]
    np.testing.assert_array_equal(zarr.open_array(directory / "spikes")[:], np.packbits(SPIKES, -1, bitorder="little"))
