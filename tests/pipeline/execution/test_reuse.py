"""Resuming, reuse and repair."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import spikeline
from spikeline import SpikelineError
from spikeline.storage.filesystem import atomic_write, location, locks
from spikeline.storage.store.xarray_reader import UnfinishedWarning
from tests.support.recordings import (
    FRAME_SIZE,
    compute_reference_tfp,
    make_spikes,
    read_output,
    run_command,
    run_pipeline,
    snapshot_store_files,
    write_dat,
)
from tests.support.toy_graphs import (
    BIDIRECTIONAL_GRAPH,
    CHAIN_GRAPH,
    check_bidirectional_outputs,
    check_chain_output,
    flip_bit,
    patch_worker_count,
    quantize_images,
    run_until_failure,
)
from tests.support.toy_stages import build_graph, compute_reference_chain


def test_run_resumes_from_last_commit_with_recorded_chunk_size(clip, out, spikes, calls, monkeypatch):
    run_until_failure(monkeypatch, CHAIN_GRAPH, clip, out, chunk=60)
    with pytest.warns(UnfinishedWarning, match="9 of 15"):
        part = spikeline.open_run(out)["clip"]["chain"]
    assert (part.readout.values[-1], part.attrs["complete"]) == (180, 0)
    assert "resume, 6 to go" in run_pipeline(CHAIN_GRAPH, clip, out, dry_run=True).plan
    calls()
    events = []
    run_pipeline(CHAIN_GRAPH, clip, out, chunk=500, listener=events.append)
    assert events[0].text == "resuming clip/chain: 9 of 15 are done"
    assert [call for call in calls() if call[0] == "chain"] == [("chain", 200, 240), ("chain", 260, 300)]
    check_chain_output(out, spikes)
    assert [file.name for file in out.glob(".spikeline/state/clip/*/*")] == ["240"]  # for an extension


def test_corrupt_checkpoint_is_not_used(clip, out, spikes, monkeypatch):
    run_until_failure(monkeypatch, CHAIN_GRAPH, clip, out, chunk=60)
    (checkpoint,) = out.glob(".spikeline/state/clip/*/*")
    flip_bit(checkpoint)
    run_pipeline(CHAIN_GRAPH, clip, out)
    check_chain_output(out, spikes)


def test_resumed_run_keeps_recorded_hardware_parameters(clip, out, monkeypatch):
    document = build_graph(["chain"], level=("DeviceDependentStage", {"spikes": "spikes"}), chain=("Chain", "level"))
    monkeypatch.setenv("TOY_LEVEL", "0.25")
    run_until_failure(monkeypatch, document, clip, out, chunk=60)
    monkeypatch.setenv("TOY_LEVEL", "0.75")
    run_pipeline(document, clip, out)
    np.testing.assert_array_equal(
        quantize_images(read_output(out, "chain"))[:, 0, 0], compute_reference_chain(quantize_images(np.full(15, 0.25)))
    )


@pytest.mark.parametrize("workers", [1, 3])
def test_run_resumes_after_full_disk_at_any_write(tmp_path, monkeypatch, workers):
    spikes = make_spikes(260)
    clip, write = write_dat(tmp_path / "clip.dat", spikes), atomic_write.open_atomic
    patch_worker_count(monkeypatch, workers)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for write_count in range(workers % 3, 200, 3):
        remaining_writes = iter(range(write_count))

        def open_or_fail(path, remaining_writes=remaining_writes):
            if next(remaining_writes, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(path)

        out = tmp_path / str(write_count)
        with monkeypatch.context() as patch:
            patch.setattr(atomic_write, "open_atomic", open_or_fail)
            try:
                run_pipeline(BIDIRECTIONAL_GRAPH, clip, out, chunk=60)
                break
            except SpikelineError as error:
                message = str(error)
        assert "No space left" in message
        run_pipeline(BIDIRECTIONAL_GRAPH, clip, out, chunk=60)
        check_bidirectional_outputs(out, spikes)
    assert 40 < write_count < 190


def test_data_then_state_then_record_each_synced_before_its_rename(clip, out, monkeypatch):
    events, fsync, rename = [], os.fsync, Path.replace

    def record_fsync(descriptor):
        fsync(descriptor)
        events.append(("sync", os.fstat(descriptor).st_ino))

    def record_rename(path, target):
        assert ("sync", path.stat().st_ino) in events
        committed = None
        if target == out / "clip/chain/zarr.json":
            committed = json.loads(path.read_text())["attributes"]["spikeline"]["committed"]
        rename(path, target)
        events.append((target.name, committed))

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(Path, "replace", record_rename)
    run_pipeline(CHAIN_GRAPH, clip, out, chunk=100)
    first_commit = next(
        i for i, (name, spans) in enumerate(events) if name == "zarr.json" and spans and not spans[0][0]
    )
    data, state = events.index(("c.0.0.0", None)), events.index(("100", None))
    assert data < events.index(("sync", (out / "clip/chain/image").stat().st_ino), data) < state < first_commit


def test_a_repeated_run_computes_and_writes_nothing(clip, out, calls):
    run_pipeline(CHAIN_GRAPH, clip, out)
    before, _ = snapshot_store_files(out), calls()
    for options in ({}, {"overwrite": True}, {"chunk": 20}, {"executor": "ray"}):
        assert run_pipeline(CHAIN_GRAPH, clip, out, **options).reused == {"clip": {"chain": 15}}
    assert (snapshot_store_files(out), calls()) == (before, [])


def test_stored_input_is_read_and_not_rewritten(clip, out, spikes, calls):
    run_pipeline(CHAIN_GRAPH, clip, out, save="slow", chunk=140)
    before, _ = snapshot_store_files(out / "clip/slow"), calls()
    report = run_pipeline(CHAIN_GRAPH, clip, out, save="slow,chain", chunk=60)
    assert (report.reused, report.written) == ({"clip": {"slow": 15}}, {"clip": {"chain": 15}})
    assert {name for name, *_ in calls()} == {"chain"}
    assert snapshot_store_files(out / "clip/slow") == before
    check_chain_output(out, spikes)


def test_overwrite_replaces_only_stale_outputs(clip, out, spikes, calls):
    run_pipeline(CHAIN_GRAPH, clip, out, save="slow,chain", chunk=20)
    (out / "clip/chain/notes.txt").write_text("mine")
    before, changed = snapshot_store_files(out), {"set": {"chain.backward": True}, "save": "slow,chain"}
    with pytest.raises(SpikelineError, match=r"clip/chain: chain\.backward was False, is True\ngive `overwrite=True`"):
        run_pipeline(CHAIN_GRAPH, clip, out, **changed)
    assert "chain: replace" in run_pipeline(CHAIN_GRAPH, clip, out, **changed, overwrite=True, dry_run=True).plan
    assert snapshot_store_files(out) == before
    assert run_pipeline(CHAIN_GRAPH, clip, out, **changed, overwrite=True).written == {"clip": {"chain": 15}}
    np.testing.assert_array_equal(
        quantize_images(read_output(out, "chain")),
        compute_reference_chain(quantize_images(compute_reference_tfp(spikes)), backward=True),
    )
    assert len(list(out.glob("clip/chain/image/c.*"))) == 1
    assert (out / "clip/chain/notes.txt").read_text() == "mine"


def test_a_changed_source_is_out_of_date(clip, out):
    run_pipeline("tfp", clip, out)
    with pytest.raises(SpikelineError, match=r"source\.start was 0, is 20"):
        run_pipeline("tfp", clip, out, start=20)
    status = clip.stat()
    write_dat(clip, make_spikes(seed=1))
    os.utime(clip, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(SpikelineError, match=r"source\.content was"):
        run_pipeline("tfp", clip, out)


@pytest.mark.usefixtures("synchronous_commits")
def test_a_source_that_changes_during_the_run_fails_it(clip, out):
    with pytest.raises(SpikelineError, match=r"changed during the run.*follow=True"):
        run_pipeline("tfp", clip, out, chunk=20, listener=lambda _: os.utime(clip, (1, 1)))


def test_a_rate_given_later_is_attached_without_computing(clip, out, calls):
    run_pipeline(CHAIN_GRAPH, clip, out)
    calls()
    run_pipeline(CHAIN_GRAPH, clip, out, rate=40000)
    assert (spikeline.open_run(out)["clip"]["chain"].time.values[0], calls()) == (20 / 40000, [])


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("clip/chain/image/c.2.0.0", flip_bit),
        ("clip/chain/image/c.2.0.0", Path.unlink),
        ("clip/chain/image/c.4.0.0", lambda file: file.write_bytes(b"")),
        ("clip/chain/zarr.json", lambda file: flip_bit(file, b"28,")),
        ("zarr.json", lambda file: flip_bit(file, b"{")),
    ],
)
def test_corrupt_file_is_named_and_repaired(clip, out, spikes, name, corrupt):
    run_pipeline(CHAIN_GRAPH, clip, out, chunk=60)
    corrupt(out / name)
    with pytest.raises(SpikelineError, match=f"{out / name} .*verify=True"):
        read_output(out, "chain")
    run_pipeline(CHAIN_GRAPH, clip, out, verify=True)
    check_chain_output(out, spikes)


def test_repair_rewrites_only_corrupt_chunks_of_a_stored_input(clip, out, spikes, calls):
    run_pipeline(CHAIN_GRAPH, clip, out, chunk=60, save="slow")
    flip_bit(out / "clip/slow/image/c.1.0.0")
    with pytest.raises(SpikelineError, match=r"slow/image/c\.1\.0\.0 fails its checksum"):
        run_pipeline(CHAIN_GRAPH, clip, out)
    calls()
    run_pipeline(CHAIN_GRAPH, clip, out, verify=True, chunk=100)
    assert ("delay_frames", 80, 120) in calls()
    check_chain_output(out, spikes)
    np.testing.assert_allclose(read_output(out, "slow"), compute_reference_tfp(spikes), atol=1e-5)


def test_a_second_writer_is_refused(clip, out):
    attempts = []

    def start_second_run(_):
        if not attempts:
            attempts.append(run_command("run", "tfp", clip, "--out", out, "--size", "{}x{}".format(*FRAME_SIZE)))

    run_pipeline("tfp", clip, out, chunk=20, listener=start_second_run)
    assert attempts[0].returncode == 1
    assert "another run is writing" in attempts[0].stderr


def test_a_store_of_format_1_opens_whole(tmp_path):
    """The archive is never regenerated: it stands for what users have stored."""
    shutil.unpack_archive(Path(__file__).parents[2] / "support/format-1.tar.xz", tmp_path, filter="data")
    stored, spikes = spikeline.open_run(tmp_path / "format-1.zarr"), make_spikes(133)
    images = compute_reference_tfp(spikes)
    np.testing.assert_array_equal(stored["clip"]["spikes"], spikes)
    np.testing.assert_allclose(stored["clip"]["tfp"], images, atol=1e-5)
    np.testing.assert_array_equal(stored["clip"]["tfp"].time, np.arange(20, 101, 20) / 20000)
    np.testing.assert_array_equal(stored["clip"]["both.peaks"][0, 0], np.argwhere(images[0] == images[0].max())[0])
    expected = np.load(tmp_path / "expected.npz")
    for name in ("intervals", "flow", "saliency"):
        np.testing.assert_array_equal(stored["clip"][name], expected[name])
    with pytest.warns(UnfinishedWarning):
        np.testing.assert_array_equal(
            quantize_images(stored["clip"]["chain"].values), compute_reference_chain(quantize_images(images))[:4]
        )
    run_pipeline("tfp", tmp_path / "format-1.zarr", tmp_path / "again")
    np.testing.assert_allclose(read_output(tmp_path / "again", "image"), images, atol=1e-5)


def test_a_later_format_is_refused(clip, out):
    run_pipeline("tfp", clip, out)
    (out / "zarr.json").write_text((out / "zarr.json").read_text().replace('"format": 2', '"format": 3'))
    for attempt in (
        lambda: spikeline.open_run(out),
        lambda: run_pipeline("tfi", clip, out, overwrite=True, verify=True),
    ):
        with pytest.raises(SpikelineError, match=r"has format 3.*upgrade"):
            attempt()


def test_an_open_array_never_shows_its_replacement(clip, out):
    run_pipeline("tfp", clip, out)
    opened = spikeline.open_run(out)["clip"]["image"]
    run_pipeline("tfi", clip, out, overwrite=True)
    with pytest.raises(SpikelineError, match="was replaced after it was opened"):
        opened.load()


def test_input_pattern_skips_the_store_and_missing_root_is_recreated(clip, out, tmp_path):
    run_pipeline("tfp", tmp_path / "*", out)
    assert run_pipeline("tfp", tmp_path / "*", out).reused == {"clip": {"image": 15}}
    (out / "zarr.json").unlink()
    run_pipeline("tfp", clip, out)
    assert len(read_output(out, "image")) == 15


def test_abandoned_leases_expire_concurrently(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    clips, store = [write_dat(tmp_path / f"{name}.dat", make_spikes(61)) for name in "abc"], f"memory://{tmp_path.name}"
    for name in "abc":
        (location.Location.from_path(store) / ".spikeline" / "locks" / name / "1").write(b"a dead run's")
    events = []
    assert len(run_pipeline("tfp", clips, store, listener=events.append).written) == 3
    assert sum("is leased" in getattr(event, "text", "") for event in events) <= 1


def test_segments_that_start_from_one_boundary_keep_their_own_checkpoints(tmp_path, out):
    clip = write_dat(tmp_path / "clip.dat", make_spikes(1500))
    options = {"segments": 2, "chunk": 40}
    run_pipeline(CHAIN_GRAPH, clip, tmp_path / "whole", **options)

    def interrupt(event):
        if getattr(event, "done", 0) > 100:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_pipeline(CHAIN_GRAPH, clip, out, listener=interrupt, **options)
    run_pipeline(CHAIN_GRAPH, clip, out, **options)
    np.testing.assert_array_equal(read_output(out, "chain"), read_output(tmp_path / "whole", "chain"))
