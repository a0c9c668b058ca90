"""Chooses the executor of a run."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from spikeline.core.events import Listener, NoticeEvent
from spikeline.pipeline.executors.base import Executor
from spikeline.pipeline.executors.local import LocalExecutor
from spikeline.pipeline.executors.local_resources import get_local_resources
from spikeline.pipeline.executors.ray_cluster import connect_to_cluster, get_job_address
from spikeline.pipeline.executors.ray_executor import PrivateRayExecutor, RayExecutor
from spikeline.pipeline.graph.dag import Graph
from spikeline.pipeline.planning.placement import requires_gpu
from spikeline.pipeline.planning.recording_status import RecordingStatus
from spikeline.pipeline.request import RunRequest
from spikeline.stages.runtime import gpu_devices

RAY_STARTUP_SECONDS = 6  # a shorter job runs in this process
CORES_PER_GPU = 100  # roughly the number of cores that compute as fast as one GPU


@contextmanager
def select_executor(
    request: RunRequest, graph: Graph, statuses: Sequence[RecordingStatus], listener: Listener
) -> Iterator[Executor]:
    """Yield the executor, and keep a connection to the user's cluster open meanwhile.

    Args:
        request: Its `executor`, `address` and `device` are the user's choices.
        graph: The nodes that must run.
        statuses: The recordings, whose remaining work decides whether starting Ray pays off.
        listener: Told about GPUs that cannot be used.
    """
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    address = request.address or get_job_address()
    uses_cluster = bool(address or is_connected) and request.executor != "local"
    if uses_cluster and graph.nodes:
        with connect_to_cluster(address) as nodes:
            yield RayExecutor(nodes)
        return
    needs_gpu = any(map(requires_gpu, graph.nodes.values()))
    detect_gpus = bool(graph.nodes) and (request.device == "cuda" or (request.device == "auto" and needs_gpu))
    machine = get_local_resources(detect_gpus=detect_gpus)
    if detect_gpus and (problem := gpu_devices.describe_unusable_gpus()):
        if request.device == "cuda" and not machine.gpu_count:
            raise gpu_devices.UnusableGpuError(problem)
        listener(NoticeEvent(problem if machine.gpu_count else f"{problem}; running on the CPU"))
    core_seconds = sum(status.estimate_seconds_per_readout() * status.count_remaining_readouts() for status in statuses)
    seconds = core_seconds / (CORES_PER_GPU if machine.gpu_count and needs_gpu else machine.cpu_count)
    if graph.nodes and (request.executor == "ray" or (request.executor == "auto" and seconds > RAY_STARTUP_SECONDS)):
        yield PrivateRayExecutor(machine, request.memory_bytes or machine.memory_bytes)
    else:
        yield LocalExecutor(machine)
