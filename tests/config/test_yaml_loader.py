import codecs

import pytest

from spikeline.config.yaml_loader import load_yaml
from spikeline.errors import ConfigError


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 40 + "]" * 40,
        "a: " + "[" * 100_000,
        "a: &a [*a]",
        "a: &a {<<: *a}",
        "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
        "#" * 1_000_001,
    ],
    ids=["deep", "very deep", "circular", "circular merge", "aliases", "large"],
)
def test_document_beyond_a_limit_is_rejected(text):
    with pytest.raises(ConfigError, match="limit of"):
        load_yaml(text, "g")


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: codecs.BOM_UTF8 + text.encode(), lambda text: text.encode("utf-16")]
)
def test_windows_encodings_and_yaml_1_2_scalars_are_parsed(encode):
    text = "# größe\r\na: &x {b: 1e-3, no: no, c: 010}\r\nd: {<<: *x, c: true}\r\n"
    assert load_yaml(encode(text), "g")[0] == {
        "a": {"b": 0.001, "no": "no", "c": 10},
        "d": {"b": 0.001, "no": "no", "c": True},
    }
