"""The number of read-outs in a task, and the memory that tasks of that size need."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from spikeline.core.range_set import ceil_div
from spikeline.core.series import CLIP_STRIDE, Series
from spikeline.core.units import format_bytes, parse_readouts
from spikeline.errors import ParameterError, ResourceError
from spikeline.parameters import format_parameter
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Node, get_producer_name
from spikeline.pipeline.planning.placement import Placement
from spikeline.pipeline.planning.recording_graph import has_streams
from spikeline.pipeline.planning.recording_status import RecordingStatus
from spikeline.pipeline.planning.sparse_reading import count_read_readouts
from spikeline.pipeline.planning.tasks import MAX_TASKS_PER_WORKER
from spikeline.pipeline.request import RunRequest

CPU_CHUNK_BYTES, GPU_CHUNK_BYTES = 64e6, 256e6  # of a task's inputs and outputs together, without their context
MIN_SIZE_OVER_CONTEXT = 3  # each task reads its context again, so a chunk of large frames must not be mostly context
MAX_CHUNK_SECONDS = 10  # of work on one core, which is about what a crash costs
MIN_STREAM_ITEMS = 4  # in a chunk, because consecutive clips of a stream share work, and each stream has a checkpoint
MAX_CHUNK_DOUBLINGS = 20
WORKER_BYTES, TORCH_BYTES = 200e6, 500e6  # resident before any data


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that a run needs on one node, and the bytes that it may use there."""

    required_bytes: int
    budget_bytes: int


def select_chunk_size(request: RunRequest, status: RecordingStatus, placement: Placement) -> int:
    """Return the number of read-outs in a task: the largest candidate that fits the memory budget.

    Raises:
        ResourceError: No candidate fits.
        ParameterError: The requested chunk size or segment count cannot be used.
    """
    resumed = (status.current_outputs.get(edge) for edge in status.unfinished_edges)
    recorded_sizes = [out.record.task_readout_count for out in resumed if out and out.record.committed_items]
    if recorded_sizes:
        candidates = [math.lcm(status.chunk_alignment, *recorded_sizes)]
    elif request.chunk is not None:
        if not (readout_count := parse_readouts(request.chunk, status.rate)):
            raise ParameterError(f"{format_parameter('chunk')} must be at least one read-out, not {request.chunk}")
        candidates = [ceil_div(readout_count, status.chunk_alignment) * status.chunk_alignment]
    else:
        candidates = _list_default_sizes(status, placement.device)
    if len(status.segments) > 1:
        candidates = [math.gcd(size, status.warm_up_readouts) for size in candidates]
        for recorded_size in recorded_sizes:
            if candidates[0] % recorded_size:
                raise ParameterError(
                    f"an unfinished output has chunks of {recorded_size} read-outs, which do not divide the "
                    f"{candidates[0]} that segments need; finish it without {format_parameter('segments')}"
                )
    for size in candidates:
        memory = estimate_memory(request, status, placement, size)
        if memory.required_bytes <= memory.budget_bytes:
            return size
    frame = status.series[RECORDING_EDGE]
    can_be_smaller = size > status.chunk_alignment and not recorded_sizes
    raise ResourceError(
        f"{frame.width}x{frame.height} frames in chunks of {size} read-outs need about "
        f"{format_bytes(memory.required_bytes)} of memory, and the budget is {format_bytes(memory.budget_bytes)}; "
        f"raise {format_parameter('memory')}" + (f", or lower {format_parameter('chunk')}" if can_be_smaller else "")
    )


def estimate_memory(
    request: RunRequest, status: RecordingStatus, placement: Placement, chunk_size: int
) -> MemoryEstimate:
    """Return the estimate for the node with the least memory to spare, for tasks of `chunk_size` read-outs."""
    frame = status.series[RECORDING_EDGE]
    # A task holds its data twice, as read and as decoded or quantized, and its own chunk once more, compressed.
    task_bytes = 2 * _estimate_task_bytes(status, chunk_size) + _estimate_task_bytes(status, chunk_size, context=False)
    data_bytes = MAX_TASKS_PER_WORKER * task_bytes
    bytes_by_node: Counter[str] = Counter()
    for worker in placement.workers:
        nodes = [node for node in status.nodes_to_compute if placement.get_pool_name(node) == worker.pool_name]
        scratch_bytes = max((_estimate_scratch_bytes(node, frame) for node in nodes), default=0)
        library_bytes = WORKER_BYTES + TORCH_BYTES * any(node.stage.uses_gpu for node in nodes)
        bytes_by_node[worker.node.id] += int(library_bytes + scratch_bytes + data_bytes)
    estimates = (
        MemoryEstimate(placement.overhead_bytes + bytes_by_node[node.id], request.memory_bytes or node.memory_bytes)
        for node in {worker.node for worker in placement.workers}
    )
    return max(estimates, key=lambda estimate: estimate.required_bytes - estimate.budget_bytes)


def _estimate_scratch_bytes(node: Node, frame: Series) -> int:
    region = node.region or frame.region
    return node.stage.scratch_per_pixel * region.height * region.width


def _list_default_sizes(status: RecordingStatus, device: str) -> list[int]:
    """Return the chunk sizes within the limits on a task's time and data, largest first."""
    alignment, on_cpu = status.chunk_alignment, device == "cpu"
    max_size = MAX_CHUNK_SECONDS / max(status.estimate_seconds_per_readout(), 1e-12) if on_cpu else math.inf
    if has_streams(status.nodes_to_compute):
        max_size = max(max_size, MIN_STREAM_ITEMS * CLIP_STRIDE)
    max_bytes = CPU_CHUNK_BYTES if on_cpu else GPU_CHUNK_BYTES
    max_bytes_with_context = MIN_SIZE_OVER_CONTEXT * _estimate_task_bytes(status, alignment)

    def is_small_enough(size: int) -> bool:
        return size <= max_size and (
            _estimate_task_bytes(status, size, context=False) <= max_bytes
            or _estimate_task_bytes(status, size) <= max_bytes_with_context
        )

    sizes = (alignment << doublings for doublings in range(MAX_CHUNK_DOUBLINGS, 0, -1))
    return [*filter(is_small_enough, sizes), alignment]


def _estimate_task_bytes(status: RecordingStatus, chunk_size: int, *, context: bool = True) -> int:
    """Return the size of all the edges that a chunk holds in memory, with or without their `context`."""
    nodes = status.nodes_to_compute
    context_by_edge = {
        edge: 0 for node in nodes for edge in node.outputs if not node.is_inlined or edge in status.persisted_edges
    }
    for node in nodes:
        for edge, sides in status.graph.get_task_inputs(node).items():
            context_by_edge[edge] = max(context_by_edge.get(edge, 0), sum(sides) if context else 0)
    total, computed_series = 0, status.graph.get_computed_series(status.series)
    for edge, context_length in context_by_edge.items():
        series, readout_count = computed_series[edge], min(chunk_size + context_length, len(status.context.readouts))
        if edge == RECORDING_EDGE:
            item_count = count_read_readouts(status.graph, nodes, readout_count)
        else:
            items_per_window = status.graph.nodes[get_producer_name(edge)].items_per_window
            item_count = ceil_div(readout_count, series.readouts.step) * items_per_window
        total += item_count * series.item_bytes
    return total
