import numpy as np
import pytest
import torch

from spikeline.stages.data.spikes import RATE_TABLE
from spikeline.stages.kernels import torch_intervals
from spikeline.stages.kernels.cpu import packed_bits
from tests.support.network_stages import pack_spikes


@pytest.mark.parametrize(("length", "positions"), [(2600, range(10, 2600, 7)), (30, range(30)), (1, range(1))])
def test_plain_torch_intervals_equal_the_numba_kernel(length, positions, monkeypatch):
    monkeypatch.setattr(torch_intervals, "MAX_TEMPORARY_BYTES", 4 * 10**6)  # several bands
    rates = np.resize([0, 1, 0.0005, 0.001, 0.003, 0.02, 0.5], (11, 21))
    packed = pack_spikes(np.random.default_rng(0).random((length, 11, 21)) < rates).packed
    actual = torch_intervals.compute_intervals(torch.tensor(packed), positions, torch.tensor(RATE_TABLE))
    np.testing.assert_array_equal(actual, packed_bits.compute_intervals(packed, positions, RATE_TABLE))
