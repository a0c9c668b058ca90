"""Two Ray nodes and an S3 server. `make kills` repeats the test of kills."""

import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import wait
from pathlib import Path

import fsspec
import numpy as np
import pytest

import spikeline
from spikeline import SpikelineError
from spikeline.pipeline.execution import worker_pool
from spikeline.pipeline.executors.ray_cluster import connect_to_cluster
from spikeline.storage.filesystem import locks
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.store import Store
from tests.support import faults
from tests.support.faults import PART_PATTERN, RECORD_PATTERN, SHARD_PATTERN, STATE_PATTERN, schedule_fault
from tests.support.growth import CONTEXT_GRAPH, check_finished_outputs, load_outputs
from tests.support.recordings import compute_reference_tfp, make_spikes, read_output, run_pipeline, write_dat
from tests.support.services import start_s3_server, start_two_node_cluster, wait_until
from tests.support.stride_graphs import TWO_WAY_GRAPH, check_two_way_outputs
from tests.support.toy_graphs import BIDIRECTIONAL_GRAPH, check_bidirectional_outputs, quantize_images
from tests.support.toy_stages import build_graph, compute_reference_chain

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def s3():
    with start_s3_server() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(s3, tmp_path_factory):
    fault_file = tmp_path_factory.mktemp("faults") / "fault.json"
    with start_two_node_cluster(**faults.get_hook_environment(fault_file)) as nodes:
        yield nodes


def test_order_holds_under_replicas_delays_and_a_dying_actor(cluster, tmp_path, out):
    spikes = {f"take-{name}": make_spikes(500 + 70 * seed, seed=seed) for seed, name in enumerate("abcd")}
    clips = [write_dat(tmp_path / f"{name}.dat", take_spikes) for name, take_spikes in spikes.items()]
    stages = {"slow": ("delay_frames", "tfp", {"delay": 0.05}), "chain": ("Chain", "slow", {"delay": 0.02})}
    schedule_fault("writer", "/state/", 7)
    report = run_pipeline(
        build_graph(["chain"], stage_resources={"slow": {"replicas": 3}, "chain": {"replicas": 2}}, **stages),
        clips, out, chunk=40, executor="auto", address=cluster.address,
    )  # fmt: skip
    assert report.replaced_workers == 1
    for name, take_spikes in spikes.items():
        np.testing.assert_array_equal(
            quantize_images(read_output(out, "chain", name)),
            compute_reference_chain(quantize_images(compute_reference_tfp(take_spikes))),
        )


def test_a_stateless_stage_fans_out_over_every_gpu_of_the_callers_ray(cluster, tmp_path, out):
    import ray

    clip = write_dat(tmp_path / "clip.dat", make_spikes(900))
    with connect_to_cluster(cluster.address):
        report = run_pipeline(
            build_graph(["where"], where=("report_worker", "tfp")), clip, out, chunk=20, executor="auto"
        )
        assert ray.is_initialized()
        wait_until(lambda: ray.available_resources().get("GPU") == 2)
    process, node, gpu, on_gpu = read_output(out, "where")[:, 0].T
    assert (len(set(process)), len(set(node)), gpu.min() >= 0, on_gpu.all()) == (2, 2, True, True)
    (stored,) = out.glob(".spikeline/reports/*.json")
    assert json.loads(stored.read_text())["stage_seconds"]["where"] == report.stage_seconds["where"] > 2


def test_a_node_that_joins_during_a_run_gets_work(cluster, tmp_path, out, monkeypatch, request):
    poll_nodes, has_joined = worker_pool.WorkerPool.poll_nodes, []

    def add_node_and_poll(pool):
        if not has_joined:
            has_joined.append(True)
            request.addfinalizer(cluster.add_node())
        poll_nodes(pool)
        assert not wait(pool.startup_futures, 120).not_done

    monkeypatch.setattr(worker_pool, "NODE_POLL_SECONDS", 0)
    monkeypatch.setattr(worker_pool.WorkerPool, "poll_nodes", add_node_and_poll)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)  # as the Jobs API starts a driver
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    clip = write_dat(tmp_path / "clip.dat", make_spikes(900))
    run_pipeline(build_graph(["where"], where=("report_worker", "tfp")), clip, out, chunk=20, executor="auto")
    assert len(set(read_output(out, "where")[:, 0, 1])) == 3


def test_a_store_that_workers_cannot_reach_is_an_error_at_the_start(cluster, clip):
    with pytest.raises(SpikelineError, match="cannot reach the store memory://drivers-own"):
        run_pipeline("tfp", clip, "memory://drivers-own", executor="auto", address=cluster.address)


def test_from_s3_through_separate_actors_to_s3_with_failing_requests(cluster, s3, clip, tmp_path):
    document = build_graph(
        ["image"],
        intervals=("interval", {"spikes": "spikes"}),
        image=("tfi", {"intervals": "intervals"}),
        stage_resources={"spikes": {}, "intervals": {}, "image": {"replicas": 2}},
    )
    run_pipeline("tfi", clip, tmp_path / "local")
    s3.failure_probability = 0.05
    try:
        spikeline.ingest(clip, "s3://spikes/in", size="28x18", chunk=64)
        spikeline.run(document, "s3://spikes/in", "s3://spikes/out", chunk=60, address=cluster.address)
        np.testing.assert_array_equal(read_output("s3://spikes/out", "image"), read_output(tmp_path / "local", "image"))
    finally:
        s3.failure_probability = 0
    assert s3.failure_count > 3
    stored = b"".join(fsspec.filesystem("s3").cat("spikes/out", recursive=True, on_error="omit").values())
    assert b"stage_seconds" in stored
    assert b"test-secret-key" not in stored
    assert b"test-key-id" not in stored


def test_patterns_overwriting_and_a_missing_bucket_on_s3(s3, clip, spikes):
    fsspec.filesystem("s3").pipe({"spikes/raw/clip.dat": clip.read_bytes(), "spikes/raw/notes.txt": b"x"})
    run_pipeline("tfi", "s3://spikes/raw/*.dat", "s3://spikes/again", chunk=100)
    run_pipeline("tfp", "s3://spikes/raw/", "s3://spikes/again", overwrite=True)
    np.testing.assert_allclose(read_output("s3://spikes/again", "image"), compute_reference_tfp(spikes), atol=1e-5)
    with pytest.raises(SpikelineError, match="bucket does not exist"):
        run_pipeline("tfp", clip, "s3://spkies/out")
    assert not fsspec.filesystem("s3").exists("spkies")


def test_lease_refuses_second_writer_and_expires_after_a_crash(s3, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3)
    store, notices = Store(Location.from_path("s3://spikes/leased")), []
    first = store.acquire_lock("car", notices.append)
    with pytest.raises(SpikelineError, match="another run is writing s3://spikes/leased/car"):
        store.acquire_lock("car", notices.append)
    first._stop_event.set()  # it stops renewing, as after a crash
    first._renewal_thread.join()
    second = store.acquire_lock("car", notices.append)
    with pytest.raises(SpikelineError, match="took over"):
        first.check_held()
    first.release()
    second.check_held()
    second.release()
    store.acquire_lock("car", lambda _: pytest.fail("waited for a released lease")).release()


DATA_PATTERN, STATEFUL_DATA_PATTERN = r"/wide/image/c\.", r"/(forward_chain|backward_chain)/image/c\."
# The process to kill, the operation that is about to happen, its file, and whether the run follows its source.
# A "writer" is the actor or the driver that performs the operation.
FAULT_CASES = [
    ("writer", "rename", RECORD_PATTERN, False),
    ("node", "rename", f"{DATA_PATTERN}|{STATEFUL_DATA_PATTERN}|{STATE_PATTERN}", False),
    ("writer", "rename", STATEFUL_DATA_PATTERN, False),
    ("writer", "remove", PART_PATTERN, False),
    ("driver", "rename", STATE_PATTERN, False),
    ("writer", "rename", PART_PATTERN, True),
    ("writer", "rename", DATA_PATTERN, False),
    ("writer", "rename", STATE_PATTERN, False),
    ("writer", "rename", SHARD_PATTERN, False),
    ("driver", "rename", DATA_PATTERN, False),
    ("driver", "rename", STATEFUL_DATA_PATTERN, False),
    ("driver", "rename", STATE_PATTERN, True),
    ("driver", "rename", SHARD_PATTERN, False),
]


@pytest.mark.parametrize("seed", range(faults.CLUSTER_KILL_COUNT or 6))
def test_output_is_identical_after_process_kill(cluster, tmp_path, out, seed):
    target_process, operation, pattern, is_followed = FAULT_CASES[seed % len(FAULT_CASES)]
    clip = write_dat(tmp_path / "clip.dat", spikes := make_spikes(1300, seed=seed))
    graph = BIDIRECTIONAL_GRAPH | {"save": [*BIDIRECTIONAL_GRAPH["save"], "forward_chain"]}
    options = ["--address", cluster.address]
    if is_followed:
        graph, options = CONTEXT_GRAPH, [*options, "--follow", "--idle-timeout", "1s"]
    has_shards = operation == "remove" or pattern == SHARD_PATTERN
    command = faults.build_run_command(graph, clip, out, *options, has_shards=has_shards)
    node = cluster.second_node_id if target_process == "node" else None
    skip_count = random.Random(seed).randrange(12 if pattern == RECORD_PATTERN else 8)
    fault_file = schedule_fault(target_process, pattern, skip_count, node, operation)
    driver = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    watchdog = threading.Timer(300, driver.kill)
    watchdog.start()
    try:
        wait_until(lambda: not fault_file.exists() or driver.poll() is not None)
        assert not fault_file.exists(), "the run ended before the kill"
        if target_process == "driver":
            driver.kill()
        elif target_process == "node":
            cluster.kill_second_node()
        # A run outlives the loss of an actor or a node.
        assert driver.wait() == (-9 if target_process == "driver" or pattern == RECORD_PATTERN else 0)
    finally:
        watchdog.cancel()
        driver.kill()
        fault_file.unlink(missing_ok=True)
    if target_process == "node":
        cluster.restore_second_node()
    if driver.returncode:
        subprocess.run(command, check=True, timeout=300, stdout=subprocess.DEVNULL)
    if is_followed:
        run_pipeline(graph, clip, tmp_path / "expected")
        check_finished_outputs(out, load_outputs(tmp_path / "expected"))
    else:
        check_bidirectional_outputs(out, spikes)


@pytest.mark.parametrize("stride", [5, 7])
def test_a_strided_output_is_identical_after_an_actor_is_killed(cluster, clip, out, spikes, stride):
    schedule_fault("writer", r"/past/image/c\.", 2)
    report = run_pipeline(TWO_WAY_GRAPH, clip, out, stride=stride, chunk=40, executor="auto", address=cluster.address)
    assert report.replaced_workers == 1
    check_two_way_outputs(out, spikes, stride)


def test_the_cluster_example(cluster, tmp_path):
    clip = write_dat(tmp_path / "clip.dat", make_spikes(81, (400, 250)))
    script = Path(__file__).parents[3] / "examples/cluster/reprocess.sh"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    # Ray's logical GPUs are not real ones, so the example's last command is told to leave them alone.
    command = [script, cluster.address, "s3://spikes/example", clip, "--device", "cpu"]
    subprocess.run(command, env=environment, check=True, timeout=300)
    run_pipeline("reconstruct", clip, tmp_path / "local", size=None)
    difference = read_output("s3://spikes/example/images.zarr", "image") - read_output(tmp_path / "local", "image")
    assert np.square(difference).mean() < 1e-5
