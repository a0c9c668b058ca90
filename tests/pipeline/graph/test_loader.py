from spikeline.pipeline.graph.validation import load_graph


def test_extends_and_overrides_resolve_paths_against_their_source(tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.yaml").write_text("extends: full\nstages: {flow: {params: {weights: w, iterations: 2}}}")
    (tmp_path / "b.yaml").write_text(
        "extends: base/a.yaml\nstages: {saliency: null, initial: {type: tfi, inputs: {intervals: intervals}}}\n"
        "save: [image]"
    )
    monkeypatch.chdir(tmp_path / "base")
    overrides = {"flow.iterations": 3, "image.weights": "../v", "flow.resources.replicas": 2}
    nodes = load_graph("../b.yaml", overrides).nodes
    assert set(nodes) == {"spikes", "intervals", "initial", "flow", "image"}
    assert (nodes["initial"].type, nodes["flow"].stage.iterations, nodes["flow"].resources.replicas) == ("tfi", 3, 2)
    assert nodes["flow"].stage.weights.resolve() == tmp_path / "base/w"
    assert nodes["image"].stage.weights.resolve() == tmp_path / "v"
