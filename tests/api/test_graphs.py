import json

import pytest
from typer.testing import CliRunner

import spikeline
from spikeline.cli.main import app


def get_command_output(*arguments):
    return CliRunner().invoke(app, arguments).stdout


def test_check_returns_configured_stages_and_prints_as_the_command():
    graph = spikeline.check({"extends": "tfp", "stages": {"image": {"params": {"window": 21}}}})
    assert (list(graph.stages), graph.save, graph.stages["image"].window) == (["spikes", "image"], ["image"], 21)
    assert get_command_output("check", "tfp") == f"{graph!r}\n"
    assert get_command_output("check", "tfp", "--mermaid") == f"{graph.mermaid}\n"


def test_check_rejects_an_invalid_graph():
    with pytest.raises(spikeline.ConfigError, match="did you mean 'window'"):
        spikeline.check({"extends": "tfp", "stages": {"image": {"params": {"widow": 21}}}})


def test_listings_match_the_stages_command():
    stages = spikeline.list_stages()
    assert issubclass(stages["tfp"], spikeline.Stage)
    assert list(spikeline.list_stages("tfi", "crop")) == ["tfi", "crop"]
    assert "reconstruct" in spikeline.list_graphs()
    assert get_command_output("stages").startswith(repr(stages))
    assert json.loads(get_command_output("stages", "--schema")) == spikeline.get_graph_schema()
