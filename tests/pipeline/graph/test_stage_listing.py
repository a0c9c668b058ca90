import json

import jsonschema

from spikeline.config.yaml_loader import load_yaml
from spikeline.pipeline.graph.loader import BUILT_IN_GRAPHS, list_built_in_graphs
from spikeline.pipeline.graph.stage_listing import build_graph_schema, describe_stage
from spikeline.pipeline.graph.validation import check_graph


def test_built_in_graphs_pass_validation_and_the_json_schema():
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(build_graph_schema())))
    for name in list_built_in_graphs():
        check_graph(name, (400, 250))
        validator.validate(load_yaml((BUILT_IN_GRAPHS.directory / f"{name}.yaml").read_bytes(), name)[0])
    for entry in ({"type": "tfp", "params": {"windw": 3}}, {"type": "tpf"}, {"type": "tfp", "inputs": {"a": "b"}}):
        assert not validator.is_valid({"stages": {"image": entry}})


def test_stage_description_lists_ports_and_parameters():
    assert describe_stage("tfp").splitlines()[::2] == [
        "tfp(spikes) -> image",
        "    window = 41: an odd number of read-outs, centered on the image",
    ]
