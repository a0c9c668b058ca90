"""Unusual but legal names of local files."""

import os

import numpy as np

import spikeline
from tests.support.recordings import (
    compute_reference_tfp,
    make_spikes,
    read_output,
    run_command,
    run_pipeline,
    write_dat,
)


def test_double_colons_in_a_local_path_are_no_chained_url(tmp_path):
    spikes, out = make_spikes(61), tmp_path / "a::b" / "c::d.zarr"
    run_pipeline("tfp", write_dat(tmp_path / "a::b" / "take::1.dat", spikes), out)
    assert list(spikeline.open_run(out)) == ["take::1"]
    np.testing.assert_allclose(read_output(out, "image", "take::1"), compute_reference_tfp(spikes), atol=1e-5)
    spikeline.export(out, "image", tmp_path / "e::f.npy")
    np.testing.assert_allclose(np.load(tmp_path / "e::f.npy"), compute_reference_tfp(spikes), atol=1e-5)


def test_a_latin_1_name_works_under_a_strict_utf_8_locale(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    clip, out = write_dat(tmp_path / f"{name}.dat", make_spikes(61)), tmp_path / f"{name}.zarr"
    environment = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}  # as with LANG=en_US.UTF-8
    for arguments in (
        ("run", "tfp", clip, "--out", out, "--size", "28x18", "--save", "spikes,image"),
        ("inspect", clip, "--size", "28x18"),
        ("inspect", out),
        ("export", out, "spikes,image", "--to", tmp_path / f"{name}.mp4"),
    ):
        result = run_command(*arguments, env=environment, errors="surrogateescape")
        assert result.returncode == 0, result.stderr
    for suffix in ("gif", "tiff", "npy"):
        spikeline.export(out, "image", tmp_path / f"{name}.{suffix}")
        assert (tmp_path / f"{name}.{suffix}").stat().st_size
