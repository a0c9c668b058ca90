"""Graphs of the stages in `stride_stages`, and their expected outputs."""

import numpy as np

import spikeline
from tests.support import stride_stages
from tests.support.recordings import read_output
from tests.support.toy_graphs import quantize_images
from tests.support.toy_stages import build_graph, compute_reference_chain


def build_stride_graph(save, **stages):
    """Return `build_graph(save, **stages)`, where a type may also be one of `stride_stages`."""
    graph = build_graph(save, **stages)
    for name, (kind, *_) in stages.items():
        if hasattr(stride_stages, kind):
            graph["stages"][name]["type"] = f"{stride_stages.__file__}:{kind}"
    return graph


TWO_WAY_GRAPH = build_stride_graph(
    ["joined", "past"],
    mean=("average_clip", {"spikes": "spikes"}),
    past=("ClipChain", "mean"),
    future=("ClipChain", "mean", {"backward": True}),
    joined=("larger", {"first": "past", "second": "future"}),
)

STREAM_STRIDES = [1, 10, 3, 8, 60]
WINDOW_STRIDES = [7, 80, 200]


def compute_clip_means(spikes, centers):
    return quantize_images(np.stack([spikes[n - 20 : n + 21].mean(0) for n in centers]).astype(np.float32))


def compute_chain_item(spikes, center, stride, backward=False):
    """Return the item of `ClipChain` at `center`, whose state covers its whole stream or two more clips."""
    centers = range(center, len(spikes) - 20, 20) if backward else range(center, 19, -20)
    centers = centers[:3] if stride in WINDOW_STRIDES else centers
    return compute_reference_chain(compute_clip_means(spikes, centers[::-1]))[-1]


def check_two_way_outputs(store, spikes, stride):
    centers = range(20, len(spikes) - 20, stride)
    past = np.stack([compute_chain_item(spikes, n, stride) for n in centers])
    future = np.stack([compute_chain_item(spikes, n, stride, backward=True) for n in centers])
    assert spikeline.open_run(store)["clip"]["joined"].readout.values.tolist() == list(centers)
    np.testing.assert_array_equal(quantize_images(read_output(store, "past")), past)
    np.testing.assert_array_equal(quantize_images(read_output(store, "joined")), np.maximum(past, future))
