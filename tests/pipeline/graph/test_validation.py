"""Errors in a graph are reported with their file and line."""

import pytest

from spikeline.errors import ConfigError
from spikeline.pipeline.graph.validation import check_graph
from tests.support import toy_stages

GRAPH_PREFIX = """\
stages:
  spikes: {type: decode}
  image:
    type: tfp
    inputs: {spikes: spikes}
"""


def check_graph_text(tmp_path, text):
    (tmp_path / "g.yaml").write_text(text)
    return check_graph(tmp_path / "g.yaml", (400, 250))


@pytest.mark.parametrize(
    ("suffix", "line", "expected_message"),
    [
        ("  x: {type: tpf}\nsave: [x]", 6, "unknown stage type 'tpf'; did you mean"),
        ("    params:\n      windw: 3\nsave: [image]", 7, "unknown parameter 'windw'; did you mean 'window'"),
        ("    params: {window: many}\nsave: [image]", 6, "window: Input should be a valid integer"),
        ("    parms: {}\nsave: [image]", 6, "unknown key 'parms'; did you mean 'params'"),
        ("    resources: {gpu: 1}\nsave: [image]", 6, "unknown key 'gpu'; did you mean 'gpus'"),
        ("  x: {type: tfp, inputs: {spike: spikes}}\nsave: [x]", 6, "unknown input 'spike'; did you mean 'spikes'"),
        ("  x: {type: tfp}\nsave: [x]", 6, "its input 'spikes' is not connected"),
        ("  x: {type: bin, inputs: {image: imag}}\nsave: [x]", 6, "unknown stage 'imag'; did you mean 'image'"),
        ("  x: {type: bin, inputs: {image: spikes}}\nsave: [x]", 6, "takes image, but 'spikes' produces spikes; did"),
        ("  x: {type: bin, inputs: {image: x}}\nsave: [x]", 6, "cycle: x -> x"),
        ("  image: {type: decode}\nsave: [image]", 6, "duplicate key 'image', first on line 3"),
        ("  x: {type: bin, inputs: {image: image}}\nsave: [image]", 6, "no saved output depends on it"),
        ("  ../x: {type: decode}\nsave: [image]", 6, "a name has up to 64 letters"),
        ("  x: {type: ./absent.py:X}\nsave: [x]", 6, "absent.py does not exist"),
        ("save:\n- image\n- unknown", 8, "unknown stage 'unknown'"),
        ("save: image", 6, "save: expected a list, in brackets: [image]"),
        ("  x: {type: 3}\nsave: [x]", 6, "`type` must be a registered name"),
        ("", 1, "the key 'save' is missing"),
        ("\tsave: [image]", 6, "not valid YAML"),
        ("save: !!python/object/apply:os.getpid []", 6, "is not allowed"),
    ],
)
def test_error_is_reported_with_its_line(tmp_path, suffix, line, expected_message):
    with pytest.raises(ConfigError) as caught:
        check_graph_text(tmp_path, GRAPH_PREFIX + suffix)
    assert any(
        text.startswith(f"{tmp_path / 'g.yaml'}:{line}: ") and expected_message in text
        for text in str(caught.value).split("\n")
    )


@pytest.mark.parametrize(
    ("params", "expected_message"),
    [("{pixels: 2}", "differ in size"), ("{pixels: 1, images: 2}", "not all in its input")],
)
def test_mismatched_sizes_or_readouts_are_rejected(tmp_path, params, expected_message):
    text = f"""
extends: reconstruct
stages:
  small: {{type: bin, inputs: {{image: initial}}, params: {params}}}
  image: {{inputs: {{initial: small}}}}
  both: {{type: transfer, inputs: {{initial: initial, flow: flow, intervals: intervals}}}}
  last: {{type: {toy_stages.__file__}:larger, inputs: {{first: both, second: small}}}}
save: [last]
"""
    with pytest.raises(ConfigError, match=rf"g\.yaml:7: stage 'last': .*{expected_message}"):
        check_graph_text(tmp_path, text)
