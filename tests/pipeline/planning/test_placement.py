"""Workers for a graph on a cluster."""

import pytest

from spikeline.pipeline.graph.validation import load_graph
from spikeline.pipeline.planning.placement import NodeResources, Placement, assign_new_workers, assign_workers


@pytest.mark.parametrize(
    ("name", "resources", "gpus", "expected"),
    [
        ("full", {}, 4, [("", 1)] * 8),
        ("tfp", {}, 4, [("", 0)] * 4),
        ("full", {"gpus": 1, "replicas": 2}, 4, [("saliency", 1)] * 2 + [("", 1)] * 6),
        ("full", {"gpus": 0.25, "replicas": 3}, 1, [("saliency", 0.25)] * 3 + [("", 1)]),
        ("full", {"gpus": 1, "replicas": 2}, 1, [("saliency", 0.5)] * 2 + [("", 0.5)]),
        ("full", {"gpus": 1, "replicas": 2}, 0, [("saliency", 0)] * 2 + [("", 0)] * 4),
        ("full", {"gpus": 0}, 1, [("saliency", 0), ("", 1), ("", 1)]),
    ],
)
def test_workers_are_assigned_to_two_nodes(name, resources, gpus, expected):
    loaded = load_graph(name, {f"saliency.resources.{key}": value for key, value in resources.items()})
    workers = assign_workers(loaded, [NodeResources(id, 16, gpus, 10**11) for id in "ab"], "auto")
    assert [(worker.pool_name, worker.gpu_fraction) for worker in workers] == expected


@pytest.mark.parametrize(
    ("old_gpus", "new_gpus", "living_ids", "expected"),
    [
        (2, 3, "ab", [("b", "cuda")] * 3),
        (2, 3, "b", [("b", "cuda")]),  # two GPUs go to the replacements of the lost workers
        (2, 0, "ab", []),
        (2, 0, "b", []),
        (0, 3, "ab", [("b", "cpu")] * 2),
        (0, 0, "b", [("b", "cpu")] * 2),
    ],
)
def test_a_new_node_gets_workers_on_the_runs_kind_of_device(old_gpus, new_gpus, living_ids, expected):
    graph, old, new = (
        load_graph("full"),
        NodeResources("a", 16, old_gpus, 10**11),
        NodeResources("b", 16, new_gpus, 10**11),
    )
    placement = Placement("ray", tuple(assign_workers(graph, [old], "auto")), 0)
    workers = assign_new_workers(graph, [node for node in (old, new) if node.id in living_ids], [new], placement)
    assert [(worker.node.id, worker.device) for worker in workers] == expected
