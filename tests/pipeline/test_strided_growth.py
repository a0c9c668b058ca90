"""Streams and warm-ups give the same bits when their recording is extended or followed."""

import threading

import numpy as np
import pytest

from spikeline import RunFailedError
from spikeline.errors import StageError
from spikeline.pipeline.execution.worker import Worker
from tests.pipeline.planning.test_extension import check_equals_fresh_run
from tests.pipeline.test_following import compute_expected, iter_appends
from tests.pipeline.test_following import follow as follow
from tests.support.growth import check_finished_outputs, split_randomly
from tests.support.recordings import integrate_and_fire, make_spikes, run_pipeline, write_dat
from tests.support.stride_graphs import build_stride_graph

pytestmark = pytest.mark.usefixtures("skip_fsync")

# The state depends on later images, as that of `transfer` does.
GRAPH = build_stride_graph(
    ["chain"],
    blurred=("BlurClip", {"spikes": "spikes"}),
    wide=("take_neighbor_maxima", "blurred"),
    chain=("ClipChain", "wide"),
)
OPTIONS = [{"stride": 5, "chunk": 60}, {"stride": 60, "chunk": 60, "crop": (3, 2, 9, 7)}, {"stride": 49, "chunk": 98}]


@pytest.mark.parametrize("options", OPTIONS)
def test_an_extended_run_equals_a_fresh_one(clip, out, options):
    spikes = make_spikes(500)
    for length in (205, 330, 500):
        run_pipeline(GRAPH, write_dat(clip, spikes[:length]), out, **options)
    check_equals_fresh_run(GRAPH, clip, out, **options)


@pytest.mark.parametrize(
    ("graph", "length", "options"), [*((GRAPH, 600, options) for options in OPTIONS), ("tfstp", 5000, {"stride": 700})]
)
def test_a_followed_run_equals_that_on_the_finished_file(follow, tmp_path, out, graph, length, options):
    spikes = integrate_and_fire(np.broadcast_to(np.geomspace(0.05, 0.5, 28), (length, 18, 28)))
    data, expected = compute_expected(graph, tmp_path, spikes, insist=True, **options)
    clip = tmp_path / "clip.dat"
    follow(graph, clip, iter_appends(clip, split_randomly(data, 12)), insist=True, **options)
    check_finished_outputs(out, expected)


def test_an_output_is_not_committed_before_the_checksums_of_its_frames(clip, out, monkeypatch):
    """The task that computes the checksums fails after the last task of `chain`, as if the run were killed then."""
    graph = build_stride_graph(
        ["chain", "spikes"], mean=("average_clip", {"spikes": "spikes"}), chain=("ClipChain", "mean")
    )
    spikes, run_task, is_chain_written = make_spikes(300), Worker.run, threading.Event()

    def lose_checksums(self, task, fetch_inputs):
        if task.checksum_ranges and "chain" not in task.writes:
            assert is_chain_written.wait(60)
            raise StageError("the checksums are lost")
        outcome = run_task(self, task, fetch_inputs)
        if "chain" in task.writes:
            is_chain_written.set()
        return outcome

    monkeypatch.setattr(Worker, "run", lose_checksums)
    with pytest.raises(RunFailedError, match="the checksums are lost"):
        run_pipeline(graph, write_dat(clip, spikes[:120]), out, stride=8, chunk=120)
    monkeypatch.setattr(Worker, "run", run_task)
    run_pipeline(graph, write_dat(clip, spikes), out, stride=8)
    check_equals_fresh_run(graph, clip, out, stride=8)
