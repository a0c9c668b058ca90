import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spikeline.core.frame_layout import FrameLayout
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.stages.kernels.cpu import packed_bits
from spikeline.stages.preprocessing.crop import Crop
from tests.support.recordings import (
    compute_reference_intervals,
    compute_reference_tfp,
    read_output,
    run_pipeline,
    write_dat,
)

INTERVAL_GRAPH = {
    "stages": {"spikes": {"type": "decode"}, "intervals": {"type": "interval", "inputs": {"spikes": "spikes"}}},
    "save": ["intervals"],
}


def make_sparse_spikes(length, size, seed):
    """Return spikes whose pixels never fire, have intervals of hundreds of read-outs, or always fire."""
    generator = np.random.default_rng(seed)
    probabilities = np.resize([0, 1, 0.002, 0.005, 0.02, 0.3, 0.9], size[::-1])
    return generator.random((length, *size[::-1])) < probabilities


def wrap_spikes(spikes):
    return Spikes(range(len(spikes)), np.packbits(spikes, axis=2, bitorder="little"), spikes.shape[2])


@given(st.integers(1, 800), st.integers(0, 99), st.data())
def test_intervals_match_equations_2_to_4(length, seed, data):
    spikes = make_sparse_spikes(length, (9, 1), seed)
    first = data.draw(st.integers(0, length - 1))
    readouts = range(first, data.draw(st.integers(first + 1, length)), data.draw(st.sampled_from([1, 3, 20, 31, 70])))
    actual = Intervals(range(length), wrap_spikes(spikes)).at(readouts).numpy()
    np.testing.assert_array_equal(actual, compute_reference_intervals(spikes)[readouts])


@pytest.mark.parametrize("chunk", [37, 300, 5000])
def test_intervals_use_context_beyond_chunks_and_the_selected_range(tmp_path, chunk):
    spikes = make_sparse_spikes(900, (12, 2), 1)
    recording = write_dat(tmp_path / "clip.dat", spikes)
    run_pipeline(INTERVAL_GRAPH, recording, tmp_path / "out", size="12x2", chunk=chunk, start=13, stop=870)
    np.testing.assert_array_equal(
        read_output(tmp_path / "out", "intervals"), compute_reference_intervals(spikes)[13:870]
    )


def test_kernels_process_frames_of_several_tiles():
    spikes = np.tile(make_sparse_spikes(60, (7, 1), 2), (1, 20, 200))
    assert wrap_spikes(spikes).packed[0].size > 3 * packed_bits.TILE_BYTES
    actual = Intervals(range(60), wrap_spikes(spikes)).numpy()
    np.testing.assert_array_equal(actual, np.tile(compute_reference_intervals(spikes[:, :1, :7]), (1, 20, 200)))
    counts = packed_bits.count_spikes(
        wrap_spikes(spikes).packed, np.array([3]), np.array([44]), np.arange(256, dtype=np.uint16)[None]
    )
    np.testing.assert_array_equal(counts[0], spikes[3:44].sum(0))


@given(st.integers(1, 30), st.integers(0, 17), st.booleans())
def test_decode_frames_supports_any_row_length(width, padding_bits, bottom_up):
    stored = np.random.default_rng(width).random((3, 8, width + padding_bits)) < 0.5
    data = np.packbits(stored, bitorder="little").reshape(3, -1)
    packed = packed_bits.decode_frames(data, FrameLayout(width, 8, width + padding_bits, bottom_up))
    expected = stored[:, :: -1 if bottom_up else 1, :width]
    np.testing.assert_array_equal(Spikes(range(3), packed, width).numpy(), expected)


@pytest.mark.parametrize("window", [1, 41, 255])
def test_tfp_is_the_mean_of_its_window(tmp_path, window):
    spikes = make_sparse_spikes(400, (12, 6), 3)
    run_pipeline(
        "tfp", write_dat(tmp_path / "clip.dat", spikes), tmp_path / "o", size="12x6", set={"image.window": window}
    )
    np.testing.assert_allclose(read_output(tmp_path / "o", "image"), compute_reference_tfp(spikes, window), atol=1e-5)


def test_tfi_is_the_reciprocal_of_the_interval(tmp_path):
    spikes = make_sparse_spikes(400, (12, 2), 4)
    run_pipeline("tfi", write_dat(tmp_path / "clip.dat", spikes), tmp_path / "o", size="12x2")
    np.testing.assert_allclose(
        read_output(tmp_path / "o", "image"), 1 / compute_reference_intervals(spikes, np.inf)[20:380:20], atol=1e-5
    )


@given(st.integers(0, 20), st.integers(1, 17), st.integers(0, 3))
def test_crop_matches_array_slicing(left, width, top):
    spikes = np.random.default_rng(left).random((2, 5, 37)) < 0.5
    cropped = Crop(left=left, top=top, width=width, height=2).run(range(2), wrap_spikes(spikes))
    np.testing.assert_array_equal(cropped.packed, wrap_spikes(spikes[:, top : top + 2, left : left + width]).packed)
