"""Following a file or a directory: every committed item, at any moment, is that of the run on the finished file."""

import itertools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import xarray as xr
import yaml

import spikeline
from spikeline import SpikelineError, StaleOutputError, UnfinishedWarning
from spikeline.core.events import LagEvent
from spikeline.pipeline import follower
from spikeline.pipeline.execution import following_writer, repeated_notice
from spikeline.storage.readers import growing
from spikeline.storage.readers.dat import continuity
from spikeline.storage.store import layout
from tests.pipeline.planning.test_extension import LastImage
from tests.support.faults import SMALL_SHARDS
from tests.support.growth import (
    CONTEXT_GRAPH,
    FRAME_BYTES,
    INTERVAL_GRAPH,
    append_bytes,
    check_committed_items,
    check_finished_outputs,
    load_outputs,
    split_randomly,
)
from tests.support.recordings import integrate_and_fire, make_spikes, run_pipeline, snapshot_store_files, write_dat
from tests.support.services import PROCESS_MARKER_VARIABLE, find_marked_processes, kill_processes, wait_until
from tests.support.toy_graphs import BIDIRECTIONAL_GRAPH, CHAIN_GRAPH, patch_worker_count
from tests.support.toy_stages import build_graph

pytestmark = pytest.mark.usefixtures("skip_fsync")

STATELESS_GRAPH = build_graph(
    ["spikes", "wide"], slow=("delay_frames", "tfp", {"delay": 0.03}), wide=("take_neighbor_maxima", "slow")
)


@pytest.fixture
def follow(monkeypatch, out):
    """Returns a function that follows `source`, and calls the next of `actions` before each poll."""
    monkeypatch.setattr(follower, "RETRY_SECONDS", 0)
    monkeypatch.setattr(following_writer, "SCAN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(following_writer, "FLUSH_SECONDS", 0)
    poll = growing.GrowingSource.poll

    def follow_source(graph, source, actions, **options):
        actions = iter(actions)

        def act_and_poll(self):
            next(actions, lambda: None)()
            poll(self)

        monkeypatch.setattr(growing.GrowingSource, "poll", act_and_poll)
        return run_pipeline(graph, source, out, **{"follow": True, "idle_timeout": "1us"} | options)

    return follow_source


def iter_appends(file, pieces):
    return (lambda piece=piece: append_bytes(file, piece) for piece in pieces)


def compute_expected(graph, tmp_path, spikes, **options):
    """Return the bytes of the finished file, and the outputs of an ordinary run on it."""
    file = write_dat(tmp_path / "finished/clip.dat", spikes)
    run_pipeline(graph, file, tmp_path / "finished/out", **options)
    return file.read_bytes(), load_outputs(tmp_path / "finished/out")


@pytest.mark.parametrize(
    ("graph", "length", "options", "worker_count", "flush_seconds"),
    [
        (CONTEXT_GRAPH, 900, {"chunk": 120}, 1, 0),
        (CONTEXT_GRAPH, 900, {"chunk": 60, "start": 133}, 3, 1000),
        (CONTEXT_GRAPH, 1500, {"stop": 700}, 1, 0),
        (INTERVAL_GRAPH, 2600, {"chunk": 200}, 1, 1000),
        (CHAIN_GRAPH, 700, {"stride": 8, "chunk": 80}, 1, 0),
        (CHAIN_GRAPH, 900, {"stride": 40, "chunk": 80, "crop": (3, 2, 9, 7)}, 1, 0),
        (CHAIN_GRAPH, 3000, {"stride": 500}, 1, 0),
        (STATELESS_GRAPH, 1200, {"chunk": 60}, 3, 1000),
    ],
)
def test_followed_file_equals_the_finished_file_at_every_commit(
    follow, tmp_path, out, monkeypatch, request, graph, length, options, worker_count, flush_seconds
):
    if graph is not STATELESS_GRAPH:  # otherwise the source would end during the first few commits
        request.getfixturevalue("synchronous_commits")
    spikes = integrate_and_fire(np.broadcast_to(np.geomspace(0.001, 0.5, 28), (length, 18, 28)))
    options = options | {"insist": True}
    data, expected = compute_expected(graph, tmp_path, spikes, **options)
    patch_worker_count(monkeypatch, worker_count)
    monkeypatch.setattr(following_writer, "FLUSH_SECONDS", flush_seconds)
    clip, counts_by_progress = tmp_path / "clip.dat", {}

    def check_store(event):
        if isinstance(event, LagEvent) and event.done not in counts_by_progress and event.total < length - 100:
            counts_by_progress[event.done] = check_committed_items(out, expected)

    piece_count = 120 if graph is STATELESS_GRAPH else 24  # its passes overlap, so many polls precede each commit
    follow(graph, clip, iter_appends(clip, split_randomly(data, piece_count)), listener=check_store, **options)
    assert len(set(counts_by_progress.values()) - {0}) >= 3
    check_finished_outputs(out, expected)
    assert "stop" in options or not run_pipeline(graph, clip, out, **options).written


@pytest.mark.parametrize(
    ("graph", "worker_count", "flush_seconds"),
    [(CONTEXT_GRAPH, 1, 0), (CONTEXT_GRAPH, 3, 1000), (STATELESS_GRAPH, 3, 1000)],
)
def test_long_outputs_are_merged_while_they_grow(
    follow, tmp_path, out, monkeypatch, graph, worker_count, flush_seconds
):
    spikes, clip = make_spikes(1500), tmp_path / "clip.dat"
    data, expected = compute_expected(graph, tmp_path, spikes, chunk=60)
    for name, value in SMALL_SHARDS.items():
        monkeypatch.setattr(layout, name, value)
    patch_worker_count(monkeypatch, worker_count)
    monkeypatch.setattr(following_writer, "FLUSH_SECONDS", flush_seconds)
    merged_names = set()

    def iter_actions():
        yield from iter_appends(clip, split_randomly(data[:-FRAME_BYTES], 150))
        deadline = time.monotonic() + 60
        while merged_names != expected.keys() and time.monotonic() < deadline:  # the source has not ended yet
            yield lambda: merged_names.update(file.parts[-3] for file in out.glob("clip/*/*/0.0.0"))
        check_committed_items(out, expected)
        yield lambda: append_bytes(clip, data[-FRAME_BYTES:])
        yield lambda: monkeypatch.setattr(growing.GrowingSource, "poll", growing.GrowingSource.end)

    follow(graph, clip, iter_actions(), chunk=60, idle_timeout="100s")
    assert merged_names == expected.keys()
    check_finished_outputs(out, expected)
    assert not list(out.glob("clip/*/*/c.*.0.0"))


def test_whole_chunks_are_computed_once(follow, tmp_path, out, calls, monkeypatch):
    data, expected = compute_expected(CHAIN_GRAPH, tmp_path, make_spikes(1000))
    monkeypatch.setattr(following_writer, "FLUSH_SECONDS", 1000)
    calls()
    clip = tmp_path / "clip.dat"
    pieces = [data[: 101 * FRAME_BYTES], *split_randomly(data[101 * FRAME_BYTES :], 60)]
    follow(CHAIN_GRAPH, clip, iter_appends(clip, pieces), chunk=80, insist=True)
    assert [first for name, first, _ in calls() if name == "chain"] == list(range(20, 981, 80))[:12]
    check_finished_outputs(out, expected)


def test_new_chunks_of_a_stateless_graph_start_while_earlier_ones_run(follow, tmp_path, out, monkeypatch):
    graph = build_graph(["slow"], slow=("delay_frames", "tfp", {"delay": 0.1}))
    data, expected = compute_expected(graph, tmp_path, make_spikes(600))
    monkeypatch.setattr(following_writer, "FLUSH_SECONDS", 1000)
    start_pass, segments = following_writer.FollowingWriter.start_overlapping_pass, []

    def record_segment(writer):
        segments.append(segment := start_pass(writer))
        return segment

    monkeypatch.setattr(following_writer.FollowingWriter, "start_overlapping_pass", record_segment)
    clip = tmp_path / "clip.dat"
    follow(graph, clip, iter_appends(clip, split_randomly(data, 30)), chunk=20, insist=True)
    assert any(segments)
    check_finished_outputs(out, expected)


@pytest.mark.parametrize("name_format", ["{}.dat", "part_{:03}.bin"])
def test_parts_may_cut_frames_anywhere(follow, tmp_path, out, monkeypatch, name_format):
    monkeypatch.setattr(continuity, "MAX_SCAN_BYTES", 0)  # so that snapshots are extended without a new scan
    data, expected = compute_expected(CONTEXT_GRAPH, tmp_path, make_spikes(900))
    parts = enumerate(split_randomly(data, 12), 1)
    writes = (iter_appends(tmp_path / "clip" / name_format.format(n), split_randomly(part, 2)) for n, part in parts)
    events = []
    follow(CONTEXT_GRAPH, tmp_path / "clip", itertools.chain(*writes), chunk=120, listener=events.append)
    assert any(isinstance(event, LagEvent) and 0 < event.done < 600 for event in events)
    check_finished_outputs(out, expected)
    assert not run_pipeline(CONTEXT_GRAPH, tmp_path / "clip", out, join=True).written


def test_a_growing_output_is_unfinished_and_intact_for_every_reader(follow, clip, out, spikes, monkeypatch):
    monkeypatch.setattr(following_writer, "METADATA_INTERVAL_SECONDS", 0)
    observations = []

    def observe(event):
        if isinstance(event, LagEvent) and event.done == 260 and not observations:
            with pytest.warns(UnfinishedWarning, match="the 12 committed"):
                observations.append(spikeline.open_run(out)["clip"]["image"].attrs["complete"])
            report = spikeline.verify(out)
            observations.extend([report.problems, report.notes[0].partition(" is ")[2]])
            observations.append(xr.open_zarr(out / "clip/image").readout.values[-1])
            signal.raise_signal(signal.SIGINT)

    follow("tfp", clip, [], idle_timeout=None, listener=observe)
    assert observations == [0, [], "unfinished: 12 of a growing recording", 240]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert spikeline.open_run(out)["clip"]["image"].sizes["readout"] == 15


def test_following_continues_a_finished_output_and_leaves_an_unchanged_one(follow, tmp_path, out, calls):
    data, expected = compute_expected(CHAIN_GRAPH, tmp_path, make_spikes(700))
    append_bytes(clip := tmp_path / "clip.dat", data[: 300 * FRAME_BYTES])
    run_pipeline(CHAIN_GRAPH, clip, out, chunk=60)
    before, _ = snapshot_store_files(out / "clip"), calls()
    assert follow(CHAIN_GRAPH, clip, []).reused == {"clip": {"chain": 13}}
    assert snapshot_store_files(out / "clip") == before
    follow(CHAIN_GRAPH, clip, iter_appends(clip, split_randomly(data[300 * FRAME_BYTES :], 20)))
    assert min(first for _, first, _ in calls()) == 260
    check_finished_outputs(out, expected)
    with pytest.raises(StaleOutputError):
        follow(CHAIN_GRAPH, write_dat(clip, make_spikes(800, seed=1)), [])


def test_a_frame_that_is_still_being_written_is_not_reported_as_dropped(follow, clip):
    data, events = clip.read_bytes(), []
    clip.write_bytes(data[:-20])
    follow("tfp", clip, iter_appends(clip, [b"", data[-20:]]), listener=events.append)
    assert any(isinstance(event, LagEvent) for event in events)
    assert not [event for event in events if "dropped" in getattr(event, "text", "")]


def test_a_slow_graph_reports_its_lag(follow, tmp_path, monkeypatch):
    monkeypatch.setattr(repeated_notice, "FIRST_NOTICE_SECONDS", 0)
    clip, events = write_dat(tmp_path / "clip.dat", make_spikes(1000)), []
    follow("tfp", clip, [], chunk=20, rate=1000, listener=events.append)
    first_lag = next(event for event in events if isinstance(event, LagEvent))
    assert first_lag.total == 1000
    assert first_lag.lag_seconds == (1000 - first_lag.done) / 1000 > 0.9
    assert any("s) behind; no spikes are skipped" in getattr(event, "text", "") for event in events)


@pytest.mark.parametrize(
    ("offset", "message"),
    [(None, "it shrank"), (0, "bytes that were already read differ"), (5000, "earlier frames have changed")],
)
def test_a_source_that_is_rewritten_fails_the_run(follow, tmp_path, out, offset, message):
    clip = write_dat(tmp_path / "clip.dat", make_spikes(2000))

    def rewrite_source():
        wait_until(lambda: any(out.glob("clip/image/image/c.0.*")))  # a change before the first read is no fault
        data = bytearray(clip.read_bytes())
        data[offset or 0] ^= 1
        with clip.open("r+b") as file:  # a worker may be reading, and must not find the file empty
            file.write(data[:-100] if offset is None else data + data[-FRAME_BYTES:])
            file.truncate()

    with pytest.raises(SpikelineError, match=message):
        follow("tfp", clip, [lambda: None, rewrite_source], insist=True)
    with pytest.warns(UnfinishedWarning):
        spikeline.open_run(out)["clip"]["image"]


def test_a_missing_part_is_reported_and_awaited(follow, tmp_path, out, monkeypatch):
    monkeypatch.setattr(repeated_notice, "FIRST_NOTICE_SECONDS", 0)
    monkeypatch.setattr(growing, "LISTING_INTERVAL_SECONDS", 0)
    data, expected = compute_expected("tfp", tmp_path, make_spikes(600), stop=450)
    parts = [
        (tmp_path / f"clip/{index}.dat", piece)
        for index, piece in enumerate(np.split(np.frombuffer(data, np.uint8), 3))
    ]
    for file, piece in parts[::2]:
        append_bytes(file, piece)

    def deliver_missing_part(event):
        if "the part after 0.dat is missing or empty, although 2.dat exists" in getattr(event, "text", ""):
            append_bytes(*parts[1])

    follow("tfp", tmp_path / "clip", [], stop=450, idle_timeout=30, listener=deliver_missing_part)
    check_finished_outputs(out, expected)


def test_an_error_that_arises_after_the_first_notice_is_reported(follow, tmp_path, monkeypatch):
    monkeypatch.setattr(repeated_notice, "FIRST_NOTICE_SECONDS", 0)
    monkeypatch.setattr(repeated_notice, "STATUS_INTERVAL_SECONDS", 0)
    clip = tmp_path / "clip.dat"

    def deliver_bad_data(event):
        if "a PNG image" in event.text:
            raise TimeoutError(event.text)
        if not clip.exists():
            append_bytes(clip, b"\x89PNG\r\n" + bytes(1000))

    with pytest.raises(TimeoutError, match=r"so far, .* a PNG image"):
        follow("tfp", clip, [], idle_timeout=30, listener=deliver_bad_data)


def test_lost_bytes_end_the_run_before_any_shifted_image(follow, tmp_path, out, monkeypatch):
    light = np.random.default_rng(0).uniform(0.1, 0.5, (64, 96))
    spikes = integrate_and_fire(np.broadcast_to(light, (700, 64, 96)))
    data, expected = compute_expected("tfp", tmp_path, spikes, size=(96, 64))
    monkeypatch.setattr(continuity, "MAX_SCAN_BYTES", 0)
    clip, loss_offset = tmp_path / "clip.dat", 400 * 768 + 100
    pieces = split_randomly(data[:loss_offset] + data[loss_offset + 250 :], 60)
    with pytest.raises(SpikelineError, match="has lost data"):
        follow("tfp", clip, iter_appends(clip, pieces), size=(96, 64))
    assert check_committed_items(out, expected) >= 10


@pytest.mark.parametrize(
    ("graph", "inputs", "options", "message"),
    [
        (BIDIRECTIONAL_GRAPH, "absent.dat", {}, "'backward_chain' runs backward"),
        ("tfp", "absent.dat", {"segments": 2}, "needs a finished recording"),
        ("tfp", "absent.dat", {"dry_run": True}, "needs a finished recording"),
        ("tfp", "absent.dat", {"idle_timeout": "soon"}, "not a positive duration"),
        ("tfp", "absent.dat", {"follow": False}, "needs `follow=True`"),
        ("tfp", "absent.dat", {"name": "take"}, "only to a live source"),
        ("tfp", "absent.npy", {}, "only packed files"),
        ("tfp", "*.dat", {}, "not a pattern"),
        ("tfp", "parts", {"join": False}, "cannot be combined"),
        ("tfp", ["a.dat", "b.dat"], {}, "exactly one input"),
    ],
)
def test_bad_requests_are_refused_before_any_data_arrives(follow, out, graph, inputs, options, message):
    with pytest.raises(SpikelineError, match=message):
        follow(graph, inputs, [], **options)
    assert not out.exists()


def test_a_named_pipe_is_refused(follow, tmp_path):
    os.mkfifo(pipe := tmp_path / "camera.dat")
    with pytest.raises(SpikelineError, match="redirect it to standard input"):
        follow("tfp", pipe, [])


def test_a_replaced_source_of_the_same_size_is_not_called_longer(follow, clip, out, spikes):
    run_pipeline("tfp", clip, out)
    with pytest.raises(StaleOutputError, match="the recording's earlier frames have changed"):
        follow("tfp", write_dat(clip, spikes[::-1]), [])


def test_a_graph_that_needs_the_last_item_is_refused(follow, clip, out):
    graph = {"extends": "tfp", "stages": {"z": {"type": LastImage, "inputs": {"image": "image"}}}, "save": ["z"]}
    with pytest.raises(SpikelineError, match="'z' has items that depend on the length"):
        follow(graph, clip, [], idle_timeout=None)
    assert not (out / "clip").exists()


def test_a_source_without_data_fails_at_the_timeout(follow, tmp_path):
    with pytest.raises(SpikelineError, match="no data arrived"):
        follow("tfp", tmp_path / "absent.dat", [])


@pytest.mark.parametrize("executor", ["local", "ray"])
def test_command_resumes_after_sigkill_and_finishes_at_ctrl_c(tmp_path, out, executor):
    graph = build_graph(
        ["last"], first=("Chain", "tfp"), wide=("take_neighbor_maxima", "first"), last=("Chain", "wide")
    )
    data, expected = compute_expected(graph, tmp_path, make_spikes(1600))
    (tmp_path / "graph.yaml").write_text(yaml.safe_dump(graph))
    clip, pieces, marker = tmp_path / "clip.dat", iter(split_randomly(data, 80)), f"following-{os.getpid()}"
    command = [sys.executable, "-m", "spikeline", "run", tmp_path / "graph.yaml", clip, "--out", out, "--follow"]
    command += ["--size", "28x18", "--chunk", "60", "--executor", executor]

    def write_until_committed(driver, byte_count, item_count):
        def has_progressed():
            assert driver.poll() is None
            if not clip.exists() or clip.stat().st_size < byte_count:
                append_bytes(clip, next(pieces))
                return False
            return (out / "clip/last/zarr.json").exists() and check_committed_items(out, expected) >= item_count

        wait_until(has_progressed)

    try:
        for byte_count, item_count, signal_number, expected_status in (
            (len(data) // 2, 10, signal.SIGKILL, -signal.SIGKILL),
            (len(data), 65, signal.SIGINT, 0),
        ):
            driver = subprocess.Popen(command, env=os.environ | {PROCESS_MARKER_VARIABLE: marker}, process_group=0)
            write_until_committed(driver, byte_count, item_count)
            # A terminal sends SIGINT to the whole process group.
            (os.killpg if signal_number == signal.SIGINT else os.kill)(driver.pid, signal_number)
            assert driver.wait(120) == expected_status
    finally:
        kill_processes(find_marked_processes(marker))
    check_finished_outputs(out, expected)
