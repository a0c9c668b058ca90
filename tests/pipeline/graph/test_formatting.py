from spikeline.pipeline.graph.formatting import format_mermaid, format_text
from spikeline.pipeline.graph.validation import load_graph


def test_text_and_mermaid_show_edges_and_tags():
    graph = load_graph("flow-network")
    assert format_text(graph).splitlines()[-1] == "flow      = flow(intervals)  [stateful]  [saved]"
    assert 'n1 -->|"intervals"| n2' in format_mermaid(graph)
