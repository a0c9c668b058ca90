"""The real planner, scheduler and commits, with simulated GPU workers and an S3 server on loopback.

A worker reads, computes and writes by delays alone, and stores nothing. Each call to it costs the driver
`CALL_SECONDS` of CPU time, in place of a call to Ray.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import threading
import time
from concurrent.futures import Future
from unittest import mock

import numpy as np

import spikeline
from spikeline.pipeline.executors.ray_executor import RayExecutor
from spikeline.pipeline.planning.placement import NodeResources
from spikeline.pipeline.planning.tasks import TaskResult
from spikeline.storage.store.source_checksums import SourceChecksum

LATENCY_SECONDS = 0.02  # of each S3 request
IMAGES_PER_SECOND = 2000  # of one worker
TASKS_PER_CHUNK = 2  # of `reconstruct`, which share the time equally
CALL_SECONDS = 0.001
MERGE_SECONDS = 1.0
GPUS_PER_NODE = 8
MAX_START_SECONDS = 60


def serve_s3(connection):
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    def respond_after_latency(environ, respond):
        time.sleep(LATENCY_SECONDS)
        return application(environ, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = DomainDispatcherApplication(create_backend_app)
    server = make_server("127.0.0.1", 0, respond_after_latency, threaded=True)
    connection.send(server.port)
    server.serve_forever()


@contextlib.contextmanager
def start_s3_server():
    """Run the server in another process, with the bucket `archive`, and put its settings in the environment."""
    import s3fs

    connection, child_connection = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve_s3, args=[child_connection], daemon=True)
    settings = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_DEFAULT_REGION": "us-east-1"}
    with mock.patch.dict(os.environ, settings, AWS_EC2_METADATA_DISABLED="true"):
        server.start()
        child_connection.close()
        try:
            os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{connection.recv()}"
            s3fs.S3FileSystem.clear_instance_cache()
            s3fs.S3FileSystem().mkdir("archive")
            yield
        finally:
            server.kill()


class SimulatedCluster(RayExecutor):
    """An executor with `worker_count` GPUs.

    Attributes:
        task_samples: For each task, the time and this process's CPU time at its submission, and the start and the end
            of its computation. Times are those of `time.monotonic`.
        first_task_times: When each worker got its first task, in ascending order.
    """

    def __init__(self, worker_count):
        super().__init__(
            [NodeResources(str(n), 64, GPUS_PER_NODE, 10**12) for n in range(worker_count // GPUS_PER_NODE)]
        )
        self.task_samples, self.first_task_times = [], []
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def place_new_workers(self, graph, placement):
        return []

    def start_worker(self, spec, config):
        return SimulatedWorker(self)

    def call_worker(self, end_time, result):
        """Return a future that gets `result` at `end_time`."""
        cpu_deadline = time.thread_time() + CALL_SECONDS
        while time.thread_time() < cpu_deadline:
            sum(range(1000))
        future = Future()
        self._loop.call_soon_threadsafe(self._loop.call_at, end_time, future.set_result, result)
        return future


class SimulatedWorker:
    """Computes one task at a time, while other tasks wait for their S3 requests."""

    def __init__(self, cluster):
        self._cluster, self._compute_end = cluster, 0
        self.startup_future = Future()
        self.startup_future.set_result({})

    def submit(self, task, intermediate_inputs):
        image_count = len(next(iter(task.stage_calls[-1].outputs.values())))
        now = time.monotonic()
        if not self._compute_end:
            self._cluster.first_task_times.append(now)
        start = max(now + CALL_SECONDS + LATENCY_SECONDS, self._compute_end)
        self._compute_end = start + image_count / IMAGES_PER_SECOND / TASKS_PER_CHUNK
        self._cluster.task_samples.append((now, time.process_time(), start, self._compute_end))
        # A write reads the commit record and puts a part. A stateful stage puts a checkpoint.
        request_count = 2 * len(task.writes) + sum(bool(call.state_spec) for call in task.stage_calls)
        result = TaskResult(
            source_checksums=[SourceChecksum(span.start, span.stop, 0) for span in task.checksum_ranges]
        )
        return self._cluster.call_worker(self._compute_end + request_count * LATENCY_SECONDS, result), None

    def submit_merge(self, merge):
        return self._cluster.call_worker(time.monotonic() + MERGE_SECONDS, None)

    def close(self):
        pass


def measure_utilization(worker_count, inputs, store, seconds, **options):
    """Run `reconstruct`, and measure `seconds` from when every worker has had a task, or from `MAX_START_SECONDS`."""

    class TimeLimitReached(BaseException):
        pass

    def get_window_start():
        times = cluster.first_task_times
        return min(times[-1] if len(times) == worker_count else np.inf, start_time + MAX_START_SECONDS)

    def stop_at_time_limit(event):
        if time.monotonic() > get_window_start() + seconds:
            raise TimeLimitReached

    cluster, start_time = SimulatedCluster(worker_count), time.monotonic()
    with (
        mock.patch("spikeline.pipeline.runner.select_executor", return_value=contextlib.nullcontext(cluster)),
        contextlib.suppress(TimeLimitReached),
    ):
        spikeline.run("reconstruct", inputs, store, size="400x250", insist=True, listener=stop_at_time_limit, **options)
        raise SystemExit("the recordings are too short for the measurement")
    start, samples = get_window_start(), np.array(cluster.task_samples)
    busy_seconds = np.diff(samples[:, 2:].clip(start, start + seconds)).sum()
    times, cpu_times, compute_starts, compute_ends = samples[
        (start <= samples[:, 0]) & (samples[:, 0] < start + seconds)
    ].T
    return {
        "images a chunk": round(np.median(compute_ends - compute_starts) * IMAGES_PER_SECOND * TASKS_PER_CHUNK),
        "start, s": start - start_time,
        "workers started": sum(task_time <= start for task_time in cluster.first_task_times),
        "busy, %": float(100 * busy_seconds / (worker_count * seconds)),
        "tasks/s": len(times) / seconds,
        "driver, cores": float(np.ptp(cpu_times) / np.ptp(times)),
        "driver, ms a task": float(1000 * np.ptp(cpu_times) / len(times)),
    }
