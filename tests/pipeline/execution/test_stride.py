"""An image at any stride equals the image of a default run that starts at the matching read-out."""

import os
from dataclasses import replace

import numpy as np
import pytest

import spikeline
from spikeline import IMAGE, SpikelineError, Stage
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.dat.reader import DatRecording
from spikeline.storage.store.commit_record import read_record
from tests.support.recordings import (
    FRAME_SIZE,
    compute_reference_intervals,
    integrate_and_fire,
    make_spikes,
    read_output,
    run_command,
    run_pipeline,
    write_dat,
)
from tests.support.stride_graphs import (
    STREAM_STRIDES,
    TWO_WAY_GRAPH,
    WINDOW_STRIDES,
    build_stride_graph,
    check_two_way_outputs,
    compute_chain_item,
    compute_clip_means,
)
from tests.support.toy_graphs import BIDIRECTIONAL_GRAPH, patch_worker_count, quantize_images, run_until_failure
from tests.support.toy_stages import compute_reference_chain

pytestmark = pytest.mark.usefixtures("skip_fsync")


@pytest.mark.parametrize("stride", STREAM_STRIDES + WINDOW_STRIDES)
def test_stateful_clip_stages_run_in_both_directions(clip, out, spikes, stride, monkeypatch):
    patch_worker_count(monkeypatch, 1 + stride % 2)
    run_pipeline(TWO_WAY_GRAPH, clip, out, stride=stride, chunk=100)
    check_two_way_outputs(out, spikes, stride)
    assert spikeline.verify(out)


@pytest.mark.parametrize("stride", [1, 7, 40])
def test_an_interrupted_run_resumes_to_the_same_bits(clip, out, spikes, stride, monkeypatch, calls):
    graph = build_stride_graph(["past"], mean=("average_clip", {"spikes": "spikes"}), past=("ClipChain", "mean"))
    run_until_failure(monkeypatch, graph, clip, out, stride=stride, chunk=40, failing_readout=260)
    calls()
    run_pipeline(graph, clip, out, stride=stride)
    assert min(first for _, first, _ in calls()) > 60
    expected = np.stack([compute_chain_item(spikes, n, stride) for n in range(20, len(spikes) - 20, stride)])
    np.testing.assert_array_equal(quantize_images(read_output(out, "past")), expected)


@pytest.mark.parametrize("stride", [1, 7, 40, 200])
def test_a_stage_on_images_sees_one_sequence_with_one_state(clip, out, spikes, stride):
    graph = build_stride_graph(["chain"], mean=("average_clip", {"spikes": "spikes"}), chain=("Chain", "mean"))
    run_pipeline(graph, clip, out, stride=stride, chunk=60)
    expected = compute_reference_chain(compute_clip_means(spikes, range(20, len(spikes) - 20, stride)))
    np.testing.assert_array_equal(quantize_images(read_output(out, "chain")), expected)


@pytest.mark.parametrize("stride", [5, 7, 40, 200])
def test_context_on_images_keeps_the_default_spacing(clip, out, spikes, stride, monkeypatch):
    patch_worker_count(monkeypatch, 2)
    run_pipeline(build_stride_graph(["wide"], wide=("take_neighbor_maxima", "tfp")), clip, out, stride=stride, chunk=60)
    available = range(20, len(spikes) - 20)
    expected = [
        compute_clip_means(spikes, [n for n in range(center - 60, center + 41, 20) if n in available]).max(0)
        for center in available[::stride]
    ]
    np.testing.assert_allclose(quantize_images(read_output(out, "wide")), expected, atol=1)


@pytest.mark.parametrize("stride", [1, 7, 40, 200])
def test_stored_flow_spans_the_stride_and_clip_stages_receive_it_unscaled(clip, out, stride):
    graph = build_stride_graph(
        ["flow", "read"], flow=("make_constant_flow", {"spikes": "spikes"}), read=("ReadFlow", {"flow": "flow"})
    )
    run_pipeline(graph, clip, out, stride=stride, save="flow")
    run_pipeline(graph, clip, out, stride=stride)
    flow = read_output(out, "flow")
    np.testing.assert_allclose(flow, np.broadcast_to(np.array([5, -2.5]) * stride / 20, flow.shape), rtol=1e-3)
    np.testing.assert_allclose(read_output(out, "read"), 0.5, rtol=1e-3)


@pytest.mark.parametrize(
    ("graph", "stride", "dark_rate", "window_length"),
    [
        ("tfp", 4000, 0, 41),
        ("tfi", 4000, 0.1, 169),
        ("tfi", 4000, 0.005, 553),
        ("tfi", 4000, 0.0005, 2089),
        ("tfi", 1000, 0.1, 169),
        ("tfi", 1000, 0, 2089),  # the windows would overlap
    ],
)
def test_a_large_stride_reads_only_what_the_darkest_pixel_needs(
    tmp_path, out, graph, stride, dark_rate, window_length, monkeypatch
):
    light = np.random.default_rng(0).uniform(0.1, 0.5, (12000, 4, 8))
    light[:, 1, 2] = dark_rate
    clip, spans, read = write_dat(tmp_path / "clip.dat", integrate_and_fire(light)), [], DatRecording.read
    options = {"size": (8, 4), "insist": True, "rate": "20kHz", "chunk": stride}
    run_pipeline(graph, clip, tmp_path / "default.zarr", **options)
    monkeypatch.setattr(DatRecording, "read", lambda self, span: spans.append(span) or read(self, span))
    run_pipeline(graph, clip, out, stride=stride, **options)
    assert max(len(span) for span in spans if 8020 in span) == window_length
    expected = spikeline.open_run(tmp_path / "default.zarr")["clip"]["image"][:: stride // 20]
    image = spikeline.open_run(out)["clip"]["image"]
    np.testing.assert_array_equal(image, expected)
    np.testing.assert_array_equal(image.time, expected.time)


def test_sparse_checksums_are_few_and_detect_a_changed_source(tmp_path, out):
    clip = write_dat(tmp_path / "clip.dat", make_spikes(102_400, (8, 4)))
    options = {"size": (8, 4), "insist": True, "stride": 100}
    run_pipeline("tfp", clip, out, **options)
    assert len(read_record(Location.from_path(out / "clip" / "image")).source_checksums) == 256 + 2 * 128
    run_pipeline("tfp", clip, out, verify=True, **options)
    data, status = bytearray(clip.read_bytes()), clip.stat()
    data[4 * 10_020] ^= 1
    clip.write_bytes(data)
    os.utime(clip, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(SpikelineError, match="out of date"):
        run_pipeline("tfp", clip, out, verify=True, **options)


def test_the_command_computes_each_instant_from_its_spikes(clip, out, spikes):
    size = "{}x{}".format(*FRAME_SIZE)
    result = run_command("run", "tfi", clip, "--out", out, "--size", size, "--rate", "20kHz", "--stride", "50us")
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(read_output(out, "image"), 1 / compute_reference_intervals(spikes)[20:-20], atol=1e-4)


def test_another_stride_makes_the_output_stale(clip, out):
    run_pipeline("tfp", clip, out, stride=5)
    with pytest.raises(SpikelineError, match=r"image.\(stride\) was 5, is unset"):
        run_pipeline("tfp", clip, out)


class Difference(Stage):
    """Has no item at the first clip."""

    inputs = {"image": IMAGE}
    output = IMAGE

    def series(self, inputs):
        return replace(inputs["image"], readouts=inputs["image"].readouts[1:])

    def context(self):
        return {"image": (20, 0)}

    def run(self, readouts, image):
        return np.abs(np.diff(image.numpy(), axis=0))


@pytest.mark.parametrize("stride", [5, 7, 40])
def test_a_stage_may_drop_items_at_the_start(clip, out, spikes, stride):
    graph = {"extends": "tfp", "stages": {"change": {"type": Difference, "inputs": {"image": "image"}}}}
    run_pipeline(graph, clip, out, stride=stride, save="change", chunk=60)
    centers = np.array([n for n in range(20, len(spikes) - 20, stride) if n >= 40])
    expected = np.abs(compute_clip_means(spikes, centers) - compute_clip_means(spikes, centers - 20))
    np.testing.assert_allclose(quantize_images(read_output(out, "change")), expected, atol=2)


@pytest.mark.parametrize(
    ("graph", "stride", "message"),
    [
        ("tfp", 0, "must be from 1 to"),
        ("tfp", "50us", "rate is not known"),
        ("tfp", "1.5", "neither a whole number"),
        (BIDIRECTIONAL_GRAPH, 5, "stage 'pairs' does not produce"),
        ({"stages": {"spikes": {"type": "decode"}}, "save": ["spikes"]}, 5, "the graph has none"),
    ],
)
def test_an_unusable_stride_is_rejected(clip, out, graph, stride, message):
    with pytest.raises(SpikelineError, match=message):
        run_pipeline(graph, clip, out, stride=stride)
    assert not out.exists()
