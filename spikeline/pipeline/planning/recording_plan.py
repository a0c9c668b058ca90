"""How one recording is computed: the size of its tasks, and its passes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from spikeline.errors import ConfigError
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Node, get_producer_name
from spikeline.pipeline.planning.chunk_size import MemoryEstimate, estimate_memory, select_chunk_size
from spikeline.pipeline.planning.fusion import FusedStages, fuse_stages
from spikeline.pipeline.planning.placement import Placement
from spikeline.pipeline.planning.recording_status import RecordingStatus
from spikeline.pipeline.request import RunRequest

FORWARD, BACKWARD = 1, -1


@dataclass(frozen=True)
class PassPlan:
    """One traversal of a recording.

    Attributes:
        targets: The edges that it writes to the store.
        direction: The order of its chunks, `FORWARD` or `BACKWARD`.
        stored_edges: The edges that it reads instead of computing them: the recording, and finished outputs.
        nodes: The nodes that have tasks, in topological order. Views run inside their consumers' tasks.
        groups: Those nodes, divided into the sets that share a task.
    """

    targets: tuple[str, ...]
    direction: int
    stored_edges: frozenset[str]
    nodes: tuple[Node, ...]
    groups: tuple[FusedStages, ...]


@dataclass(frozen=True)
class RecordingPlan:
    """Everything that the scheduler needs to compute one recording.

    Attributes:
        status: The recording and its outputs, when the plan was made.
        chunk_size: The number of read-outs in a task; 0 if nothing is computed.
        memory: The memory that it needs; None if nothing is computed.
        passes: The passes, in the order in which they run.
    """

    status: RecordingStatus
    chunk_size: int = 0
    memory: MemoryEstimate | None = None
    passes: tuple[PassPlan, ...] = ()


def plan_recording(
    request: RunRequest, status: RecordingStatus, placement: Placement, *, fuse_stateful: bool
) -> RecordingPlan:
    """Plan the unfinished outputs of one recording. `fuse_stateful` is passed to `fuse_stages`.

    Raises:
        SpikelineError: The recording does not fit in memory, or the graph cannot be ordered into passes.
    """
    if not status.unfinished_edges:
        return RecordingPlan(status)
    chunk_size = select_chunk_size(request, status, placement)
    passes = tuple(plan_passes(status, placement, fuse_stateful=fuse_stateful))
    return RecordingPlan(status, chunk_size, estimate_memory(request, status, placement, chunk_size), passes)


def plan_passes(status: RecordingStatus, placement: Placement, *, fuse_stateful: bool) -> Iterator[PassPlan]:
    """Yield the passes that finish the outputs of `status`, in the order in which they must run."""
    graph = status.graph
    unfinished, stored_edges = status.unfinished_edges, status.reusable_edges | {RECORDING_EDGE}
    while unfinished:
        # An edge is ready once everything that it needs from the opposite direction is in the store.
        pending_inputs = set(unfinished) & set(graph.materialized_edges)
        ready = {
            edge: graph.directions[get_producer_name(edge)]
            for edge in unfinished
            if all(pending_inputs.isdisjoint(n.inputs.values()) for n in graph.get_upstream_nodes([edge], stored_edges))
        }
        direction = BACKWARD if BACKWARD in ready.values() else FORWARD
        targets = tuple(edge for edge, edge_direction in ready.items() if edge_direction != -direction)
        upstream = graph.get_upstream_nodes(targets, stored_edges)
        nodes = tuple(node for node in upstream if not node.is_inlined or node.name in targets)
        for node in nodes:
            if node.carries_state and graph.directions[node.name] != direction:
                raise ConfigError(
                    f"the result of {node.name!r} is needed in the other direction, and cannot be read back from the "
                    "store as intervals; make those with the `interval` stage"
                )
        groups = fuse_stages(graph, nodes, status.series, stored_edges, placement, fuse_stateful=fuse_stateful)
        yield PassPlan(targets, direction, stored_edges, nodes, groups)
        unfinished = [edge for edge in unfinished if edge not in targets]
        stored_edges |= status.select_readable_edges(targets)
