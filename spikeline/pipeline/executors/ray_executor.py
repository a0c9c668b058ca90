"""Executors whose workers are Ray actors. Ray is imported only once a cluster is used."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from spikeline.pipeline.execution.worker_pool import WorkerClient
from spikeline.pipeline.executors.base import DRIVER_BYTES
from spikeline.pipeline.executors.ray_cluster import list_cluster_nodes, start_private_cluster
from spikeline.pipeline.graph.dag import Graph
from spikeline.pipeline.planning.placement import (
    NodeResources,
    Placement,
    WorkerSpec,
    assign_new_workers,
    assign_workers,
)
from spikeline.pipeline.planning.tasks import WorkerConfig

RAY_BYTES = 500_000_000  # resident in Ray's own processes
OBJECT_STORE_FRACTION = 0.2  # of the memory budget
# Ray refuses an object store of over 2 GiB on macOS, and of over 10 GB where /dev/shm is small.
MAX_OBJECT_STORE_BYTES, MAX_MULTI_GPU_OBJECT_STORE_BYTES = 2e9, 9e9


class RayExecutor:
    """Runs workers on a cluster that this process is connected to."""

    has_remote_workers = True

    def __init__(self, nodes: list[NodeResources]) -> None:
        self._nodes = nodes

    def place_workers(self, graph: Graph, device: str) -> Placement:
        return Placement("ray", tuple(assign_workers(graph, self._nodes, device)), DRIVER_BYTES + RAY_BYTES)

    def place_new_workers(self, graph: Graph, placement: Placement) -> list[WorkerSpec]:
        known_ids, self._nodes = {node.id for node in self._nodes}, list_cluster_nodes()
        new_nodes = [node for node in self._nodes if node.id not in known_ids]
        return assign_new_workers(graph, self._nodes, new_nodes, placement)

    def start(self) -> AbstractContextManager[object]:
        return nullcontext()

    def start_worker(self, spec: WorkerSpec, config: WorkerConfig) -> WorkerClient:
        from spikeline.pipeline.executors.ray_actor import RayWorkerClient

        return RayWorkerClient(spec, config)


class PrivateRayExecutor(RayExecutor):
    """Runs workers on a private cluster, which it starts on this machine."""

    def __init__(self, node: NodeResources, memory_bytes: int) -> None:
        super().__init__([node])
        self._memory_bytes = memory_bytes

    def place_new_workers(self, graph: Graph, placement: Placement) -> list[WorkerSpec]:
        return []

    def start(self) -> AbstractContextManager[object]:
        gpu_count = self._nodes[0].gpu_count
        limit = MAX_MULTI_GPU_OBJECT_STORE_BYTES if gpu_count > 1 else MAX_OBJECT_STORE_BYTES
        return start_private_cluster(gpu_count, int(min(OBJECT_STORE_FRACTION * self._memory_bytes, limit)))
