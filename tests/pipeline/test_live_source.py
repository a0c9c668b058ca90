"""Standard input and iterables of buffers: spikes are durable first, and gaps are never joined over."""

import ctypes
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import spikeline
from spikeline import RunFailedError, SpikelineError
from spikeline.pipeline.execution.worker import Worker
from spikeline.storage import capture_writer
from tests.support.growth import CONTEXT_GRAPH, FRAME_BYTES, check_finished_outputs, load_outputs, split_randomly
from tests.support.recordings import compute_reference_tfp, make_spikes, read_output, run_pipeline
from tests.support.services import wait_until
from tests.support.toy_graphs import CHAIN_GRAPH

BUFFER_READOUTS = 100


@pytest.fixture
def spikes():
    return make_spikes(800)


@pytest.fixture
def buffers(clip):
    """The recording as uint8 arrays of shape (read-out, byte)."""
    return list(np.fromfile(clip, np.uint8).reshape(-1, BUFFER_READOUTS, FRAME_BYTES))


def count_committed_items(store, name, recording="live"):
    file = store / recording / name / "zarr.json"
    ranges = json.loads(file.read_text())["attributes"]["spikeline"]["committed"] if file.exists() else []
    return sum(stop - start for start, stop in ranges)


def test_outputs_appear_before_the_source_ends_and_equal_those_of_the_file(clip, out, tmp_path):
    def iter_buffers():
        pieces = split_randomly(clip.read_bytes(), 20)
        yield from pieces[:-3]
        wait_until(lambda: count_committed_items(out, "last", "take"))
        yield from pieces[-3:]

    report = run_pipeline(CONTEXT_GRAPH, iter_buffers(), out, follow=True, name="take", chunk=60)
    run_pipeline(CONTEXT_GRAPH, clip, tmp_path / "fresh")
    check_finished_outputs(out, load_outputs(tmp_path / "fresh"), "take")
    assert (out / "take/take.dat").read_bytes() == clip.read_bytes()
    assert (report.recordings, report.gaps) == (["take"], {})
    assert not spikeline.run(CONTEXT_GRAPH, out, out).written


def test_each_gap_begins_a_recording_with_the_cameras_readout_numbers(out, buffers, spikes):
    numbered = [(7, buffers[0]), (8, buffers[1]), (11, buffers[4]), (12, buffers[5]), (0, buffers[6]), (1, buffers[7])]
    events = []
    report = run_pipeline("tfp", numbered, out, follow=True, rate=20000, listener=events.append)
    assert report.gaps == {"live-001": (8, 11), "live-002": (12, 0)}
    assert str(report).endswith("the source had 2 gaps")
    assert any("read-out 400, after a gap" in getattr(event, "text", "") for event in events)
    assert spikeline.open_recording(out / "live-001/live-001.dat").readout.values[0] == 400
    assert "after a gap" in str(spikeline.inspect(out / "live-001/live-001.dat", preview=out.with_name("p.png")))
    capture_line = (
        "live-001/live-001.dat: the capture of a live source, 12.6 kB, after a gap: the sequence numbers jump"
    )
    assert f"\n{capture_line} from 8 to 11\n" in str(spikeline.inspect(out))
    spikeline.run("tfp", out, again := out.with_name("again"))  # the store holds the options and the gaps
    for store in (out, again):
        for name, start in (("live", 0), ("live-001", 400), ("live-002", 600)):
            image = spikeline.open_run(store)[name]["image"]
            np.testing.assert_array_equal(image.time, (start + np.arange(20, 161, 20)) / 20000)
            np.testing.assert_allclose(image, compute_reference_tfp(spikes[start : start + 200]), atol=1e-5)


def test_a_capture_that_is_too_short_for_the_graph_is_skipped(out, buffers):
    numbered = [(0, buffers[0][:25]), (4, buffers[1]), (6, buffers[3][:40]), (8, buffers[5])]
    for report in (run_pipeline("tfp", numbered, out, follow=True), spikeline.run("tfp", out, out.with_name("again"))):
        assert (set(report.written), set(report.skipped)) == ({"live-001", "live-003"}, {"live", "live-002"})
        assert report.skipped["live-002"] == "there are only 40 read-outs, and a clip needs 41"
        assert str(report).endswith("; skipped 2 short captures")
    assert (out / "live-002/live-002.dat").read_bytes() == buffers[3][:40].tobytes()


def test_a_source_with_only_short_captures_fails(out, buffers):
    with pytest.raises(RunFailedError, match="live: there are only 30 read-outs"):
        run_pipeline("tfp", [buffers[0][:30]], out, follow=True)
    with pytest.raises(RunFailedError, match="live: there are only 30 read-outs"):
        spikeline.run("tfp", out, out)


def test_a_capture_without_outputs_reserves_its_name(out, buffers):
    with pytest.raises(RunFailedError):
        run_pipeline("tfp", [buffers[0][:30]], out, follow=True)
    with pytest.raises(SpikelineError, match="holds the capture of a live source"):
        spikeline.simulate("scene", out, name="live", size="32x16", length=41, overwrite=True)


@pytest.mark.skipif(sys.platform != "linux", reason="posix_fadvise")
def test_only_processed_bytes_leave_the_page_cache(out, buffers, monkeypatch):
    evictions = []

    def record_eviction(descriptor, offset, byte_count, advice):
        evictions.append((byte_count // FRAME_BYTES, 20 * count_committed_items(out, "image")))

    def iter_buffers():
        for buffer in itertools.islice(itertools.cycle(buffers), 2000):
            if not evictions:
                yield buffer
                time.sleep(0.05)

    monkeypatch.setattr(os, "posix_fadvise", record_eviction)
    run_pipeline("tfp", iter_buffers(), out, follow=True, chunk=100, insist=True)
    assert evictions
    assert all(0 < evicted_count <= committed_count for evicted_count, committed_count in evictions)


def test_frames_after_a_gap_inside_a_frame_are_not_used(out, clip):
    data = clip.read_bytes()
    with pytest.raises(RunFailedError, match=r"live-001: .* were not whole frames"):
        run_pipeline("tfp", [(0, data[:10000]), (2, data[20000:])], out, follow=True)


def test_capture_continues_after_the_graph_fails(out, clip, buffers, spikes, monkeypatch):
    failed = threading.Event()

    def iter_buffers():
        yield from buffers[:4]
        assert failed.wait(60)
        yield from buffers[4:]

    def detect_failure(event):
        if "still captured" in getattr(event, "text", ""):
            failed.set()

    monkeypatch.setenv("TOY_FAIL_AT", "100")
    with pytest.raises(RunFailedError, match="asked to fail"):
        run_pipeline(CHAIN_GRAPH, iter_buffers(), out, follow=True, listener=detect_failure)
    assert (out / "live/live.dat").read_bytes() == clip.read_bytes()


def test_outputs_are_finished_when_the_source_fails(out, buffers):
    def iter_buffers():
        yield from buffers[:2]
        raise OSError("unplugged")

    with pytest.raises(RunFailedError, match="the live source failed: OSError: unplugged") as caught:
        run_pipeline("tfp", iter_buffers(), out, follow=True)
    assert caught.value.report.written == {"live": {"image": 8}}


@pytest.mark.parametrize(("options", "expected_count"), [({"idle_timeout": "1s"}, 38), ({"stop": 301}, 14)])
def test_a_source_that_blocks_is_ended_by_the_timeout_or_the_stop(out, clip, options, expected_count):
    released = threading.Event()

    def iter_buffers():
        yield clip.read_bytes()
        released.wait(60)
        yield bytes(FRAME_BYTES)

    try:
        assert (
            run_pipeline("tfp", iter_buffers(), out, follow=True, **options).written["live"]["image"] == expected_count
        )
    finally:
        released.set()
    assert (out / "live/live.dat").read_bytes() == clip.read_bytes()


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([], {}, "delivered no data"),
        ([1.5], {}, "not 1.5"),
        ([np.zeros((4, 18, 28), np.uint8)], {}, r"the shape \(4, 18, 28\)"),
        ([np.zeros(63, np.float32)], {}, "the format 'f'"),
        ([(0, b"a"), b"b"], {}, "or none has"),
        ([b"a"], {"follow": False}, "packed buffers needs `follow=True`"),
        ([b"a"], {"start": 5}, "does not apply to a live source"),
        ([b"a"], {"stride": "50us"}, "^`stride`: '50us' is a time"),
        ([b"a"], {"stride": "1us", "rate": 20000}, "^`stride` must be .* not 1us, which is 0 read-outs"),
        ([b"a"], {"name": "../up"}, "not a valid name"),
    ],
)
def test_bad_live_sources_are_refused(out, items, options, message):
    with pytest.raises(SpikelineError, match=message):
        run_pipeline("tfp", items, out, **{"follow": True} | options)


def test_a_source_without_data_leaves_its_name_free(out, buffers):
    with pytest.raises(RunFailedError, match="delivered no data"):
        run_pipeline("tfp", [], out, follow=True)
    assert run_pipeline("tfp", buffers, out, follow=True).recordings == ["live"]


def test_an_iterable_is_first_read_after_the_stages_are_loaded(out, buffers, monkeypatch):
    steps, start_worker = [], Worker.start

    def start_slowly(self):
        time.sleep(0.2)
        steps.append("load")
        return start_worker(self)

    def iter_buffers():
        steps.append("read")
        yield from buffers

    monkeypatch.setattr(Worker, "start", start_slowly)
    run_pipeline("tfp", iter_buffers(), out, follow=True)
    assert steps == ["load", "read"]


def test_standard_input_is_captured_while_a_stage_holds_the_gil(out, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.set_inheritable(write_descriptor, True)
    byte_count, exit_statuses, start_worker = 4 * 2**20, [], Worker.start  # more than the pipe holds

    def hold_gil_until_written(self):
        code = f"import os, signal; signal.alarm(20); os.write({write_descriptor}, bytes({byte_count}))"
        command = shlex.join([sys.executable, "-S", "-c", code])
        exit_statuses.append(ctypes.PyDLL(None).system(command.encode()))  # `PyDLL` does not release the GIL
        os.close(write_descriptor)
        return start_worker(self)

    monkeypatch.setattr(Worker, "start", hold_gil_until_written)
    with open(read_descriptor) as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        run_pipeline("tfp", "-", out, stop=100, insist=True)
    assert exit_statuses == [0]
    assert (out / "live/live.dat").stat().st_size == byte_count


def test_holding_the_gil_does_not_trigger_the_idle_timeout(out, clip, buffers, monkeypatch):
    def iter_buffers():
        yield buffers[0]
        time.sleep(0.5)
        ctypes.PyDLL(None).usleep(1_200_000)
        time.sleep(0.03)  # the sync thread gets the GIL first
        yield from buffers[1:]

    monkeypatch.setattr(capture_writer, "SYNC_INTERVAL_SECONDS", 0.2)
    run_pipeline("tfp", iter_buffers(), out, follow=True, idle_timeout=1)
    assert (out / "live/live.dat").read_bytes() == clip.read_bytes()


def test_a_live_source_never_writes_into_a_recording_or_a_url(out, clip, buffers):
    run_pipeline("tfp", clip, out)
    with pytest.raises(SpikelineError, match="never replaces or continues a recording"):
        run_pipeline("tfp", buffers, out, follow=True, name="clip", overwrite=True)
    with pytest.raises(SpikelineError, match="must be a path"):
        run_pipeline("tfp", buffers, "memory://live", follow=True)


def test_standard_input_is_recovered_from_the_store_after_sigkill(out, clip, spikes):
    command = [sys.executable, "-m", "spikeline", "run", "tfp", "-", "--out", out, "--size", "28x18"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as driver:
        driver.stdin.write(clip.read_bytes())
        wait_until(lambda: driver.poll() is not None or count_committed_items(out, "image") > 30)
        driver.kill()
    assert driver.returncode == -signal.SIGKILL
    assert spikeline.run("tfp", out, out).written == {"live": {"image": 38}}
    np.testing.assert_allclose(read_output(out, "image", "live"), compute_reference_tfp(spikes), atol=1e-5)
