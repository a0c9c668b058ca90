"""Which stages run together in one task, so that their tensors never leave the device."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from spikeline.core.series import Series
from spikeline.pipeline.graph.dag import Graph, Node, get_producer_name
from spikeline.pipeline.planning.placement import Placement


@dataclass(frozen=True)
class FusedStages:
    """Stages that share a task, the worker pool that runs it, and whether any of them is stateful."""

    pool_name: str
    stage_names: tuple[str, ...]
    stateful: bool


def fuse_stages(
    graph: Graph,
    nodes: Iterable[Node],
    series: Mapping[str, Series],
    stored_edges: Collection[str],
    placement: Placement,
    *,
    fuse_stateful: bool,
) -> tuple[FusedStages, ...]:
    """Divide nodes into groups that share a task. Each group comes after the groups that it depends on.

    A node joins its producer if they have the same pool and read-outs, and it reads no context of that input.

    Args:
        graph: The graph that the nodes belong to.
        nodes: The nodes to compute, in topological order.
        series: By edge, its read-outs.
        stored_edges: The edges that are read from the store.
        placement: The workers.
        fuse_stateful: If false, stateless stages stay apart from stateful ones, so that other workers can run them.
    """

    def get_fusion_key(node: Node) -> tuple[object, ...]:
        return (
            placement.get_pool_name(node),
            series[node.first_edge].readouts,
            node.striding and node.striding.step,
            node.name if node.is_inlined else None,
            None if fuse_stateful else node.carries_state,
        )

    depths: dict[str, int] = {}
    nodes_by_key: dict[tuple[object, ...], list[Node]] = {}
    for node in nodes:
        depth = 0
        for edge, context in graph.get_task_inputs(node).items():
            if edge not in stored_edges and (producer := get_producer_name(edge)) in depths:
                is_direct = context == (0, 0) and edge in node.inputs.values()
                is_fused = is_direct and get_fusion_key(graph.nodes[producer]) == get_fusion_key(node)
                depth = max(depth, depths[producer] + (not is_fused))
        depths[node.name] = depth
        nodes_by_key.setdefault((depth, *get_fusion_key(node)), []).append(node)
    return tuple(
        FusedStages(
            placement.get_pool_name(members[0]),
            tuple(node.name for node in members),
            any(node.carries_state for node in members),
        )
        for members in sorted(nodes_by_key.values(), key=lambda members: depths[members[0].name])
    )
