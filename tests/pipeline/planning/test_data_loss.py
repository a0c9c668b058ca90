"""`overwrite` replaces only what can be computed again."""

import json
import shutil

import numpy as np
import pytest
import zarr

import spikeline
from spikeline import SpikelineError
from tests.support.recordings import FRAME_SIZE, make_spikes, read_output, run_pipeline, snapshot_store_files, write_dat
from tests.support.toy_graphs import simulate_recording
from tests.support.toy_stages import build_graph


def test_simulate_replaces_only_the_file_that_it_simulated(tmp_path):
    take = tmp_path / "take.dat"
    simulate_recording("--out", take)
    first = take.read_bytes()
    simulate_recording("--out", take, "--seed", 1, "--overwrite")
    assert take.read_bytes() != first
    camera_bytes = write_dat(take, make_spikes(61, (32, 16))).read_bytes()
    assert len(camera_bytes) == len(first)
    with pytest.raises(SpikelineError, match="with its checksum, so it is kept"):
        simulate_recording("--out", take, "--overwrite")
    assert take.read_bytes() == camera_bytes


@pytest.mark.parametrize("overwrite", [False, True])
def test_ingested_spikes_survive_another_take_of_the_same_name(clip, out, spikes, overwrite):
    spikeline.ingest(clip, out, size=FRAME_SIZE)
    write_dat(clip, make_spikes(seed=1))
    with pytest.raises(SpikelineError, match=r"holds ingested spikes.*another name") as caught:
        spikeline.ingest(clip, out, size=FRAME_SIZE, overwrite=overwrite)
    assert "--overwrite" not in str(caught.value)
    np.testing.assert_array_equal(read_output(out, "spikes"), spikes)


def test_ingested_spikes_are_not_shortened(clip, out):
    spikeline.ingest(clip, out, size=FRAME_SIZE)
    before = snapshot_store_files(out)
    with pytest.raises(SpikelineError, match="holds ingested spikes"):
        run_pipeline("tfp", clip, out, save="spikes,image", stop=200, overwrite=True)
    assert snapshot_store_files(out) == before


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_text("{")])
def test_spikes_without_a_readable_record_are_kept(clip, out, damage):
    spikeline.ingest(clip, out, size=FRAME_SIZE)
    damage(out / "clip/spikes/zarr.json")
    before = snapshot_store_files(out)
    with pytest.raises(SpikelineError, match="may be the only copy"):
        spikeline.ingest(write_dat(clip, make_spikes(seed=1)), out, size=FRAME_SIZE, overwrite=True, verify=True)
    assert snapshot_store_files(out) == before


def test_cropped_spikes_are_replaced_only_while_their_source_is_unchanged(clip, out, spikes):
    def crop(width):
        run_pipeline(
            build_graph(["part"], part=("crop", {"spikes": "spikes"}, {"width": width, "height": 8})),
            clip,
            out,
            overwrite=True,
        )

    crop(8)
    crop(16)
    write_dat(clip, make_spikes(seed=1))
    with pytest.raises(SpikelineError, match="spikes of other recorded data"):
        crop(16)
    np.testing.assert_array_equal(read_output(out, "part"), spikes[:, :8, :16])


def test_ground_truth_is_not_replaced_by_a_stage_of_its_name(out):
    simulate_recording("--out", out)
    before = snapshot_store_files(out)
    stages = {"spikes": {"type": "decode"}, "true_image": {"type": "tfp", "inputs": {"spikes": "spikes"}}}
    with pytest.raises(SpikelineError, match="holds ground truth"):
        spikeline.run({"stages": stages, "save": ["true_image"]}, out, out, overwrite=True)
    assert snapshot_store_files(out) == before


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32])
def test_export_replaces_no_recording(tmp_path, out, spikes, dtype):
    (tmp_path / "parts").mkdir()
    for index, part in enumerate(np.array_split(spikes, 2)):
        np.save(tmp_path / f"parts/{index}.npy", part.astype(dtype))
    shutil.copy(tmp_path / "parts/1.npy", tmp_path / "unrelated.npy")
    run_pipeline("tfp", tmp_path / "parts", out, join=True)
    before = snapshot_store_files(tmp_path)
    for name in ("parts/1.npy", "parts/2.npy", "unrelated.npy"):
        with pytest.raises(SpikelineError, match="recording"):
            spikeline.export(out, "image", tmp_path / name, overwrite=True)
    assert snapshot_store_files(tmp_path) == before


def test_a_users_own_zarr_group_is_not_replaced(clip, out):
    run_pipeline("tfp", clip, out, save="spikes")
    zarr.create_group(out / "clip/image").create_array("image", data=np.arange(5))
    before = snapshot_store_files(out)
    with pytest.raises(SpikelineError, match="spikeline did not write"):
        run_pipeline("tfp", clip, out, overwrite=True, verify=True)
    assert snapshot_store_files(out) == before


def test_user_attributes_survive_a_run(clip, out):
    run_pipeline("tfp", clip, out)
    for path in ("", "clip", "clip/image", "clip/image/image"):
        zarr.open(out / path, mode="r+").attrs["note"] = f"on {path}"
    run_pipeline("tfp", clip, out, rate=20000)
    assert zarr.open_array(out / "clip/image/image").attrs["note"] == "on clip/image/image"
    run_pipeline("tfi", clip, out, overwrite=True)
    for path in ("", "clip", "clip/image"):
        assert json.loads((out / path / "zarr.json").read_text())["attributes"]["note"] == f"on {path}"
