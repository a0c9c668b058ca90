"""Graphs whose last items depend on later read-outs, and comparisons with the run on the finished recording."""

import warnings

import numpy as np

import spikeline
from tests.support.toy_stages import build_graph

FRAME_BYTES = 63  # of `FRAME_SIZE`

# State before and after a stage with context on images, and a stage with another stride.
CONTEXT_GRAPH = build_graph(
    ["spikes", "last", "pairs"],
    first=("Chain", "tfp"),
    wide=("take_neighbor_maxima", "first"),
    last=("Chain", "wide"),
    pairs=("bin", "wide", {"pixels": 1, "images": 3}),
)
# `interval` reads 1,024 read-outs ahead.
INTERVAL_GRAPH = build_graph(
    ["intervals", "tfi", "chain"],
    intervals=("interval", {"spikes": "spikes"}),
    tfi=("tfi", {"intervals": "intervals"}),
    chain=("Chain", "tfi"),
)


def load_outputs(store, recording="clip"):
    """Return the committed items of each output of `recording`."""
    with warnings.catch_warnings(action="ignore"):
        outputs = spikeline.open_run(store)[recording]
        return {name: array.compute(scheduler="synchronous") for name, array in outputs.items()}


def check_committed_items(store, expected_outputs, recording="clip"):
    """Assert that every committed item has its value in `expected_outputs`, and return how many there are."""
    outputs = load_outputs(store, recording)
    for name, array in outputs.items():
        np.testing.assert_array_equal(array, expected_outputs[name].sel(readout=array.readout), err_msg=name)
    return sum(map(len, outputs.values()))


def check_finished_outputs(store, expected_outputs, recording="clip"):
    """Assert that the outputs are intact, complete and equal to `expected_outputs`."""
    outputs, report = load_outputs(store, recording), spikeline.verify(store)
    assert (outputs.keys(), report.problems, report.notes) == (expected_outputs.keys(), [], [])
    for name, expected in expected_outputs.items():
        np.testing.assert_array_equal(outputs[name].readout, expected.readout, err_msg=name)
        np.testing.assert_array_equal(outputs[name], expected, err_msg=name)


def append_bytes(file, data):
    file.parent.mkdir(exist_ok=True)
    with file.open("ab") as stream:
        stream.write(data)


def split_randomly(data, piece_count, seed=0):
    """Return `data` in `piece_count` non-empty pieces, which cut frames anywhere."""
    cuts = sorted(np.random.default_rng(seed).choice(np.arange(1, len(data)), piece_count - 1, replace=False))
    return [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(data)], strict=True)]
