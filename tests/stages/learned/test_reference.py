"""Compares the networks with reference outputs, and the shipped weights with ground-truth images."""

import numpy as np
import pytest
from PIL import Image

from spikeline.stages.data.spikes import Intervals, Spikes
from tests.support.network_stages import (
    RECONSTRUCTION_OUTPUTS,
    assert_outputs_close,
    compute_psnr,
    read_dat,
    run_network_stages,
)
from tests.support.reference_weights import convert_reference_weights


@pytest.fixture
def reference_rates(monkeypatch):
    """Compute rates as the reference does: spikes at read-outs start - 1 and stop, and intervals capped at 255."""
    compute_rates = Intervals.rates

    def compute_reference_rates(intervals, device):
        spikes = intervals.spikes
        packed = np.pad(spikes.packed, ((1, 1), (0, 0), (0, 0)), constant_values=255)
        padded_spikes = Spikes(range(spikes.readouts.start - 1, spikes.readouts.stop + 1), packed, spikes.width)
        return compute_rates(Intervals(intervals.readouts, padded_spikes), device).clamp(min=1 / 255)

    monkeypatch.setattr(Intervals, "rates", compute_reference_rates)


@pytest.mark.usefixtures("reference_rates")
def test_float32_matches_reference_outputs(shared, tmp_path):
    reference = np.load(shared / "study/golden.npz")
    outputs = run_network_stages(
        read_dat(shared / "data/real/car.dat"), weights_directory=convert_reference_weights(shared / "study", tmp_path)
    )
    outputs = {name: values[reference["readout"] // 20 - 1] for name, values in outputs.items()}
    assert_outputs_close(outputs, {**reference, "flow": reference["flow"].transpose(0, 2, 3, 1)})


@pytest.mark.parametrize(
    ("clip", "initial_psnr", "recurrent_psnr"),
    [("200_part1", 38.23, 38.31), ("203_part1", 36.02, 36.72), ("203_part2", 35.76, 36.08)],
)
def test_default_settings_reproduce_reds_psnr(shared, clip, initial_psnr, recurrent_psnr):
    path = shared / f"data/reds/{clip}_key_id151.dat"
    ground_truth = np.array(Image.open(path.with_suffix(".png")).convert("L")) / 255
    outputs = run_network_stages(read_dat(path, start=10), RECONSTRUCTION_OUTPUTS, precision="auto", image_count=8)
    for name, expected_psnr in (("initial", initial_psnr), ("image", recurrent_psnr)):
        assert compute_psnr((outputs[name][6] / 0.6).clip(0, 1), ground_truth) == pytest.approx(expected_psnr, abs=0.05)
