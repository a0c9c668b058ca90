import numpy as np
import pytest
import tifffile

from spikeline import SpikelineError, export
from spikeline.core.series import COLOR_IMAGE, Series
from tests.storage.exports.test_export import export_frames, read_pngs
from tests.support.stores import HEIGHT, OUTPUT_VALUES, READOUTS, WIDTH, commit_items, create_output, write_store

COLOR_CAST = np.array([0.5, 1, 0.8])
GRAY = OUTPUT_VALUES["image"]
RATES = GRAY[..., None] * COLOR_CAST


def write_color_store(root, rates=RATES):
    output = create_output(root, "image", Series(COLOR_IMAGE, READOUTS, HEIGHT, WIDTH))
    commit_items(output, rates, range(len(READOUTS)))
    return write_store(root, ["saliency"])


@pytest.fixture(scope="module")
def color_store(tmp_path_factory):
    return write_color_store(tmp_path_factory.mktemp("color") / "s")


def test_automatic_white_balance_removes_a_color_cast(color_store, tmp_path):
    result = export(color_store, "image", tmp_path / "auto")
    assert result.white_balance == (2, 1, 1.25)
    assert result.gain == pytest.approx(1 / np.percentile(GRAY, 99.5), rel=0.02)
    assert np.abs(read_pngs(tmp_path / "auto") - (GRAY[..., None] * result.gain).clip(0, 1) * 255).max() < 0.53


def test_automatic_white_balance_is_bounded_without_a_color(tmp_path):
    for name, cast, expected in [("green", [0, 1, 0], (4, 1, 4)), ("black", [0, 0, 0], (1, 1, 1))]:
        store = write_color_store(tmp_path / name, RATES * cast)
        assert export(store, "image", tmp_path / f"{name}.gif").white_balance == expected


@pytest.mark.parametrize(("white_balance", "gains"), [("none", 1), ("1,0.5,2", [1, 0.5, 2]), ((2, 1, 1), [2, 1, 1])])
def test_explicit_white_balance_applies_before_gamma(color_store, tmp_path, white_balance, gains):
    export(color_store, "image", tmp_path / "a.tif", white_balance=white_balance, gain=1, gamma=2, bits=16)
    expected = (np.rint(RATES * 65534) / 65534 * gains) ** 0.5 * 65535
    assert np.abs(tifffile.imread(tmp_path / "a.tif") - expected).max() < 0.51


@pytest.mark.parametrize("white_balance", ["1,2", "warm", "0,1,1", "nan,1,1", 2])
def test_invalid_white_balance_is_rejected(color_store, tmp_path, white_balance):
    with pytest.raises(SpikelineError, match="`white_balance` must be"):
        export(color_store, "image", tmp_path / "a.mp4", white_balance=white_balance)


def test_saliency_tints_a_color_image_like_a_gray_one(store, color_store, tmp_path):
    color, gray = (
        export_frames(root, "saliency", tmp_path / str(index), gain=2)
        for index, root in enumerate([color_store, store])
    )
    assert np.abs(color - gray).max() <= 1
