"""A cropped run equals the same pixels of the whole run, and its outputs keep their position."""

import numpy as np
import pytest
import xarray as xr

import spikeline
from spikeline import SpikelineError
from tests.support.recordings import make_spikes, read_output, run_pipeline
from tests.support.stride_graphs import build_stride_graph
from tests.support.toy_graphs import patch_worker_count, run_until_failure

pytestmark = pytest.mark.usefixtures("skip_fsync")

SIZE, CROP, PIXELS = (60, 40), (21, 13, 18, 11), np.s_[:, 13:24, 21:39]
BLUR_GRAPH = build_stride_graph(
    ["joined", "past", "spikes", "intervals"],
    intervals=("interval", {"spikes": "spikes"}),
    blurred=("BlurClip", {"spikes": "spikes"}),
    past=("ClipChain", "blurred"),
    future=("ClipChain", "blurred", {"backward": True}),
    joined=("larger", {"first": "past", "second": "future"}),
)


@pytest.fixture
def spikes():
    return make_spikes(261, SIZE)


@pytest.mark.parametrize(("stride", "worker_count"), [(20, 1), (20, 2), (5, 1), (7, 2), (200, 1)])
def test_a_crop_equals_the_region_of_the_whole_frame(clip, out, tmp_path, stride, worker_count, monkeypatch):
    patch_worker_count(monkeypatch, worker_count)
    options = {"size": SIZE, "stride": stride, "chunk": 60}
    run_pipeline(BLUR_GRAPH, clip, tmp_path / "whole.zarr", **options)
    run_until_failure(monkeypatch, BLUR_GRAPH, clip, out, crop=CROP, **options)
    run_pipeline(BLUR_GRAPH, clip, out, crop=CROP, **options)
    for name in BLUR_GRAPH["save"]:
        np.testing.assert_array_equal(read_output(out, name), read_output(tmp_path / "whole.zarr", name)[PIXELS])


def test_a_stage_without_spatial_context_receives_only_the_crop(clip, out, spikes):
    graph = build_stride_graph(
        ["blurred", "counts", "binned"],
        blurred=("BlurClip", {"spikes": "spikes"}),
        counts=("count_clip_spikes", {"spikes": "spikes"}),
        binned=("bin", "blurred"),
    )
    run_pipeline(graph, clip, out, size=SIZE, crop=CROP)
    assert read_output(out, "counts")[0, 0, 1] == spikes[:41][PIXELS].sum()
    binned = spikeline.open_run(out)["clip"]["binned"]
    expected = read_output(out, "blurred")[:, :10].reshape(-1, 5, 2, 9, 2).mean((2, 4))
    np.testing.assert_allclose(binned, expected, atol=2e-5)
    assert "x" not in binned.coords


def test_every_reader_gets_the_offset(clip, out):
    run_pipeline("tfp", clip, out, size=SIZE, crop="21,13,18,11", save="image,spikes")
    plain = xr.open_zarr(out / "clip" / "image")
    for image in (*spikeline.open_run(out)["clip"].values(), plain["image"]):
        assert image.x.values.tolist() == list(range(21, 39))
        assert image.y.values.tolist() == list(range(13, 24))
    assert xr.open_zarr(out / "clip" / "spikes").y[0] == 13
    transformations = plain.attrs["ome"]["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert transformations[1]["translation"] == [20, 13, 21]
    assert "18x11 at x=21, y=13" in str(spikeline.inspect(out))
    assert spikeline.verify(out)
    (out / "clip" / "image" / "x" / "c.0").unlink()
    assert not spikeline.verify(out)


def test_replacing_an_output_removes_its_coordinates_but_not_an_array_of_the_user(clip, out):
    directory = out / "clip" / "image"
    run_pipeline("tfp", clip, out, size=SIZE, crop=CROP)
    with pytest.raises(SpikelineError, match=r"spikes.\(crop\) was 21,13,18,11, is unset"):
        run_pipeline("tfp", clip, out, size=SIZE)
    run_pipeline("tfp", clip, out, size=SIZE, overwrite=True)
    assert not (directory / "x").exists()
    (directory / "x").mkdir()
    run_pipeline("tfp", clip, out, size=SIZE, stride=5, overwrite=True)
    assert (directory / "x").exists()


def test_a_crop_of_the_whole_frame_reuses_the_default_run(clip, out):
    run_pipeline("tfp", clip, out, size=SIZE)
    assert "image: reuse" in run_pipeline("tfp", clip, out, size=SIZE, crop=(0, 0, *SIZE), dry_run=True).plan


@pytest.mark.parametrize(
    ("crop", "message"),
    [("1,2,3", "is not LEFT"), ((0, 0, 0, 5), "is not LEFT"), ((0, 0, 4.5, 5), "is not LEFT"), ("50,0,11,5", "61x5")],
)
def test_an_invalid_crop_is_rejected(clip, out, crop, message):
    with pytest.raises(SpikelineError, match=message):
        run_pipeline("tfp", clip, out, size=SIZE, crop=crop)
    assert not out.exists()
