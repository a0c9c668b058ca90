import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import spikeline
from spikeline.stages.runtime import threads
from tests.support.recording_files import encode_pcie_records, save_npz
from tests.support.recordings import FRAME_SIZE, make_spikes, run_pipeline, write_dat


def test_default_clips_are_the_inputs_of_the_images_of_a_run(clip, out):
    run_pipeline("tfp", clip, out)
    images = spikeline.open_run(out)["clip"]["image"].load()
    dataset = spikeline.ClipDataset(clip, size=FRAME_SIZE)
    assert [item["readout"] for item in dataset] == images.readout.values.tolist()
    for item in dataset:
        assert (item["spikes"].dtype, item["recording"]) == (torch.uint8, "clip")
        np.testing.assert_allclose(item["spikes"].float().mean(0), images.sel(readout=item["readout"]), atol=1e-4)
    assert repr(dataset) == "<spikeline ClipDataset: 15 clips of 41 read-outs from 1 recording>"


def test_length_stride_start_and_stop_select_the_clips(clip, spikes, tmp_path):
    inputs = [write_dat(tmp_path / "short.dat", spikes[:12]), clip]
    dataset = spikeline.ClipDataset(inputs, size=FRAME_SIZE, length=10, stride=30, start=5, stop="75ms", rate=1000)
    assert [(item["recording"], item["readout"]) for item in dataset] == [("clip", 10), ("clip", 40), ("clip", 70)]
    np.testing.assert_array_equal(dataset[-1]["spikes"], spikes[65:75])
    with pytest.raises(spikeline.InputError, match="no recording has a clip of 400"):
        spikeline.ClipDataset(clip, size=FRAME_SIZE, length=400)
    with pytest.raises(spikeline.ParameterError, match="`stride` must be a positive integer"):
        spikeline.ClipDataset(clip, stride=0)


def test_clips_that_overlap_lost_data_are_left_out(tmp_path):
    spikes = np.random.default_rng(0).integers(0, 2, (13, 1000, 1000), bool)
    data = bytes(encode_pcie_records(spikes))
    frame_bytes = len(data) // len(spikes)
    loss_offset = 5 * frame_bytes + 6400
    (path := tmp_path / "lossy.dat").write_bytes(data[:loss_offset] + data[loss_offset + 640 :])
    dataset = spikeline.ClipDataset(path, length=3, stride=2)
    assert [item["readout"] for item in dataset] == [1, 3, 7, 9, 11]
    np.testing.assert_array_equal(dataset[2]["spikes"], spikes[6:9])
    with pytest.raises(spikeline.RecordingGapError):
        spikeline.open_recording(path)[5].load()


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", [pytest.param("fork", marks=pytest.mark.forks), "spawn"])
def test_workers_read_every_format_after_the_parent_has_read(start_method, tmp_path, out, monkeypatch):
    monkeypatch.setattr(threads, "_thread_count", 2)  # so that the parent starts the kernels' thread pool
    spikes = {name: make_spikes(161, seed=seed) for seed, name in enumerate(["raw", "compressed", "ingested"])}
    spikeline.ingest(write_dat(tmp_path / "ingested.dat", spikes["ingested"]), out, size=FRAME_SIZE, executor="local")
    files = (
        write_dat(tmp_path / "raw.dat", spikes["raw"]),
        save_npz(tmp_path / "compressed.npz", spikes=spikes["compressed"]),
    )
    dataset = spikeline.ClipDataset([*files, out], size=FRAME_SIZE)
    assert [dataset[index]["recording"] for index in (0, 7, 14)] == list(spikes)
    worker_count = 2 if start_method == "fork" else 1  # a spawned worker takes seconds to import torch
    loader = DataLoader(dataset, 4, num_workers=worker_count, multiprocessing_context=start_method, timeout=120)
    items = [item for batch in loader for item in zip(*batch.values(), strict=True)]
    assert len(items) == 21
    for actual, name, readout in items:
        np.testing.assert_array_equal(actual, spikes[name][readout - 20 : readout + 21])
