"""Real components for the tests, all on loopback: a two-node Ray cluster and an S3 server."""

import contextlib
import logging
import os
import random
import secrets
import tempfile
import threading
import time
from unittest import mock

import psutil

from spikeline.pipeline.executors.ray_cluster import apply_private_settings

PROCESS_MARKER_VARIABLE = (
    "SPIKELINE_TEST_MARK"  # inherited by every process that a test starts, however it is re-parented
)


def find_marked_processes(marker):
    """The living processes that have `marker` in their environment, apart from this one."""
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(PROCESS_MARKER_VARIABLE) == marker:
                processes.append(process)
    return processes


def kill_processes(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


class TwoNodeCluster:
    NODE = {"num_cpus": 1, "num_gpus": 1, "memory": 8 * 10**9, "object_store_memory": 10**8}

    def __init__(self, cluster):
        self._cluster = cluster
        cluster.add_node(include_dashboard=False, **self.NODE)
        self._second = cluster.add_node(**self.NODE)
        self.address = cluster.address

    def kill_second_node(self):
        self._cluster.remove_node(self._second, allow_graceful=False)

    def restore_second_node(self):
        self._second = self._cluster.add_node(**self.NODE)

    def add_node(self):
        """Add a node, and return a function that removes it."""
        node = self._cluster.add_node(**self.NODE)
        return lambda: self._cluster.remove_node(node)

    @property
    def second_node_id(self):
        return self._second.node_id


@contextlib.contextmanager
def start_two_node_cluster(**environment):
    """As private as the product's own start. Each node has one logical GPU."""
    from ray.cluster_utils import Cluster

    marker = secrets.token_hex(8)
    # Ray's socket paths must be short.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as directory,
        apply_private_settings(),
    ):
        health_check_settings = {"RAY_health_check_period_ms": "1000", "RAY_health_check_initial_delay_ms": "1000"}
        os.environ.update(
            health_check_settings,
            RAY_TMPDIR=directory,
            RAY_prestart_worker_first_driver="0",
            **{PROCESS_MARKER_VARIABLE: marker},
            **environment,
        )
        cluster = Cluster()
        try:
            yield TwoNodeCluster(cluster)
        finally:
            cluster.shutdown()
            kill_processes(find_marked_processes(marker))


class FlakyS3:
    """A Moto server that fails each request with `failure_probability`."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self._moto = DomainDispatcherApplication(create_backend_app)
        self._random = random.Random(0)
        self.failure_probability = 0.0
        self.failure_count = 0

    def __call__(self, environ, respond):
        if self._random.random() >= self.failure_probability:
            return self._moto(environ, respond)
        self.failure_count += 1
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond("500 Internal Server Error", [("Content-Type", "application/xml")])
        return [b"<Error><Code>InternalError</Code><Message>try again</Message></Error>"]


@contextlib.contextmanager
def start_s3_server():
    """With the bucket `spikes`, and the credentials in the environment."""
    import s3fs
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app = FlakyS3()
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "test-key-id",
        "AWS_SECRET_ACCESS_KEY": "test-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",  # so that the retries under test are the product's
    }
    try:
        with mock.patch.dict(os.environ, settings):
            s3fs.S3FileSystem.clear_instance_cache()
            s3fs.S3FileSystem().makedirs("spikes", exist_ok=True)  # the servers of one process share their buckets
            yield app
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
        server.shutdown()
