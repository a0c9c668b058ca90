import pytest

from spikeline import SpikelineError
from spikeline.config.overrides import parse_override
from spikeline.learning.training.config import load_config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("take #2", "take #2"),
        ("a: b", "a: b"),
        ("*.dat", "*.dat"),
        ("---", "---"),
        ("my_take", "my_take"),
        (" -1e-3", -0.001),
        ("010", 10),
        ("'010'", "010"),
        ("false", False),
        ("null", None),
        ("~", None),
        ("", None),
        ("[1, a]", [1, "a"]),
        ("{uses: 8}", {"uses": 8}),
    ],
)
def test_run_and_train_parse_values_identically(text, expected):
    override = f"options.note={text}"
    assert parse_override(override) == ("options.note", expected)
    assert load_config("ssmt", [override]).options["note"] == expected


@pytest.mark.parametrize("override", ["steps", "=3", "a=[1"])
def test_malformed_override_is_rejected(override):
    with pytest.raises(SpikelineError, match="`set='"):
        parse_override(override)


def test_overrides_are_split_at_the_first_equals_sign():
    overrides = ["a.b=1e-3", "a.c = true", "a.d=[1, 2]", "a.e=my #1: weights.bin", "a.f=x=y"]
    assert [value for _, value in map(parse_override, overrides)] == [0.001, True, [1, 2], "my #1: weights.bin", "x=y"]
