import pytest

from spikeline import SpikelineError
from spikeline.core import units


def test_equivalent_spellings_parse_to_one_value():
    assert {units.parse_size(text) for text in ("400x250", "400X250", "400*250", " 400 x 250", (400, 250))} == {
        (400, 250)
    }
    assert {units.parse_rate(text) for text in ("20k", "20 kHz", "20000", "2e4", "20KHZ", 20000.0)} == {20000}
    assert {units.parse_readouts(text, 20000) for text in ("1.5s", "1500 ms", "30k", 30000, "0.025min")} == {30000}
    assert [units.parse_bytes(text) for text in ("4GB", "4 g", "512MiB", "4Gi")] == [4e9, 4e9, 2**29, 2**32]
    assert units.parse_bytes(4e9) == 4 * 10**9


@pytest.mark.parametrize(
    ("parse", "text"),
    [(units.parse_size, text) for text in ("400", "0x5", "400x250x3", "99999x2", 400)]
    + [(units.parse_rate, text) for text in ("0", "-5", "20,000", "nan")]
    + [(lambda text: units.parse_readouts(text, 1), text) for text in ("1.5", -1, "")]
    + [(units.parse_bytes, text) for text in ("4", "4,5GB", "4GB free", "4 frames")],
)
def test_invalid_or_ambiguous_text_is_rejected(parse, text):
    with pytest.raises(SpikelineError):
        parse(text)
