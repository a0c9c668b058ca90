"""Formats a graph as text or as a Mermaid flowchart."""

from __future__ import annotations

from spikeline.pipeline.graph.dag import RECORDING_EDGE, Graph, Node, get_producer_name


def format_text(graph: Graph) -> str:
    """Return one line for each node of `graph`, such as `image = tfp(spikes)  [saved]`."""
    name_width = max(map(len, graph.nodes))
    lines = []
    for node in graph.nodes.values():
        inputs = ", ".join(edge for edge in node.inputs.values() if edge != RECORDING_EDGE)
        tags = "".join(f"  [{tag}]" for tag in _list_tags(graph, node))
        lines.append(f"{node.name:{name_width}} = {node.type}({inputs}){tags}")
    return "\n".join(lines)


def format_mermaid(graph: Graph) -> str:
    """Return the source of a Mermaid flowchart of `graph`."""
    node_ids = {name: f"n{index}" for index, name in enumerate(graph.nodes)}
    lines = ["flowchart LR"]
    for node in graph.nodes.values():
        label = "<br>".join(map(_escape_label, [node.name, node.type, *_list_tags(graph, node)]))
        lines.append(f'  {node_ids[node.name]}["{label}"]')
        lines += [
            f'  {node_ids[get_producer_name(edge)]} -->|"{_escape_label(port)}"| {node_ids[node.name]}'
            for port, edge in node.inputs.items()
            if edge != RECORDING_EDGE
        ]
    return "\n".join(lines)


def _list_tags(graph: Graph, node: Node) -> list[str]:
    tags = []
    if node.stage.stateful:
        tags += ["stateful", "backward"] if node.stage.runs_backward() else ["stateful"]
    if node.resources:
        tags.append("dedicated workers")
    stored_edges = graph.save + graph.materialized_edges
    return tags + ["saved" if edge == node.name else f"saves {edge}" for edge in node.outputs if edge in stored_edges]


def _escape_label(text: str) -> str:
    """Replace the characters that Mermaid could interpret with entity codes."""
    return "".join(char if char.isalnum() or char in " _.-/" else f"#{ord(char)};" for char in text)
