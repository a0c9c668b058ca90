"""Kernels use raw pointers, and no pointer may outlive its array."""

import ctypes
import platform

import numpy as np
import pytest

from tests.support.recordings import make_spikes, read_output, run_pipeline, write_dat

M_PERTURB = -6


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's mallopt")
@pytest.mark.parametrize("graph", ["reconstruct", "reconstruct-fast", "maf", "tfstp"])
def test_output_is_unchanged_when_freed_memory_is_overwritten(graph, tmp_path):
    recording = write_dat(tmp_path / "clip.dat", make_spikes(81))
    run_pipeline(graph, recording, tmp_path / "expected", precision="float32")
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_PERTURB, 0xFF)
    try:
        run_pipeline(graph, recording, tmp_path / "poisoned", precision="float32")
    finally:
        mallopt(M_PERTURB, 0)
    np.testing.assert_array_equal(
        read_output(tmp_path / "poisoned", "image"), read_output(tmp_path / "expected", "image")
    )
