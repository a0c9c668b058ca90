"""Long outputs: the tasks' parts are merged into few shards, and no interruption of that loses a committed item."""

import os
import pickle
import re
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import zarr

import spikeline
from spikeline.core.range_set import RangeSet, ceil_div
from spikeline.core.series import IMAGE, SPIKES, Series
from spikeline.errors import CorruptStoreError, ResourceError, SpikelineError
from spikeline.pipeline.execution import scheduler
from spikeline.storage.filesystem.location import ByteRange, Location, ShortReadError
from spikeline.storage.store import layout, shard_merger
from spikeline.storage.store.commit_record import CommitRecord
from spikeline.storage.store.locked_recording import Commit, LockedRecording
from spikeline.storage.store.output import Output
from spikeline.storage.store.output_reader import OutputReader
from spikeline.storage.store.store import Store
from tests.support.growth import append_bytes, check_committed_items, check_finished_outputs, load_outputs
from tests.support.recordings import FRAME_SIZE, make_spikes, run_pipeline, write_dat
from tests.support.services import start_s3_server

INGEST_OPTIONS = {"size": FRAME_SIZE, "chunk": 40, "executor": "local"}
VALUES = np.arange(21 * 6, dtype=np.uint16).reshape(21, 2, 3)


@pytest.fixture
def small_shards(monkeypatch):
    """Three parts of 40 read-outs in a shard, if there are more than four."""
    monkeypatch.setattr(layout, "MAX_UNMERGED_PARTS", 4)
    monkeypatch.setattr(layout, "SHARD_READOUTS", 120)
    monkeypatch.setattr(scheduler, "MAX_COMMITS_PER_SECOND", 1e6)  # a short run would otherwise have one commit
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unmerged")
    run_tfp(write_dat(directory / "clip.dat", make_spikes()), directory / "out.zarr")
    return load_outputs(directory / "out.zarr")


def run_tfp(clip, out, **options):
    return run_pipeline("tfp", clip, out, save="spikes,image", chunk=40, **options)


@contextmanager
def expect_os_error(function_name, pattern):
    """Make a function of `os` fail for the paths that match `pattern`, and expect that error."""
    original = getattr(os, function_name)

    def fail_on_match(*paths):
        if re.search(pattern, str(paths[-1])):
            raise OSError("injected")
        return original(*paths)

    with mock.patch.object(os, function_name, fail_on_match), pytest.raises(SpikelineError, match="injected"):
        yield


def list_data_files(out, name):
    return sorted(file.name for file in (out / "clip" / name / name).glob("*.0.0"))


def check_merged_outputs(out, expected):
    check_finished_outputs(out, expected)
    assert list_data_files(out, "spikes") == list_data_files(out, "image") == ["0.0.0", "1.0.0", "2.0.0"]
    packed = np.packbits(expected["spikes"].values, axis=-1, bitorder="little")
    np.testing.assert_array_equal(zarr.open_array(out / "clip/spikes/spikes")[:], packed)
    np.testing.assert_allclose(zarr.open_array(out / "clip/image/image")[:] / 65534, expected["image"], atol=1e-6)


def lock_output(root, submit_merge=None):
    """Return a locked recording and its output of `VALUES`, with 2 items in a chunk, 4 in a part and 8 in a shard."""
    store = Store(Location.from_path(root))
    store.create()
    series = Series(IMAGE, range(len(VALUES)), 2, 3)
    record = CommitRecord(series, None, 2, "", {}, "", {}, 4, "cpu", chunks_per_part=2, parts_per_shard=2)
    recording, output = (
        LockedRecording(store, "clip", print, submit_merge),
        Output(store.root / "clip" / "image", record),
    )
    recording.prepare_outputs([output])
    return recording, output


def commit_values(recording, output, items):
    output.array.write(items.start, VALUES[items.start : items.stop])
    recording.commit([Commit(output, RangeSet.from_ranges([items]))])


@pytest.mark.parametrize("task_readout_count", [20, 320, 1280, 2560, 10_240, 20_480, 40_000])
@pytest.mark.parametrize("hour_count", [1, 50])
def test_file_count_of_long_outputs(task_readout_count, hour_count):
    spikes = Series(SPIKES, range(hour_count * 3600 * 40_000), 250, 400)
    for series in spikes, Series(IMAGE, spikes.clips().readouts, 250, 400):
        items_per_chunk, chunks_per_part = layout.choose_part_layout(series, task_readout_count)
        record = layout.enable_merging(
            CommitRecord(series, None, items_per_chunk, "", {}, "", {}, 0, "cpu", chunks_per_part=chunks_per_part)
        )
        shard_count = ceil_div(len(series), record.items_per_part * record.parts_per_shard)
        assert shard_count <= (4096 if hour_count == 1 else 9000)


def test_short_output_keeps_one_shard_for_each_task(clip, out, small_shards):
    run_tfp(clip, out, stop=160)
    assert list_data_files(out, "spikes") == [f"c.{index}.0.0" for index in range(4)]


@pytest.mark.parametrize("stops", [(), (150,), (190, 250, 251)])
def test_new_and_extended_outputs_are_merged(clip, out, expected, small_shards, stops):
    for stop in (*stops, None):
        run_tfp(clip, out, stop=stop)
    check_merged_outputs(out, expected)


@pytest.mark.parametrize("stop", [None, 150])
def test_followed_output_is_merged(clip, out, expected, small_shards, stop):
    run_tfp(clip, out, stop=stop, follow=True, idle_timeout="1us")
    run_tfp(clip, out, follow=True, idle_timeout="1us")
    check_merged_outputs(out, expected)


def test_merged_output_can_be_followed(clip, out, expected, small_shards):
    run_tfp(clip, out, stop=200)
    run_tfp(clip, out, follow=True, idle_timeout="1us")
    check_merged_outputs(out, expected)


@pytest.mark.parametrize(
    ("function_name", "pattern"),
    [("replace", r"image/1\.0\.0$"), ("remove", r"spikes/c\.3\.0\.0$"), ("remove", r"image/c\.7\.0\.0$")],
)
def test_interrupted_merge_loses_nothing(clip, out, expected, small_shards, function_name, pattern):
    with expect_os_error(function_name, pattern):
        run_tfp(clip, out)
    assert check_committed_items(out, expected)
    assert spikeline.verify(out).problems == []
    run_tfp(clip, out)
    check_merged_outputs(out, expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-10]), "is truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[:200] + b"x" * 9 + file.read_bytes()[209:]), "fails its"),
        (lambda file: file.write_bytes(file.with_name("0.0.0").read_bytes()), "does not hold chunk"),
    ],
)
def test_damaged_shard_is_named_and_repaired(clip, out, expected, small_shards, damage, message):
    run_tfp(clip, out)
    damage(file := out / "clip/spikes/spikes/1.0.0")
    with pytest.raises(CorruptStoreError, match=f"{file} {message}"):
        load_outputs(out)
    assert spikeline.verify(out).problems[0].startswith(f"{file} {message}")
    run_tfp(clip, out, verify=True)
    check_merged_outputs(out, expected)


def test_reader_follows_a_merge_and_reads_one_chunk(out, monkeypatch):
    recording, output = lock_output(out)
    commit_values(recording, output, range(4))
    early_array = output.array
    commit_values(recording, output, range(4, 21))
    recording.close()
    np.testing.assert_array_equal(early_array.read(range(4)), VALUES[:4])
    read_range, lengths = Location.read_range, []
    monkeypatch.setattr(Location, "read_range", lambda *call: lengths.append(call[2] - call[1]) or read_range(*call))
    np.testing.assert_array_equal(output.array.read(range(11, 12)), VALUES[11:12])
    assert len(lengths) == 2
    assert sum(lengths) < (out / "clip/image/image/1.0.0").stat().st_size / 2


def test_missing_part_is_named(out):
    recording, output = lock_output(out)
    commit_values(recording, output, range(4))
    (out / "clip/image/image/c.0.0.0").unlink()
    with pytest.raises(CorruptStoreError, match=r"c\.0\.0\.0 is missing, and so is its shard 0\.0\.0"):
        output.array.read(range(1))
    recording.close()


def test_missing_part_of_an_extension_is_not_read_from_the_older_shard(clip, out, expected, small_shards):
    run_tfp(clip, out, stop=170)  # shard 1 has the parts 3 and 4, and part 4 is padded after 10 read-outs
    with expect_os_error("replace", r"spikes/c\.5\.0\.0$"):
        run_tfp(clip, out, stop=240)
    assert len(load_outputs(out)["spikes"]) == 200
    (part := out / "clip/spikes/spikes/c.4.0.0").unlink()
    with pytest.raises(CorruptStoreError, match=f"{part} is missing"):
        load_outputs(out)
    assert spikeline.verify(out).problems[0].startswith(f"{part} is missing")
    with pytest.raises(SpikelineError, match=f"{part} is missing"):  # a merge must not copy the older chunk either
        run_tfp(clip, out, stop=240)
    run_tfp(clip, out, verify=True)
    check_merged_outputs(out, expected)


def test_extension_reads_its_own_merges_before_they_are_committed(clip, out, expected, small_shards):
    run_tfp(clip, out, stop=170)
    with expect_os_error("replace", r"spikes/c\.4\.0\.0$"):
        run_tfp(clip, out)
    output = Output.find(Location.from_path(out / "clip/spikes"))
    np.testing.assert_array_equal(OutputReader(output).read_codes(169), expected["spikes"][169])
    assert spikeline.verify(out).problems == []
    with expect_os_error("remove", r"spikes/c\.5\.0\.0$"):  # after the parts 3 and 4 were deleted
        run_tfp(clip, out)
    assert check_committed_items(out, expected)
    run_tfp(clip, out)
    record = Output.find(output.directory).record
    unlisted = Output(output.directory, replace(record, merged_items=RangeSet()))
    np.testing.assert_array_equal(OutputReader(unlisted).read_codes(199), expected["spikes"][199])
    check_merged_outputs(out, expected)


def test_open_array_stays_readable_when_an_extension_starts_merging(clip, out, expected, small_shards):
    run_tfp(clip, out, stop=150)
    spikes = spikeline.open_run(out)["clip"]["spikes"]
    run_tfp(clip, out)
    np.testing.assert_array_equal(spikes, expected["spikes"][:150])


def test_interrupted_merge_of_a_finished_output_shows_zarr_no_fill_values(tmp_path, out, small_shards, monkeypatch):
    clip, spikes = tmp_path / "clip.dat", make_spikes()
    with monkeypatch.context() as patch:
        patch.setattr(layout, "MAX_UNMERGED_PARTS", 100)  # as in release 0.4
        spikeline.ingest(write_dat(clip, spikes), out, **INGEST_OPTIONS)
    append_bytes(clip, b"\0")  # an extension with no new item
    with expect_os_error("replace", r"spikes/1\.0\.0$"):
        spikeline.ingest(clip, out, **INGEST_OPTIONS)
    packed, visible = np.packbits(spikes, axis=-1, bitorder="little"), zarr.open_array(out / "clip/spikes/spikes")[:]
    np.testing.assert_array_equal(visible, packed[: len(visible)])
    assert "interrupted merge" in spikeline.verify(out).notes[0]
    spikeline.ingest(clip, out, **INGEST_OPTIONS)
    np.testing.assert_array_equal(zarr.open_array(out / "clip/spikes/spikes")[:], packed)


def test_each_shard_has_one_merge_at_a_time_and_a_lost_one_is_repeated(out):
    submissions = []

    def submit_merge(function):
        submissions.append((pickle.loads(pickle.dumps(function)), future := Future()))
        if len(submissions) > 1:
            future.set_result(submissions[-1][0]())
        return future

    recording, output = lock_output(out, submit_merge)
    commit_values(recording, output, range(8))
    commit_values(recording, output, range(8, 12))
    assert len(submissions) == 1
    submissions[0][1].set_exception(ResourceError("the worker died"))
    commit_values(recording, output, range(12, 21))
    recording.close()
    assert [function.args[1] for function, _ in submissions] == [0, 0, 1, 2]
    np.testing.assert_array_equal(zarr.open_array(out / "clip/image/image")[:], VALUES)


def test_interrupt_while_a_finished_output_is_merged_waits_for_few_merges(out, monkeypatch):
    monkeypatch.setattr(shard_merger, "MAX_PREPARING_MERGES", 2)
    futures = []
    recording, output = lock_output(out, lambda merge: futures.append(Future()) or futures[-1])
    output.array.write(0, VALUES)
    output.commit(output.record.missing_items, {})
    with mock.patch.object(shard_merger, "wait", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        recording.prepare_outputs([output])
    recording.close()
    assert len(futures) == 2
    recording = LockedRecording(Store(Location.from_path(out)), "clip", print)
    recording.prepare_outputs([output])
    recording.close()
    np.testing.assert_array_equal(zarr.open_array(out / "clip/image/image")[:], VALUES)


def test_merging_on_s3():
    with start_s3_server():
        recording, output = lock_output("s3://spikes/merged.zarr")
        commit_values(recording, output, range(21))
        recording.close()
        directory = output.array.directory
        assert [entry.name for entry in directory.list_directory()] == ["0.0.0", "1.0.0", "2.0.0", "zarr.json"]
        with pytest.raises(ShortReadError):  # a failed upload must not replace the shard
            (directory / "0.0.0").write_concatenation(b"header", [ByteRange(directory / "1.0.0", 0, 10**6)])
        np.testing.assert_array_equal(output.array.read(range(21)), VALUES)
