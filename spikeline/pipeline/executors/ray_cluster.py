"""Starts a private Ray cluster, or connects to the user's."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import psutil

from spikeline.errors import ResourceError
from spikeline.parameters import format_parameter
from spikeline.pipeline.planning.placement import NodeResources

CONNECT_TIMEOUT_SECONDS = 10
EXIT_TIMEOUT_SECONDS = 3
# A socket's path may have 103 bytes on macOS. Ray adds up to 68 to its directory's, whose own name adds 13.
MAX_SESSION_PARENT_BYTES = 22
LOGGING_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR}


@contextlib.contextmanager
def apply_private_settings() -> Iterator[None]:
    """Make a cluster that starts in this context listen on loopback only, require a token, and have no API server.

    By default Ray listens on the routable address, and its API server asks cloud metadata addresses even with the
    dashboard off. All settings are restored afterwards, so that none of it reaches a user's own cluster.
    """
    # Import before the environment changes, or Ray's constants would keep the private values permanently.
    from ray._private import ray_constants
    from ray._private.authentication_test_utils import reset_auth_token_state
    from ray._private.node import Node

    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_worker_niceness": "0",  # by default any other process would starve the workers
        "MALLOC_ARENA_MAX": "1",  # networks reuse their scratch memory only from glibc's main heap
    }
    with contextlib.ExitStack() as stack:
        stack.callback(reset_auth_token_state)
        # `patch.object` fails if a Ray release moves one of these, where an assignment would do nothing.
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        stack.enter_context(mock.patch.object(Node, "start_api_server", return_value=None))
        reset_auth_token_state()
        yield


@contextlib.contextmanager
def start_private_cluster(gpu_count: int, object_store_bytes: int) -> Iterator[None]:
    """Run a one-node cluster with `gpu_count` GPUs for the duration of the context, and leave no process behind."""
    import ray

    earlier_children = set(psutil.Process().children())
    with (
        apply_private_settings(),
        _create_temporary_directory(_choose_session_parent()) as session_directory,
        _create_temporary_directory(tempfile.gettempdir()) as spill_directory,
    ):
        directories: dict[str, Any] = {"_temp_dir": session_directory, "object_spilling_directory": spill_directory}
        try:
            # With no CPUs to hand out, Ray starts no idle workers.
            resources: dict[str, Any] = {
                "num_cpus": 0,
                "num_gpus": gpu_count,
                "object_store_memory": object_store_bytes,
            }
            with _preserve_sigterm_handler():
                ray.init(address="local", include_dashboard=False, **resources, **directories, **LOGGING_OPTIONS)
            ray_processes = set(psutil.Process().children()) - earlier_children
        except BaseException as error:
            _shut_down(set(psutil.Process().children()) - earlier_children)
            if type(error) is Exception:  # Ray's own timeouts, as on an overloaded machine
                remedy = f"repeat the command, or give {format_parameter('executor', 'local')}"
                raise ResourceError(f"Ray did not start ({error}); {remedy}") from None
            raise
        try:
            yield
        finally:
            _shut_down(ray_processes)


def _choose_session_parent() -> str:
    """Return the user's temporary directory, if Ray's sockets fit under it."""
    preferred = os.path.abspath(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
    return preferred if len(os.fsencode(preferred)) <= MAX_SESSION_PARENT_BYTES else "/tmp"


def _create_temporary_directory(parent: str) -> tempfile.TemporaryDirectory[str]:
    try:
        os.makedirs(parent, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise ResourceError(
            f"cannot create Ray's directory in {parent}: {error.strerror}; "
            f"set RAY_TMPDIR to a writable path of at most {MAX_SESSION_PARENT_BYTES} bytes"
        ) from None


@contextlib.contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """`ray.init` replaces the program's handler with one that exits. It stays only if the program had none."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _shut_down(children: set[psutil.Process]) -> None:
    """Ray's agents outlive `ray.shutdown` by some seconds, so they are ended here."""
    import ray

    descendants = set(children)
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants |= set(child.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(children, EXIT_TIMEOUT_SECONDS)
        deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
        while any(map(_is_alive, descendants)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    """A zombie counts as dead: init must reap an orphan, which in a container may never happen."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def connect_to_cluster(address: str | None) -> Iterator[list[NodeResources]]:
    """Yield the nodes of the cluster at `address`, or of the one that this process is already connected to."""
    import ray

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            assert address
            try:
                _check_connection(address)
                with _preserve_sigterm_handler():
                    ray.init(address=address, **LOGGING_OPTIONS)
            except Exception as error:
                raise ResourceError(f"cannot join the Ray cluster at {address}: {str(error).strip()}") from None
            stack.callback(ray.shutdown)
        yield list_cluster_nodes()


def list_cluster_nodes() -> list[NodeResources]:
    """Return the living nodes of the cluster that this process is connected to."""
    import ray

    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"])
    return [
        NodeResources(node["NodeID"], *(int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory")))
        for node in nodes
    ]


def get_job_address() -> str | None:
    """Return the address of the cluster whose Jobs API has started this process, if one has."""
    # RAY_ADDRESS alone does not suffice: users set it to a dashboard's URL for the `ray job` command.
    return os.environ.get("RAY_ADDRESS") if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None


def _check_connection(address: str) -> None:
    """Fail quickly if this host cannot join a cluster at `address`. Ray itself would retry for minutes."""
    from ray._private.services import find_node_ids

    if address == "local":
        raise ValueError(f"that would start a Ray that is not private; leave {format_parameter('address')} out")
    remedy = "run the command on one of the cluster's nodes, or submit it with `ray job submit`"
    if "://" in address:
        raise ValueError(f"expected HOST:PORT of the head node, not the URL of Ray Client or a dashboard; {remedy}")
    if (parts := urlsplit(f"//{address}")).port:
        socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_SECONDS).close()
    if not find_node_ids():
        raise ValueError(f"no Ray node runs on this host, and a driver needs one; {remedy}")
