"""A mosaic is detected from the spikes, and no gray recording is."""

import numpy as np
import pytest

import spikeline
from spikeline.core.bayer import BAYER_PATTERNS, sample_mosaic
from spikeline.core.frame_layout import PCIE_LAYOUT, FrameLayout, RawFrames
from spikeline.stages.color.detection import count_raw_spikes, detect_patterns, sample_spike_counts
from spikeline.stages.data.spikes import Spikes
from spikeline.storage.readers.discovery import find_sources
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording
from tests.support.mosaics import make_mosaic_spikes, render_color_light
from tests.support.recordings import write_dat

SIZE = (128, 96)


def draw_counts(rates, length=80, seed=0):
    """Return the spike counts of pixels with constant `rates` and a fixed pattern of 5%."""
    generator = np.random.default_rng(seed)
    return np.floor(length * rates * generator.normal(1, 0.05, rates.shape) + generator.random(rates.shape))


@pytest.mark.parametrize("pattern", BAYER_PATTERNS)
@pytest.mark.parametrize("gain", [1, 0.05])
def test_mosaic_is_detected_up_to_red_and_blue(pattern, gain):
    counts = draw_counts(gain * sample_mosaic(render_color_light(1, SIZE)[0], pattern))
    assert set(detect_patterns(counts)) == {pattern, pattern.translate(str.maketrans("RB", "BR"))}


@pytest.mark.parametrize("name", ["texture", "columns", "rows", "both", "checkerboard", "hot pixels", "black"])
def test_gray_sensor_patterns_are_not_mosaics(name):
    rates = render_color_light(1, SIZE, period=0.4 if name == "texture" else 5)[0, ..., 1]
    y, x = np.indices(rates.shape) % 2
    is_hot = np.random.default_rng(0).random(rates.shape) < 0.01
    gains = {
        "columns": 0.3 * x,
        "rows": 0.3 * y,
        "both": 0.02 * (x + y),
        "checkerboard": x ^ y,
        "hot pixels": 2 * is_hot,
    }
    assert not detect_patterns(draw_counts(rates * (1 + gains.get(name, -float(name == "black")))))


def test_no_shared_recording_is_a_mosaic(shared):
    paths = [*shared.glob("data/**/*.dat"), *shared.glob("data/real/*.npz")]
    assert len(paths) >= 11
    for path in paths:
        recording = open_recording(find_sources(path, join=None)[0], ReaderOptions())
        for start in recording.readouts[::100]:
            assert not detect_patterns(sample_spike_counts(recording, recording.readouts[start : start + 100])), path


@pytest.mark.parametrize("layout", [PCIE_LAYOUT, FrameLayout(13, 7, 13, True), FrameLayout(20, 6, 32, False, True)])
def test_counts_of_raw_frames_equal_those_of_decoded_spikes(layout):
    raw = RawFrames(
        range(3), np.random.default_rng(0).integers(256, size=(3, layout.frame_bytes), dtype=np.uint8), layout
    )
    np.testing.assert_array_equal(count_raw_spikes(raw), Spikes.of(raw).numpy().sum(0))


def test_run_stops_on_a_mosaic_before_it_writes(tmp_path, out):
    clip = write_dat(tmp_path / "clip.dat", make_mosaic_spikes("GRBG", length=61, size=SIZE))
    options = {"size": SIZE, "executor": "local"}
    with pytest.raises(spikeline.SpikelineError, match=r"Bayer mosaic.*GBRG.*GRBG.*none"):
        spikeline.run("tfp", clip, out, **options)
    assert not out.exists()
    assert spikeline.compute("tfp", clip, bayer="none", **options)["image"].shape == (2, 96, 128)
    assert spikeline.ingest(clip, out, **options).written  # spikes are stored without interpretation
