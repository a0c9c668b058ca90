"""Files from 0.2.0 still open. That release wrote the archive, which is never regenerated."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import spikeline
from spikeline import SpikelineError
from spikeline.learning.training.config import load_config
from spikeline.learning.training.launch import train
from spikeline.pipeline.graph.loader import list_built_in_graphs
from spikeline.pipeline.graph.validation import load_graph
from spikeline.stages.plugins.source_hash import get_code_identity
from spikeline.stages.registry import BUILT_IN_STAGES, find_stage
from spikeline.storage.store.xarray_reader import UnfinishedWarning
from tests.support.recordings import compute_reference_tfp, make_spikes, read_output, run_pipeline, snapshot_store_files

SPIKES = make_spikes(200)
SPLICE_GRAPH = {
    "stages": {
        "spikes": {"type": "decode"},
        "short": {"type": "tfp", "inputs": {"spikes": "spikes"}, "params": {"window": 5}},
        "long": {"type": "tfp", "inputs": {"spikes": "spikes"}},
        "spliced": {"type": "splice", "inputs": {"first": "short", "rest": "long"}},
    },
    "save": ["spliced"],
}
TRAINING_OVERRIDES = [
    "precision=float32",
    "validate_every=0",
    "steps=3",
    "options={batch: 2, size: 16, clips: 2, validation_scenes: 1, validation_size: 16, validation_clips: 2}",
    "networks.flow.settings={width: 8}",
]


@pytest.fixture
def archive(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "support/release-0.2.0.tar.xz", tmp_path, filter="data")
    return tmp_path


def assert_stored_values_unchanged(archive, excluded=()):
    with np.load(archive / "expected.npz") as expected, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnfinishedWarning)
        assert len(expected) == 10
        for key in expected:
            store, recording, name = key.split("/")
            if name not in excluded:
                np.testing.assert_array_equal(read_output(archive / store, name, recording), expected[key])


def test_every_output_opens_and_verifies(archive):
    assert_stored_values_unchanged(archive)
    report = spikeline.verify(archive / "store.zarr")
    assert (report.problems, report.output_count, len(report.notes)) == ([], 6, 2)
    assert spikeline.verify(archive / "simulated.zarr")


def test_finished_outputs_are_reused(archive):
    store = archive / "store.zarr"
    before = snapshot_store_files(store)
    assert run_pipeline("tfp", archive / "clip.dat", store, save="spikes,image").reused == {
        "clip": {"spikes": 200, "image": 8}
    }
    calibrated = {"extends": "tfp", "stages": {"calibrated": SPLICE_GRAPH["stages"]["long"]}, "save": ["calibrated"]}
    report = run_pipeline(calibrated, archive / "clip.dat", store, sensor=archive / "sensor.safetensors")
    assert report.reused == {"clip": {"calibrated": 8}}
    assert snapshot_store_files(store) == before


def test_unfinished_output_resumes_from_its_checkpoint(archive):
    store, events = archive / "store.zarr", []
    run_pipeline(SPLICE_GRAPH, archive / "clip.dat", store, listener=events.append)
    assert events[0].text == "resuming clip/spliced: 1 of 8 are done"
    expected = np.concatenate([compute_reference_tfp(SPIKES, 5)[:1], compute_reference_tfp(SPIKES)[1:]])
    np.testing.assert_allclose(read_output(store, "spliced"), expected, atol=1e-5)
    np.testing.assert_allclose(xr.open_zarr(store / "clip/spliced")["image"], expected, atol=1e-5)
    assert spikeline.verify(store)


def test_run_adds_an_output_from_the_stored_spikes(archive):
    store = archive / "store.zarr"
    run_pipeline(SPLICE_GRAPH, store, store, save="short")
    np.testing.assert_allclose(read_output(store, "short"), compute_reference_tfp(SPIKES, 5), atol=1e-5)
    assert len(spikeline.export(store, "spikes,image,short", archive / "frames/").readouts) == 8
    assert_stored_values_unchanged(archive)


def test_ingested_spikes_and_ground_truth_are_protected(archive):
    with pytest.raises(SpikelineError, match="holds ingested spikes"):
        spikeline.ingest(archive / "clip.dat", archive / "store.zarr", size=(28, 18), stop=100, overwrite=True)
    assert_stored_values_unchanged(archive)


def test_sensor_profile_gives_the_same_images(archive):
    run_pipeline("tfp", archive / "clip.dat", archive / "new.zarr", sensor=archive / "sensor.safetensors")
    np.testing.assert_array_equal(
        read_output(archive / "new.zarr", "image"), read_output(archive / "store.zarr", "calibrated")
    )


def test_weights_give_the_same_flow_away_from_the_ends(archive):
    weights = {"flow.weights": archive / "training/flow.safetensors"}
    run_pipeline("flow-network", archive / "clip.dat", archive / "new.zarr", set=weights, precision="float32")
    actual, expected = read_output(archive / "new.zarr", "flow"), read_output(archive / "store.zarr", "flow")
    assert np.abs(actual - expected)[3:6].mean() < 0.05 * np.abs(expected[3:6]).mean()


def test_training_resumes_from_its_checkpoint(archive, capsys):
    config = load_config("ssmt-flow-small", TRAINING_OVERRIDES)
    before = (archive / "training/flow.safetensors").read_bytes()
    train(config, archive / "training", data=str(archive / "photos"), device="cpu", thread_count=1, stop=2)
    output = "".join(capsys.readouterr())
    assert "step 2/3" in output
    assert "step 1/3" not in output
    assert (archive / "training/flow.safetensors").read_bytes() != before


def test_stored_names_of_built_in_stages_are_unchanged():
    expected = "Decode Interval Crop Bin ClipModule TFP TFI TFSTP MAF Initial Flow Transfer Merge Splice Saliency"
    assert {get_code_identity(find_stage(name, Path())) for name in BUILT_IN_STAGES} >= set(expected.split())


def test_stored_parameter_names_of_built_in_stages_are_unchanged():
    actual = {
        node.type: sorted(node.stage.identity())
        for name in list_built_in_graphs()
        for node in load_graph(name).nodes.values()
        if node.type != "accurate_saliency"  # its identity downloads the backbone
    }
    expected = {
        "decode": [],
        "interval": [],
        "tfp": ["window"],
        "tfi": [],
        "tfstp": [],
        "maf": [],
        "learned_merge": ["precision", "weights"],
        "fast": ["precision", "weights"],
        "initial": ["precision", "weights"],
        "saliency": ["precision", "weights"],
        "transfer": ["backward", "precision", "weights"],
        "flow": ["backward", "iterations", "precision", "weights"],
    }
    assert {name: actual[name] for name in expected} == expected


def test_verifying_a_run_keeps_the_format_and_says_what_it_cannot_check(archive):
    store, events = archive / "store.zarr", []
    run_pipeline("tfp", archive / "clip.dat", store, verify=True, listener=events.append)
    assert "records no checksums of the source" in events[0].text
    assert '"format": 1' in (store / "zarr.json").read_text()
    run_pipeline(SPLICE_GRAPH, archive / "clip.dat", store, save="short")
    assert '"format": 2' in (store / "zarr.json").read_text()
