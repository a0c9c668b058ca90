"""`start` and `stop` select outputs. The spikes beyond them still serve as context."""

import numpy as np
import pytest

import spikeline
from spikeline.core.series import RECORDING, Series
from spikeline.pipeline.graph.validation import load_graph
from spikeline.pipeline.planning.source_context import find_source_context
from spikeline.storage.readers.base import RecordingGapError
from tests.support.recordings import integrate_and_fire, run_pipeline, write_dat
from tests.support.toy_stages import build_graph

DIM_SPIKES = integrate_and_fire(np.broadcast_to(np.random.default_rng(0).uniform(0.005, 0.1, (18, 28)), (600, 18, 28)))
STAGES = {
    "part": ("crop", {"spikes": "spikes"}, {"left": 3, "width": 20, "height": 18}),
    "intervals": ("interval", {"spikes": "part"}),
    "image": ("tfi", {"intervals": "intervals"}),
}


@pytest.mark.parametrize("own_workers", [None, "spikes", "part", "intervals"])
@pytest.mark.parametrize("chunk", [20, 1000])
def test_a_selection_equals_that_part_of_the_whole_run(tmp_path, own_workers, chunk):
    clip = write_dat(tmp_path / "clip.dat", DIM_SPIKES)
    names = ["spikes", "intervals", "image", "tfp"]
    document = build_graph(names, stage_resources=own_workers and {own_workers: {"replicas": 1}}, **STAGES)
    options = {"set": {"tfp.window": 255}, "insist": True}
    run_pipeline(document, clip, tmp_path / "whole", **options)
    run_pipeline(document, clip, tmp_path / "part", start=80, stop=241, chunk=chunk, **options)
    whole, part = (spikeline.open_run(tmp_path / name)["clip"] for name in ("whole", "part"))
    assert list(part["image"].readout) == list(range(100, 221, 20))
    assert list(part["spikes"].readout) == list(range(80, 241))
    for name in names:
        np.testing.assert_array_equal(part[name], whole[name].sel(readout=part[name].readout))


class RecordingWithGaps:
    readouts = seekable_readouts = range(5000)

    def read(self, readouts):
        for gap in (range(1900, 1910), range(1950, 1960), range(2130, 2131)):
            if readouts.start < gap.stop and gap.start < readouts.stop:
                raise RecordingGapError("lost", gap)


@pytest.mark.parametrize(("name", "expected", "stages"), [("tfi", (1960, 2130), 1), ("tfp", (2000, 2101), 0)])
def test_context_ends_at_a_gap(name, expected, stages):
    loaded = load_graph(name)
    context = find_source_context(
        loaded, loaded.infer_series(Series(RECORDING, range(2000, 2101), 8, 8)), RecordingWithGaps()
    )
    assert (context.readouts, len(context.stages)) == (range(*expected), stages)
