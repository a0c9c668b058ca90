"""Graphs of the toy stages with their expected outputs, and helpers that interrupt or corrupt their runs."""

import numpy as np
import pytest
from typer.testing import CliRunner

from spikeline import SpikelineError
from spikeline.cli.main import app
from spikeline.core.series import FULL_SCALE
from spikeline.pipeline.executors import local
from spikeline.pipeline.planning.placement import SHARED_POOL, WorkerSpec
from tests.support.recordings import compute_reference_tfp, read_output, run_pipeline
from tests.support.toy_stages import build_graph, compute_reference_chain


def quantize_images(array):
    return (array.astype(np.float64) * FULL_SCALE).round().astype(np.int64)


def compute_neighbor_maxima(images):
    return np.stack([images[max(0, i - 3) : i + 3].max(0) for i in range(len(images))])


BIDIRECTIONAL_GRAPH = build_graph(
    ["joined", "wide", "pairs"],
    forward_chain=("Chain", "tfp"),
    wide=("take_neighbor_maxima", "forward_chain"),
    backward_chain=("Chain", "wide", {"backward": True}),
    joined=("larger", {"first": "forward_chain", "second": "backward_chain"}),
    pairs=("bin", "joined", {"pixels": 1, "images": 3}),
)


def check_bidirectional_outputs(store, spikes, recording="clip"):
    forward_chain = compute_reference_chain(quantize_images(compute_reference_tfp(spikes)))
    joined = np.maximum(forward_chain, compute_reference_chain(compute_neighbor_maxima(forward_chain), backward=True))
    np.testing.assert_array_equal(
        quantize_images(read_output(store, "wide", recording)), compute_neighbor_maxima(forward_chain)
    )
    np.testing.assert_array_equal(quantize_images(read_output(store, "joined", recording)), joined)
    thirds = joined[: len(joined) // 3 * 3].reshape(-1, 3, *joined.shape[1:]).mean(1).round()
    np.testing.assert_array_equal(quantize_images(read_output(store, "pairs", recording)), thirds)


def patch_worker_count(patch, count):
    """Several workers in this process, so that stages are split over tasks as on a cluster."""
    patch.setattr(local, "assign_local_worker", lambda _, machine, __: [WorkerSpec(SHARED_POOL, machine, 0, 1)] * count)


CHAIN_GRAPH = build_graph(["chain"], slow=("delay_frames", "tfp"), chain=("Chain", "slow"))


def run_until_failure(monkeypatch, *arguments, failing_readout=200, **options):
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAIL_AT", str(failing_readout))
        with pytest.raises(SpikelineError, match="asked to fail"):
            run_pipeline(*arguments, **options)


def check_chain_output(out, spikes):
    np.testing.assert_array_equal(
        quantize_images(read_output(out, "chain")),
        compute_reference_chain(quantize_images(compute_reference_tfp(spikes))),
    )


def flip_bit(file, at=None):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if at is None else data.index(at)] ^= 1
    file.write_bytes(data)


def simulate_recording(*arguments):
    words = ["simulate", "scene", "--size", "32x16", "--length", "61", *map(str, arguments)]
    CliRunner().invoke(app, words, catch_exceptions=False)
