import pytest
from pydantic import BaseModel

from spikeline.config.validation import validate_model
from spikeline.errors import ConfigError


class Layer(BaseModel, extra="forbid"):
    width: int


class Network(BaseModel, extra="forbid"):
    head: Layer | None = None
    blocks: dict[str, list[Layer]] = {}


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"haed": None}, "haed: unknown key 'haed'; did you mean 'head'?"),
        ({"head": {"width": 1, "widht": 1}}, "head.widht: unknown key 'widht'; did you mean 'width'?"),
        ({"blocks": {"a": [{"width": 1, "x": 1}]}}, "blocks.a.0.x: unknown key 'x'; choose from: width"),
        ({"head": {}}, "head.width: the key 'width' is missing"),
        ({"head": {"width": None}}, "head.width: Input should be a valid integer (got None)"),
    ],
)
def test_error_names_the_key_path(fields, expected_message):
    with pytest.raises(ConfigError) as caught:
        validate_model(Network, fields, "in the settings")
    assert str(caught.value) == f"in the settings: {expected_message}"
