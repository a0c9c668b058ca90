"""SIGKILL of a local run at a write or a removal. `make kills` runs 200, of which a fifth are in `test_cluster.py`."""

import os
import random
import shutil
import signal
import subprocess
import time

import pytest

import spikeline
from spikeline.core.range_set import ceil_div
from spikeline.storage.store import layout
from tests.support import faults
from tests.support.faults import PART_PATTERN, RECORD_PATTERN, SHARD_PATTERN, STATE_PATTERN
from tests.support.growth import (
    CONTEXT_GRAPH,
    FRAME_BYTES,
    append_bytes,
    check_committed_items,
    check_finished_outputs,
    load_outputs,
    split_randomly,
)
from tests.support.recordings import make_spikes, run_pipeline, write_dat
from tests.support.toy_graphs import BIDIRECTIONAL_GRAPH

READOUT_COUNT, INITIAL_BYTES, PIECE_COUNT = 2000, 400 * FRAME_BYTES, 48
KILLS_PER_TEST = 4 if faults.KILL_COUNT else 1
MAX_RUNS_PER_KILL = 5  # a run may finish before the scheduled kill
# The operation that is about to happen, and its file.
FAULTS = [("rename", PART_PATTERN), ("rename", STATE_PATTERN), ("rename", RECORD_PATTERN), ("remove", STATE_PATTERN)]
MERGE_FAULTS = [("rename", SHARD_PATTERN), ("remove", PART_PATTERN)]
# How the source grows (never, between runs or during them), the graph, and the kinds of fault.
SCENARIOS = {
    "merge": ("never", CONTEXT_GRAPH, MERGE_FAULTS),
    "follow": ("during", CONTEXT_GRAPH, FAULTS),
    "extend": ("between", CONTEXT_GRAPH, FAULTS),
    "resume": ("never", BIDIRECTIONAL_GRAPH, FAULTS),
    "resume with shards": ("never", BIDIRECTIONAL_GRAPH, FAULTS + MERGE_FAULTS),
    "follow with shards": ("during", CONTEXT_GRAPH, FAULTS + MERGE_FAULTS),
    "extend with shards": ("between", CONTEXT_GRAPH, FAULTS + MERGE_FAULTS),
}
TEST_COUNT = ceil_div(faults.KILL_COUNT - faults.CLUSTER_KILL_COUNT, KILLS_PER_TEST) or 2


def run_until_exit(command, environment, clip, pieces):
    """Return the exit status of `command`. While it runs, `pieces` are taken from their list and appended to `clip`."""
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE) as driver:
        try:
            driver.stdout.readline()
            while pieces and driver.poll() is None:
                append_bytes(clip, pieces.pop(0))
                time.sleep(0.04)
            return driver.wait(300)
        finally:
            driver.kill()


@pytest.mark.parametrize(
    ("seed", "scenario"), [(seed, [*SCENARIOS][seed % len(SCENARIOS)]) for seed in range(TEST_COUNT)]
)
def test_outputs_are_identical_after_kills(tmp_path, out, monkeypatch, skip_fsync, seed, scenario):
    (growth, graph, fault_kinds), generator = SCENARIOS[scenario], random.Random(seed)
    finished_file = write_dat(tmp_path / "finished/clip.dat", make_spikes(READOUT_COUNT, seed=seed))
    run_pipeline(graph, finished_file, tmp_path / "finished/out")
    data, expected, clip = finished_file.read_bytes(), load_outputs(tmp_path / "finished/out"), tmp_path / "clip.dat"
    has_shards, environment = MERGE_FAULTS[0] in fault_kinds, faults.get_hook_environment(tmp_path / "fault.json")
    monkeypatch.setenv("FAULT_FILE", environment["FAULT_FILE"])
    for name, value in faults.SMALL_SHARDS.items() if has_shards else ():
        monkeypatch.setattr(layout, name, value)
    options = ["--executor", "local", *(["--follow", "--idle-timeout", "0.5s"] if growth == "during" else [])]
    command = faults.build_run_command(graph, clip, out, *options, has_shards=has_shards)

    def reset_source():
        shutil.rmtree(out, ignore_errors=True)
        clip.write_bytes(data if growth == "never" else data[:INITIAL_BYTES])
        return [] if growth == "never" else split_randomly(data[INITIAL_BYTES:], PIECE_COUNT, seed)

    def finish_and_check(pieces):
        if pieces:
            append_bytes(clip, b"".join(pieces))
        run_pipeline(graph, clip, out, chunk=faults.CHUNK_READOUTS)
        check_finished_outputs(out, expected)
        assert not list(out.glob("clip/**/*.partial"))

    pieces, kill_count = reset_source(), 0
    for _ in range(MAX_RUNS_PER_KILL * KILLS_PER_TEST):
        operation, pattern = generator.choice(fault_kinds)
        fault_file = faults.schedule_fault("writer", pattern, generator.randrange(16), operation=operation)
        status = run_until_exit(command, environment, clip, pieces if growth == "during" else [])
        assert status == (0 if fault_file.exists() else -signal.SIGKILL)
        if not status:
            finish_and_check(pieces)
            pieces = reset_source()
            continue
        assert not spikeline.verify(out).problems
        # Unless it follows, a run commits items whose context was cut at the end of the source.
        if any(out.glob("clip/*/zarr.json")) and (growth == "never" or is_growing(out)):
            check_committed_items(out, expected)
        if (kill_count := kill_count + 1) == KILLS_PER_TEST:
            break
        for _ in range(min(len(pieces), PIECE_COUNT // KILLS_PER_TEST) * (growth == "between")):
            append_bytes(clip, pieces.pop(0))
    assert kill_count == KILLS_PER_TEST
    finish_and_check(pieces)


def is_growing(store):
    return all('"source.growing"' in file.read_text() for file in store.glob("clip/*/zarr.json"))
