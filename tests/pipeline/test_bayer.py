"""Runs with a Bayer pattern: what each stage receives, and crops, strides, resuming and following."""

import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import spikeline
from spikeline import SpikelineError, StaleOutputError
from spikeline.core.bayer import BAYER_PATTERNS, PLANE_SLICES, sample_mosaic
from spikeline.core.series import COLOR_IMAGE, IMAGE, SALIENCY
from spikeline.pipeline.graph.loader import list_built_in_graphs
from spikeline.pipeline.graph.validation import load_graph
from spikeline.stages.base import ClipStage, Stage
from tests.pipeline.test_following import compute_expected, iter_appends
from tests.pipeline.test_following import follow as follow
from tests.support.growth import check_finished_outputs, split_randomly
from tests.support.mosaics import make_mosaic_spikes, render_color_light
from tests.support.recordings import compute_reference_tfp, read_output, run_command, run_pipeline, write_dat
from tests.support.stride_graphs import build_stride_graph
from tests.support.toy_graphs import run_until_failure
from tests.support.toy_stages import build_graph

pytestmark = pytest.mark.usefixtures("skip_fsync")

# A stateful stage on planes, whose input has spatial context, and a stateful stage on components.
CHAIN_GRAPH = build_stride_graph(
    ["planes", "components"],
    blurred=("BlurClip", {"spikes": "spikes"}),
    planes=("ClipChain", "blurred"),
    components=("ClipChain", "planes"),
)
CHAIN_GRAPH["stages"]["rgb"] = {"type": "linear_demosaic", "inputs": {"image": "planes"}}
CHAIN_GRAPH["save"].append("rgb")


class MeanSpikes(ClipStage):
    inputs = {"spikes": spikeline.SPIKES}
    output = SALIENCY

    def run(self, readouts, spikes):
        padded = spikes.padded()
        return np.stack([padded.between(n - 20, n + 20).tensor("cpu").mean(0) for n in readouts])[:, :18, :28]


class CopyImage(Stage):
    inputs = {"image": IMAGE}
    output = SALIENCY

    def run(self, readouts, image):
        return image.numpy()


@pytest.fixture
def spikes():
    return make_mosaic_spikes(length=261)


def compute_outputs(graph, spikes, **options):
    outputs = spikeline.compute(graph, spikes, layout="thw", executor="local", **options)
    return {name: array.values for name, array in outputs.items()}


@pytest.mark.parametrize("name", list_built_in_graphs())
def test_every_built_in_graph_saves_rgb_images_and_gives_other_stages_the_luminance(name):
    gray, color = load_graph(name), load_graph(name, shared_params={"bayer": "BGGR"})
    for edge in gray.save:
        node = color.nodes[edge.partition(".")[0]]
        if gray.nodes[node.name].outputs[edge] == IMAGE:
            assert node.outputs[edge] == COLOR_IMAGE
        else:
            assert node.color_mode == "luminance"


@pytest.mark.parametrize("pattern", BAYER_PATTERNS)
def test_each_pattern_gives_the_colors_of_the_scene(pattern):
    image = compute_outputs("tfp", make_mosaic_spikes(pattern, length=41, period=9), bayer=pattern.lower())["image"]
    assert np.abs(image[0] - render_color_light(41, period=9).mean(0)).mean() < 0.012


@pytest.mark.parametrize("graph", ["maf", "tfstp"])
def test_each_plane_is_reconstructed_as_a_gray_recording(graph):
    spikes = make_mosaic_spikes(length=101, size=(35, 19))
    mosaic = sample_mosaic(compute_outputs(graph, spikes, bayer="BGGR", chunk=40)["image"], "BGGR")
    for index in PLANE_SLICES:
        np.testing.assert_array_equal(mosaic[:, *index], compute_outputs(graph, spikes[:, *index])["image"])


def test_stages_with_other_outputs_receive_the_luminance(spikes):
    graph = build_graph(["tfp", "from_spikes", "from_image", "binned"], binned=("bin", "tfp"))
    graph["stages"]["from_spikes"] = {"type": MeanSpikes, "inputs": {"spikes": "spikes"}}
    graph["stages"]["from_image"] = {"type": CopyImage, "inputs": {"image": "tfp"}}
    outputs = compute_outputs(graph, spikes, bayer="BGGR")
    expected = ndimage.convolve(compute_reference_tfp(spikes), np.outer([1, 2, 1], [1, 2, 1])[None] / 16, mode="mirror")
    np.testing.assert_allclose(outputs["from_spikes"], expected, atol=2e-5)
    np.testing.assert_allclose(outputs["from_image"], outputs["tfp"] @ [0.25, 0.5, 0.25], atol=2e-5)
    np.testing.assert_allclose(outputs["binned"], outputs["tfp"].reshape(-1, 9, 2, 14, 2, 3).mean((2, 4)), atol=2e-5)


def test_two_way_graph_is_closer_to_the_scene_than_tfp_and_flow_follows_the_motion():
    options = {"length": 101, "size": (48, 32), "period": 3}
    spikes, truth = make_mosaic_spikes(**options), render_color_light(**options)[20:81:20]
    outputs = compute_outputs("reconstruct-two-way", spikes, bayer="BGGR", save="image,initial,flow")
    baseline = compute_outputs("tfp", spikes, bayer="BGGR")["image"]
    assert np.abs(outputs["image"] - truth).mean() < 0.6 * np.abs(baseline - truth).mean()
    assert outputs["initial"].shape == truth.shape
    np.testing.assert_allclose(np.median(outputs["flow"][1:], (0, 1, 2)), [2.6, -1.8], atol=0.15)


@pytest.mark.parametrize(("crop", "stride"), [((37, 35, 9, 1), 20), ((38, 33, 1, 4), 5), ((35, 36, 6, 6), 70)])
def test_resumed_crop_equals_the_region_of_the_whole_frame(tmp_path, out, monkeypatch, crop, stride):
    clip, (left, top, width, height) = tmp_path / "clip.dat", crop
    write_dat(clip, make_mosaic_spikes(length=261, size=(72, 64)))
    options = {"size": (72, 64), "bayer": "BGGR", "stride": stride}
    run_pipeline(CHAIN_GRAPH, clip, tmp_path / "whole.zarr", **options)
    run_until_failure(monkeypatch, CHAIN_GRAPH, clip, out, crop=crop, chunk=60, **options)
    run_pipeline(CHAIN_GRAPH, clip, out, crop=crop, **options)
    for name in CHAIN_GRAPH["save"]:
        expected = read_output(tmp_path / "whole.zarr", name)[:, top : top + height, left : left + width]
        np.testing.assert_array_equal(read_output(out, name), expected)


def test_network_has_the_same_items_at_any_stride_and_the_same_colors_in_an_odd_crop(spikes):
    whole = compute_outputs("reconstruct-fast", spikes[:141], bayer="BGGR")["image"]
    part = compute_outputs("reconstruct-fast", spikes[:141], bayer="BGGR", stride=40, crop=(3, 5, 8, 7))["image"]
    np.testing.assert_array_equal(part, whole[::2, 5:12, 3:11])


def test_crop_stage_shifts_the_pattern(spikes):
    graph = build_graph(["tfp"], part=("crop", {"spikes": "spikes"}, {"left": 3, "top": 2, "width": 20, "height": 12}))
    graph["stages"]["tfp"]["inputs"]["spikes"] = "part"
    expected = compute_outputs("tfp", spikes[:, 2:14, 3:23], bayer="GBRG")["image"]
    np.testing.assert_array_equal(compute_outputs(graph, spikes, bayer="BGGR")["tfp"], expected)
    with pytest.raises(SpikelineError, match="even column and row"):
        compute_outputs(graph, spikes, bayer="BGGR", crop=(1, 0, 26, 16))


def test_followed_run_equals_that_on_the_finished_file(follow, tmp_path, out):
    options = {"bayer": "BGGR", "chunk": 60, "insist": True}
    data, expected = compute_expected(CHAIN_GRAPH, tmp_path, make_mosaic_spikes(length=500), **options)
    clip = tmp_path / "clip.dat"
    follow(CHAIN_GRAPH, clip, iter_appends(clip, split_randomly(data, 8)), **options)
    check_finished_outputs(out, expected)


def test_graph_file_and_command_agree_and_another_pattern_is_stale(clip, out, tmp_path):
    (graph := tmp_path / "graph.yaml").write_text("extends: tfp\nstages:\n  spikes: {params: {bayer: BGGR}}\n")
    result = run_command("run", "tfp", clip, "--size", "28x18", "--bayer", "BGGR", "--executor", "local", "--out", out)
    assert result.returncode == 0, result.stderr
    assert not run_pipeline(graph, clip, out).written
    assert xr.open_zarr(out / "clip/image")["image"].dims == ("readout", "y", "x", "component")
    assert list(spikeline.open_run(out)["clip"]["image"].component) == ["R", "G", "B"]
    for option in ("RGGB", "none"):
        with pytest.raises(StaleOutputError):
            run_pipeline(graph, clip, out, bayer=option)


def test_none_reuses_the_outputs_of_a_run_without_the_option(clip, out):
    run_pipeline("tfp", clip, out)
    assert not run_pipeline("tfp", clip, out, bayer="none").written


@pytest.mark.parametrize(
    ("graph", "height", "bayer", "message"),
    [("tfp", 18, "RGB", "must be BGGR"), ("tfp", 1, "BGGR", "2x2"), (CHAIN_GRAPH, 18, None, "is not a mosaic")],
)
def test_invalid_requests_are_rejected(spikes, graph, height, bayer, message):
    with pytest.raises(SpikelineError, match=message):
        compute_outputs(graph, spikes[:, :height], bayer=bayer)
