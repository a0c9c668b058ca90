"""Which workers a run has, and on which nodes."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle

from spikeline.core.range_set import ceil_div
from spikeline.pipeline.graph.dag import Graph, Node
from spikeline.stages.runtime.gpu_devices import make_cuda_unavailable_error

SHARED_POOL = ""  # the pool of every stage that has no `resources`
CORES_PER_WORKER = 8  # past this, more processes gain more than more threads
GPU_FRACTION_STEPS = 10_000  # Ray counts resources in these parts


@dataclass(frozen=True)
class NodeResources:
    """One machine. `memory_bytes` is what a run may use by default."""

    id: str
    cpu_count: int
    gpu_count: int
    memory_bytes: int


@dataclass(frozen=True)
class WorkerSpec:
    """One worker: its pool, its node, its fraction of one GPU, and its threads."""

    pool_name: str
    node: NodeResources
    gpu_fraction: float
    thread_count: int

    @property
    def device(self) -> str:
        return "cuda" if self.gpu_fraction else "cpu"


@dataclass(frozen=True)
class Placement:
    """The workers of a run.

    Attributes:
        executor_name: "local" or "ray".
        workers: One entry for each worker.
        overhead_bytes: The memory that the driver and the executor need on a node, beside the workers.
    """

    executor_name: str
    workers: tuple[WorkerSpec, ...]
    overhead_bytes: int

    @cached_property
    def pool_names(self) -> frozenset[str]:
        return frozenset(worker.pool_name for worker in self.workers)

    @cached_property
    def device(self) -> str:
        return "cuda" if any(worker.gpu_fraction for worker in self.workers) else "cpu"

    def get_pool_name(self, node: Node) -> str:
        """Return the pool that runs `node`: its own if it has one, or else the shared pool."""
        return node.name if node.name in self.pool_names else SHARED_POOL


@dataclass(frozen=True)
class _WorkerRequest:
    pool_name: str
    gpu_fraction: float
    thread_count: int | None = None  # None takes an equal part of the node's cores


def requires_gpu(node: Node) -> bool:
    """Return whether `node` runs on a GPU when there is one."""
    return bool(node.resources.gpus) if node.resources and node.resources.gpus is not None else node.stage.uses_gpu


def assign_local_worker(graph: Graph, machine: NodeResources, device: str) -> list[WorkerSpec]:
    """Return the one worker that runs all of `graph` in the driver's process."""
    uses_gpu = _count_gpus([machine], device) and any(map(requires_gpu, graph.nodes.values()))
    return [WorkerSpec(SHARED_POOL, machine, 1 if uses_gpu else 0, machine.cpu_count)]


def assign_workers(graph: Graph, machines: list[NodeResources], device: str) -> list[WorkerSpec]:
    """Return the workers of `graph` on a cluster.

    Stages with `resources` get what they ask for, and the others share one worker on each remaining GPU. Workers that
    ask for more GPUs than exist share them evenly, so that every graph runs on a laptop.

    Args:
        graph: The nodes to run.
        machines: The cluster's nodes.
        device: "auto", "cpu" or "cuda".
    """
    gpu_count = _count_gpus(machines, device)
    requests: list[_WorkerRequest] = []
    for node in graph.nodes.values():
        if resources := node.resources:
            gpu_fraction = (resources.gpus or 1) if gpu_count and requires_gpu(node) else 0
            requests += [_WorkerRequest(node.name, gpu_fraction, resources.cpus)] * resources.replicas
    # Each machine appears once for every `CORES_PER_WORKER` cores, interleaved with the others.
    rounds = range(max(ceil_div(machine.cpu_count, CORES_PER_WORKER) for machine in machines))
    cpu_slots = [m for index in rounds for m in machines if index * CORES_PER_WORKER < m.cpu_count] or machines
    shared_nodes = [node for node in graph.nodes.values() if not node.resources]
    if gpu_count and any(map(requires_gpu, shared_nodes)):
        requests += [_WorkerRequest(SHARED_POOL, 1)] * max(1, gpu_count - _count_requested_gpus(requests))
    elif any(not node.is_inlined or node.name in graph.save for node in shared_nodes):
        requests += [_WorkerRequest(SHARED_POOL, 0)] * len(cpu_slots)
    if gpu_count and _count_requested_gpus(requests) > gpu_count:
        # Ray packs fractions onto the first GPU that has room, so use the largest fraction that fits.
        workers_per_gpu = ceil_div(sum(request.gpu_fraction > 0 for request in requests), gpu_count)
        fraction = GPU_FRACTION_STEPS // workers_per_gpu / GPU_FRACTION_STEPS
        requests = [replace(request, gpu_fraction=request.gpu_fraction and fraction) for request in requests]
    gpu_machines, cpu_machines = cycle([m for m in machines for _ in range(m.gpu_count)]), cycle(cpu_slots)
    assigned = [next(gpu_machines if request.gpu_fraction else cpu_machines) for request in requests]
    worker_counts = Counter(assigned)
    return [
        WorkerSpec(
            request.pool_name,
            machine,
            request.gpu_fraction,
            request.thread_count or max(1, machine.cpu_count // worker_counts[machine]),
        )
        for request, machine in zip(requests, assigned, strict=True)
    ]


def assign_new_workers(
    graph: Graph, machines: list[NodeResources], new_machines: list[NodeResources], placement: Placement
) -> list[WorkerSpec]:
    """Return the shared workers to add to `placement`, now that the cluster's `machines` include `new_machines`.

    The run keeps its kind of device, so that its rounding does not change.
    """
    if not new_machines or not (shared := [spec for spec in placement.workers if spec.pool_name == SHARED_POOL]):
        return []
    specs = assign_workers(graph, machines, "auto" if placement.device == "cuda" else "cpu")
    specs = [spec for spec in specs if spec.pool_name == SHARED_POOL and spec.device == shared[0].device]
    if shared[0].device == "cpu":
        return [spec for spec in specs if spec.node in new_machines]
    # Ray chooses a GPU worker's node, and gives a new GPU first to the replacement of a worker that has died.
    specs.sort(key=lambda spec: spec.node in new_machines)
    return specs[len(shared) :]


def _count_requested_gpus(requests: list[_WorkerRequest]) -> int:
    """A fraction cannot span two GPUs, so equal fractions are packed together."""
    counts = Counter(request.gpu_fraction for request in requests if request.gpu_fraction)
    return sum(ceil_div(count, math.floor(1 / fraction)) for fraction, count in counts.items())


def _count_gpus(machines: list[NodeResources], device: str) -> int:
    gpu_count = 0 if device == "cpu" else sum(machine.gpu_count for machine in machines)
    if device == "cuda" and not gpu_count:
        raise make_cuda_unavailable_error()
    return gpu_count
