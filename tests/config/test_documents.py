"""Graphs and training configs resolve `extends` with the same code."""

import pytest

from spikeline.config.documents import MAX_EXTENDS_DEPTH
from spikeline.errors import ConfigError
from spikeline.learning.training.config import load_config
from spikeline.pipeline.graph.validation import load_graph

pytestmark = pytest.mark.parametrize(("load", "built_in_name"), [(load_graph, "tfp"), (load_config, "ssmt")])


def test_extends_depth_is_limited(tmp_path, load, built_in_name):
    for index in range(MAX_EXTENDS_DEPTH + 1):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {f'{index - 1}.yaml' if index else built_in_name}")
    assert load(str(tmp_path / f"{MAX_EXTENDS_DEPTH - 1}.yaml")) == load(built_in_name)
    with pytest.raises(ConfigError, match=f"limit of {MAX_EXTENDS_DEPTH}"):
        load(str(tmp_path / f"{MAX_EXTENDS_DEPTH}.yaml"))


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("extends: base.yaml", "extend itself"),
        ("extends: [{name}]", "takes the name or file of one"),
        ("extends: {name}x", "did you mean '{name}'"),
        ("extends: absent.yaml", "cannot read"),
        ("unknown: 1\nextends: {name}", "unknown key 'unknown'"),
    ],
)
def test_error_in_base_document_names_its_file_and_line(tmp_path, load, built_in_name, line, expected_message):
    (tmp_path / "child.yaml").write_text("extends: base.yaml")
    (tmp_path / "base.yaml").write_text("# line 1\n" + line.format(name=built_in_name))
    with pytest.raises(ConfigError, match=expected_message.format(name=built_in_name)) as caught:
        load(str(tmp_path / "child.yaml"))
    assert str(caught.value).startswith(f"{tmp_path / 'base.yaml'}:2: ")
