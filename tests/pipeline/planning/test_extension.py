"""An output that is extended equals the run on the longer recording, and only its last items are computed again."""

import errno
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import spikeline
from spikeline import IMAGE, SpikelineError, Stage, StaleOutputError
from spikeline.storage.filesystem import atomic_write
from tests.support.growth import (
    CONTEXT_GRAPH,
    FRAME_BYTES,
    INTERVAL_GRAPH,
    append_bytes,
    check_finished_outputs,
    load_outputs,
)
from tests.support.recordings import (
    FRAME_SIZE,
    integrate_and_fire,
    make_spikes,
    read_output,
    run_pipeline,
    snapshot_store_files,
    write_dat,
)
from tests.support.toy_graphs import BIDIRECTIONAL_GRAPH, CHAIN_GRAPH, check_chain_output, flip_bit
from tests.support.toy_stages import build_graph

pytestmark = pytest.mark.usefixtures("skip_fsync")


class LastImage(Stage):
    inputs = {"image": IMAGE}
    output = IMAGE

    def series(self, inputs):
        return replace(inputs["image"], readouts=inputs["image"].readouts[-1:])

    def run(self, readouts, image):
        return image


def check_equals_fresh_run(graph, clip, out, **options):
    fresh = out.with_name("fresh.zarr")
    run_pipeline(graph, clip, fresh, **options)
    check_finished_outputs(out, load_outputs(fresh))
    assert not run_pipeline(graph, clip, out, **options).written
    shutil.rmtree(fresh)


@pytest.mark.parametrize(
    ("graph", "options", "lengths"),
    [
        (CONTEXT_GRAPH, {"chunk": 120}, (90, 241, 250, 500)),
        (CONTEXT_GRAPH, {"chunk": 60, "start": 33}, (301, 500)),
        (CONTEXT_GRAPH, {}, (200, 500)),
        (INTERVAL_GRAPH, {"chunk": 400}, (1500, 2300)),
        (BIDIRECTIONAL_GRAPH, {"chunk": 120}, (300, 500)),
        (CHAIN_GRAPH, {"segments": 2, "chunk": 320}, (1400, 2200)),
        (CHAIN_GRAPH, {"stride": 8, "chunk": 80}, (305, 500)),
        (CHAIN_GRAPH, {"stride": 40, "chunk": 80, "crop": (3, 2, 9, 7)}, (315, 500)),
        (build_graph(["wide"], wide=("take_neighbor_maxima", "tfp")), {"stride": 7, "chunk": 70}, (305, 400)),
    ],
)
def test_extended_run_equals_the_run_on_the_longer_recording(tmp_path, out, graph, options, lengths):
    # The dim columns fire so rarely that their intervals depend on all of the context.
    spikes = integrate_and_fire(np.broadcast_to(np.geomspace(0.001, 0.5, 28), (lengths[-1], 18, 28)))
    clip, options = tmp_path / "clip.dat", options | {"insist": True}
    for length in lengths[:-1]:
        run_pipeline(graph, write_dat(clip, spikes[:length]), out, **options)
    run_pipeline(graph, write_dat(clip, spikes), out, **options, stop=lengths[-1] - 50)
    run_pipeline(graph, clip, out, **options)
    check_equals_fresh_run(graph, clip, out, **options)


def test_extension_restores_the_state_and_keeps_the_final_shards(clip, out, spikes, calls):
    run_pipeline(CHAIN_GRAPH, write_dat(clip, spikes[:210]), out, chunk=60, rate=20000)
    before, _, events = snapshot_store_files(out / "clip/chain/image"), calls(), []
    assert "extend, 6 to go" in run_pipeline(CHAIN_GRAPH, write_dat(clip, spikes), out, dry_run=True).plan
    run_pipeline(CHAIN_GRAPH, clip, out, listener=events.append)
    assert events[0].text == "extending clip/chain: 9 of 15 are done"
    assert [first for name, first, _ in calls() if name == "chain"] == [140, 200, 260]
    after = snapshot_store_files(out / "clip/chain/image")
    assert [name for name in sorted(before) if before[name] == after[name]] == ["c.0.0.0", "c.1.0.0", "c.2.0.0"]
    assert len(list(out.glob(".spikeline/state/clip/*/*"))) == 1
    check_chain_output(out, spikes)
    np.testing.assert_array_equal(xr.open_zarr(out / "clip/chain").time, np.arange(20, 301, 20) / 20000)


@pytest.mark.parametrize("chunk", [None, 40])
def test_full_ingest_continues_a_trial_and_its_outputs_are_extended(clip, out, spikes, tmp_path, calls, chunk):
    archive = tmp_path / "archive"
    spikeline.ingest(clip, archive, size=FRAME_SIZE, stop=150, chunk=chunk)
    run_pipeline(CHAIN_GRAPH, archive, out, chunk=40)
    spikeline.ingest(clip, archive, size=FRAME_SIZE)
    np.testing.assert_array_equal(read_output(archive, "spikes"), spikes)
    calls()
    run_pipeline(CHAIN_GRAPH, archive, out)
    assert min(first for _, first, _ in calls()) == 100
    check_chain_output(out, spikes)


def test_outputs_of_an_archive_are_not_extended_from_other_spikes_of_the_same_file(clip, out, tmp_path):
    spikeline.ingest(clip, tmp_path / "first", size=FRAME_SIZE, stop=150)
    run_pipeline("tfp", tmp_path / "first", out)
    spikeline.ingest(clip, tmp_path / "second", size=FRAME_SIZE, flip=False)
    with pytest.raises(StaleOutputError):
        run_pipeline("tfp", tmp_path / "second", out)


@pytest.mark.parametrize("save", ["chain", "slow"], ids=["direct", "through a stored input"])
def test_one_changed_bit_in_the_old_part_prevents_the_extension(clip, out, save):
    spikes = make_spikes(2500)
    run_pipeline(CHAIN_GRAPH, write_dat(clip, spikes[:2000]), out, save=save, chunk=500)
    run_pipeline(CHAIN_GRAPH, clip, out, chunk=500)
    shutil.rmtree(out / "clip/slow", ignore_errors=True)
    before = snapshot_store_files(out)
    spikes[150, 3, 4] ^= True  # between the sampled bytes
    with pytest.raises(StaleOutputError, match="longer, but its earlier frames have changed"):
        run_pipeline(CHAIN_GRAPH, write_dat(clip, spikes), out)
    assert snapshot_store_files(out) == before
    spikes[150, 3, 4] ^= True
    run_pipeline(CHAIN_GRAPH, write_dat(clip, spikes), out)
    check_chain_output(out, spikes)


@pytest.mark.parametrize(
    ("first_graph", "graph", "options"),
    [
        ("tfp", "tfp", {"set": {"image.window": 11}}),
        ("tfp", "tfp", {"start": 20}),
        ("tfp", "tfp", {"stop": 100}),
        ("tfp", "tfp", {"flip": False}),
        ("tfp", "tfp", {"stride": 10}),
        (
            build_graph(["b"], a=("Chain", "tfp"), b=("larger", {"first": "tfp", "second": "a"})),
            build_graph(["b"], a=("Chain", "tfp"), b=("larger", {"first": "a", "second": "a"})),
            {},
        ),
        2 * ({"extends": "tfp", "stages": {"z": {"type": LastImage, "inputs": {"image": "image"}}}, "save": ["z"]},)
        + ({},),
    ],
)
def test_an_output_that_is_not_a_prefix_is_out_of_date(clip, out, spikes, first_graph, graph, options):
    run_pipeline(first_graph, write_dat(clip, spikes[:200]), out, chunk=40)
    with pytest.raises(StaleOutputError):
        run_pipeline(graph, write_dat(clip, spikes), out, **options)


def test_other_outputs_of_the_shorter_file_are_not_superseded(clip, out, spikes):
    run_pipeline(CHAIN_GRAPH, write_dat(clip, spikes[:200]), out, save="tfp,chain")
    run_pipeline(CHAIN_GRAPH, write_dat(clip, spikes), out)
    assert (len(read_output(out, "tfp")), spikeline.verify(out).notes) == (8, [])


def test_a_few_more_bytes_change_only_the_record(clip, out, spikes):
    run_pipeline("tfp", clip, out, chunk=100)
    append_bytes(clip, bytes(FRAME_BYTES + 5))
    assert run_pipeline("tfp", clip, out).reused == {"clip": {"image": 15}}
    check_equals_fresh_run("tfp", clip, out)


def test_a_directory_of_arrays_that_gains_a_part_is_extended(tmp_path, out, spikes):
    (directory := tmp_path / "clip").mkdir()
    for index, part in enumerate(np.array_split(spikes, 2)):
        np.save(directory / f"{index}.npy", part)
        run_pipeline(CHAIN_GRAPH, directory, out, join=True, chunk=40, layout="thw")
    check_chain_output(out, spikes)


def test_extension_with_verify_repairs_the_old_part_and_ignores_a_corrupt_checkpoint(clip, out, spikes):
    run_pipeline(CHAIN_GRAPH, clip, out, chunk=60, stop=230)
    for file in (out / "clip/chain/image/c.1.0.0", *out.glob(".spikeline/state/clip/*/*")):
        flip_bit(file)
    run_pipeline(CHAIN_GRAPH, clip, out, verify=True)
    check_chain_output(out, spikes)


def test_extension_survives_a_failure_at_any_write(clip, out, spikes, tmp_path, monkeypatch):
    run_pipeline(CONTEXT_GRAPH, write_dat(clip, spikes[:250]), tmp_path / "short", chunk=120)
    run_pipeline(CONTEXT_GRAPH, write_dat(clip, spikes), tmp_path / "fresh")
    expected, write = load_outputs(tmp_path / "fresh"), atomic_write.open_atomic
    for write_count in range(0, 100, 7):
        remaining_writes = iter(range(write_count))

        def open_or_fail(path, remaining_writes=remaining_writes):
            if next(remaining_writes, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(path)

        store = shutil.copytree(tmp_path / "short", tmp_path / str(write_count))
        with monkeypatch.context() as patch:
            patch.setattr(atomic_write, "open_atomic", open_or_fail)
            try:
                run_pipeline(CONTEXT_GRAPH, clip, store)
                break
            except SpikelineError:
                assert len(load_outputs(store)["spikes"]) >= 250
        run_pipeline(CONTEXT_GRAPH, clip, store)
        check_finished_outputs(store, expected)
    assert 20 < write_count < 95
