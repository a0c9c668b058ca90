"""Fingerprints: two outputs with the same one hold the same result."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from spikeline.core.hashing import hash_json
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Graph, Node, get_port_name
from spikeline.pipeline.request import RunRequest
from spikeline.stages.preprocessing.interval import Interval
from spikeline.stages.strided_invocation import StrideMethod
from spikeline.storage.readers.base import Recording


class Fingerprints:
    """The fingerprint of every edge. Stores hold these hashes, so the keys that they cover are literal."""

    def __init__(
        self,
        request: RunRequest,
        recording: Recording,
        readouts: range,
        segment_identity: dict[str, int],
        stages_with_source_context: Collection[str],
        graph: Graph | None = None,
        rate: float | None = None,
    ) -> None:
        self._graph, layout = graph or request.graph, recording.layout
        self._source_identity = recording.identity | {
            "width": layout.width,
            "height": layout.height,
            "row_bits": layout.row_bits,
            "bottom_up": layout.bottom_up,
            "msb_first": layout.msb_first,
            "records": layout.records,
            "start": readouts.start,
            "stop": readouts.stop,
        }
        self.source_recipe = {f"source.{key}": value for key, value in self._source_identity.items()}
        self._node_identities = {
            name: request.stage_identities[name]
            | (segment_identity if node.carries_state else {})
            | ({"(rate)": rate} if node.stage.uses_rate and rate else {})
            | _get_stride_identity(node)
            | _get_crop_identity(node, self._graph)
            | ({"(context)": "beyond start and stop"} if name in stages_with_source_context else {})
            for name, node in self._graph.nodes.items()
        }
        # Node names are not hashed, so that renaming one recomputes nothing.
        self.by_edge = {RECORDING_EDGE: hash_json(self._source_identity)}
        for name, node in self._graph.nodes.items():
            inputs = {port: self.by_edge[edge] for port, edge in node.inputs.items()}
            self.by_edge[name] = hash_json([self._node_identities[name], inputs])
            self.by_edge |= {
                edge: hash_json([self.by_edge[name], get_port_name(edge)]) for edge in node.outputs if edge != name
            }

    def get_recipe(self, edge: str) -> dict[str, Any]:
        """Return all that the fingerprint of `edge` covers, as "STAGE.PARAM": value."""
        identities = {node.name: self._node_identities[node.name] for node in self._graph.get_upstream_nodes([edge])}
        entries = {f"{name}.{key}": value for name, values in identities.items() for key, value in values.items()}
        return entries | self.source_recipe


def _get_stride_identity(node: Node) -> dict[str, Any]:
    if not node.striding:
        return {}
    identity: dict[str, Any] = {"(stride)": node.striding.stride}
    if node.stage.stateful:
        split = node.striding.split
        warm_up = split.window[node.stage.runs_backward()]
        methods = {StrideMethod.DIRECT: "one", StrideMethod.STREAMS: "interleaved", StrideMethod.WINDOWS: warm_up}
        identity["(state)"] = methods[split.method]
    return identity


def _get_crop_identity(node: Node, graph: Graph) -> dict[str, Any]:
    """The margin of `decode` and `interval` depends on their consumers, and does not affect any pixel."""
    if node.reads_recording and graph.crop:
        return {"(crop)": str(graph.crop)}
    if node.region in (None, graph.crop) or isinstance(node.stage, Interval):
        return {}
    return {"(computed pixels)": str(node.region), "(stored pixels)": str(node.stored_region)}


def describe_differences(stored: dict[str, Any], expected: dict[str, Any]) -> str:
    """Return one line that says why the `stored` and the `expected` recipe have different fingerprints."""

    def list_stages(recipe: dict[str, Any]) -> list[str]:
        return [
            f"{key.partition('.')[0]}: {code.partition(' ')[0]}"
            for key, code in recipe.items()
            if key.endswith(".(code)")
        ]

    def describe_change(key: str) -> str:
        if key.endswith(".(code)"):
            return f"the code of {key.partition('.')[0]}, or a module that it imports, has changed"
        return f"{key} was {stored.get(key, 'unset')!s:.40}, is {expected.get(key, 'unset')!s:.40}"

    if sorted(list_stages(stored)) != sorted(list_stages(expected)):
        return f"it was made by other stages ({', '.join(list_stages(stored)) or 'none'})"
    changed = [
        key
        for key in sorted(stored.keys() | expected.keys())
        if hash_json(stored.get(key)) != hash_json(expected.get(key))
    ]
    return "; ".join(map(describe_change, changed[:4])) or "its stages are connected differently"
