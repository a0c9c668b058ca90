"""Results do not depend on how the work is cut."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spikeline
from spikeline.pipeline.planning.recording_status import WARM_UP_ITEMS
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.output import Output
from tests.support.recordings import (
    compute_reference_intervals,
    compute_reference_tfp,
    make_spikes,
    read_output,
    run_pipeline,
    write_dat,
)
from tests.support.toy_graphs import (
    BIDIRECTIONAL_GRAPH,
    check_bidirectional_outputs,
    compute_neighbor_maxima,
    patch_worker_count,
    quantize_images,
)
from tests.support.toy_stages import build_graph, compute_reference_chain


@settings(max_examples=15)
@given(st.integers(81, 700), st.integers(1, 300), st.integers(1, 3))
def test_bidirectional_graph_is_independent_of_chunk_size_and_worker_count(tmp_path_factory, length, chunk, workers):
    directory, spikes = tmp_path_factory.mktemp("tangle"), make_spikes(length)
    with pytest.MonkeyPatch.context() as patch:
        patch_worker_count(patch, workers)
        run_pipeline(BIDIRECTIONAL_GRAPH, write_dat(directory / "clip.dat", spikes), directory / "out", chunk=chunk)
    check_bidirectional_outputs(directory / "out", spikes)


@pytest.mark.parametrize("name", ["tfp", "tfi"])
def test_classic_stages_are_bit_identical_for_any_chunk_size(name, clip, tmp_path):
    for chunk in (7, 100, 1000):
        run_pipeline(name, clip, tmp_path / str(chunk), chunk=chunk)
        np.testing.assert_array_equal(read_output(tmp_path / str(chunk), "image"), read_output(tmp_path / "7", "image"))


def test_readout_and_time_coordinates_follow_start_stop_and_rate(clip, out, spikes):
    run_pipeline("tfp", clip, out, rate="20 kHz", start="2.5ms", stop=211)
    image = spikeline.open_run(out)["clip"]["image"]
    assert image.dims == ("readout", "y", "x")
    assert image.readout.values.tolist() == [70, 90, 110, 130, 150, 170, 190]
    assert image.time.values[0] == 70 / 20000
    np.testing.assert_allclose(image.sel(readout=90), spikes[70:111].mean(0), atol=1e-5)


def test_several_outputs_and_tables(clip, out, spikes):
    run_pipeline(
        build_graph(
            ["both.peaks", "again"], both=("split_outputs", "tfp"), again=("take_neighbor_maxima", "both.dark")
        ),
        clip,
        out,
        chunk=60,
    )
    images, peaks = compute_reference_tfp(spikes), spikeline.open_run(out)["clip"]["both.peaks"]
    np.testing.assert_allclose(read_output(out, "again"), compute_neighbor_maxima(1 - images), atol=1e-5)
    for image, rows in zip(images, peaks, strict=True):
        actual = rows.dropna("row").sel(column=["y", "x"]).values
        np.testing.assert_array_equal(actual, np.argwhere(image == image.max())[:3])


def test_crop_then_bin(clip, out, spikes):
    region = ("crop", {"spikes": "spikes"}, {"left": 3, "top": 1, "width": 21, "height": 10})
    cropped = build_graph(["small"], region=region, small=("bin", "tfp"))
    cropped["stages"]["tfp"]["inputs"] = {"spikes": "region"}
    run_pipeline(cropped, clip, out, chunk=40)
    expected = compute_reference_tfp(spikes[:, 1:11, 3:23]).reshape(-1, 5, 2, 10, 2).mean((2, 4))
    np.testing.assert_allclose(read_output(out, "small"), expected, atol=2e-5)


@pytest.mark.parametrize("backward", [False, True])
def test_each_segment_initializes_its_state_on_the_preceding_items(tmp_path, backward):
    spikes = make_spikes(20 * WARM_UP_ITEMS * 6)
    clip, images = write_dat(tmp_path / "clip.dat", spikes), quantize_images(compute_reference_tfp(spikes))
    expected = []
    for first in range(0, len(images), 2 * WARM_UP_ITEMS):
        start, stop = (
            (first, first + 3 * WARM_UP_ITEMS)
            if backward
            else (max(0, first - WARM_UP_ITEMS), first + 2 * WARM_UP_ITEMS)
        )
        expected += list(compute_reference_chain(images[start:stop], backward)[first - start :][: 2 * WARM_UP_ITEMS])
    chain = build_graph(["chain"], chain=("Chain", "tfp", {"backward": backward}))
    for chunk in (160, 1000):
        run_pipeline(chain, clip, tmp_path / str(chunk), segments=3, chunk=chunk)
        np.testing.assert_array_equal(quantize_images(read_output(tmp_path / str(chunk), "chain")), expected)
    with pytest.raises(spikeline.SpikelineError, match=r"segments\) was 3, is unset"):
        run_pipeline(chain, clip, tmp_path / "160")


def test_direction_change_materializes_input_of_view(clip, out, spikes):
    stages = {
        "halved": ("KeepAlternateSpikes", {"spikes": "spikes"}),
        "intervals": ("interval", {"spikes": "halved"}),
        "least": ("BackwardMinimum", {"intervals": "intervals"}),
    }
    run_pipeline(build_graph(["least"], **stages), clip, out, chunk=60)
    rates = 1 / compute_reference_intervals(spikes & (spikes.cumsum(0) % 2 == 1))[20:313:20]
    np.testing.assert_allclose(read_output(out, "least"), np.minimum.accumulate(rates[::-1])[::-1], atol=1e-5)


def test_a_finished_output_keeps_its_context_while_its_sibling_is_computed(clip, out, spikes):
    siblings = build_graph(
        ["both.peaks", "wide"], both=("split_outputs", "tfp"), wide=("take_neighbor_maxima", "both.dark")
    )
    run_pipeline(siblings, clip, out, save="both.dark")
    run_pipeline(siblings, clip, out, chunk=60)
    np.testing.assert_allclose(
        read_output(out, "wide"), compute_neighbor_maxima(1 - compute_reference_tfp(spikes)), atol=1e-5
    )


def test_clip_stages_get_their_context_and_tables_stay_exact(clip, out, spikes):
    run_pipeline(
        build_graph(
            ["copy"], counts=("count_clip_spikes", {"spikes": "spikes"}), copy=("copy_table", {"rows": "counts"})
        ),
        clip,
        out,
        chunk=40,
    )
    expected = [[2**24 + 1 + n, spikes[n - 20 : n + 21].sum()] for n in range(20, 313, 20)]
    np.testing.assert_array_equal(read_output(out, "copy")[:, 0], expected)


def test_large_frames_get_chunks_that_are_not_mostly_context(tmp_path, monkeypatch):
    monkeypatch.setattr("spikeline.pipeline.planning.chunk_size.CPU_CHUNK_BYTES", 1)
    run_pipeline("tfi", write_dat(tmp_path / "clip.dat", make_spikes(2000)), tmp_path / "out")
    assert Output.find(Location.from_path(tmp_path / "out/clip/image")).record.task_readout_count >= 320
