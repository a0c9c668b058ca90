"""Other tools open outputs as they are. Only the tests of the statistics example read through spikeline."""

import runpy
import subprocess
import sys
import tracemalloc
from pathlib import Path

import dask
import dask.array as da
import ngff_zarr
import numpy as np
import pytest
import xarray as xr
import zarr

import spikeline
from spikeline.core.range_set import RangeSet
from spikeline.core.series import FULL_SCALE, IMAGE, Series
from tests.support.recordings import compute_reference_tfp, make_spikes, run_pipeline, write_dat
from tests.support.stores import OUTPUT_KINDS, OUTPUT_VALUES, RATE, READOUTS, create_output, write_output

pytestmark = pytest.mark.filterwarnings("error")
EXAMPLE = Path(__file__).parents[3] / "examples/statistics/summarise.py"


@pytest.fixture(scope="module", params=[None, RATE])
def run_output(request, tmp_path_factory):
    """The path of a real run's output, its rate, and the expected values."""
    directory, spikes = tmp_path_factory.mktemp("ran"), make_spikes(200)
    run_pipeline("tfp", write_dat(directory / "clip.dat", spikes), directory / "out.zarr", rate=request.param)
    return directory / "out.zarr/clip/image", request.param, compute_reference_tfp(spikes)


def test_xarray_has_values_coordinates_and_units(run_output):
    path, rate, expected = run_output
    image = xr.open_zarr(path)["image"]
    assert (image.dims, image.units) == (("readout", "y", "x"), "spikes per read-out")
    assert list(image.readout) == list(range(20, 180, 20))
    np.testing.assert_allclose(image, expected, atol=1e-5)
    assert ("time" in image.coords) == bool(rate)
    if rate:
        np.testing.assert_allclose(image.time, image.readout / rate)
        assert image.time.units == "s"


def test_zarr_and_dask_have_codes_and_their_scale(run_output):
    path, _, expected = run_output
    group = zarr.open_group(path, mode="r")
    scale = group["image"].attrs["scale_factor"]
    np.testing.assert_allclose(group["image"][:] * scale, expected, atol=1e-5)
    np.testing.assert_allclose(da.from_zarr(path / "image").compute() * scale, expected, atol=1e-5)
    assert list(group["readout"][:]) == list(range(20, 180, 20))


def test_ome_metadata_is_valid_and_has_time_scale(run_output):
    path, rate, expected = run_output
    (image,) = ngff_zarr.from_ngff_zarr(str(path), validate=True).images
    np.testing.assert_allclose(image.data.compute() / FULL_SCALE, expected, atol=1e-5)
    assert image.scale["readout"] == image.translation["readout"] == 20 / (rate or 1)
    assert image.axes_units["readout"] == ("second" if rate else None)


@pytest.mark.parametrize("name", OUTPUT_VALUES)
def test_xarray_opens_every_kind(store, name):
    array = xr.open_zarr(store / "clip" / name)[OUTPUT_KINDS[name].name]
    values = np.unpackbits(array.values, axis=2, count=51, bitorder="little") if name == "spikes" else array.values
    np.testing.assert_allclose(values, OUTPUT_VALUES[name], atol=1e-5)
    assert array.units == OUTPUT_KINDS[name].units
    assert array.attrs.get("components", []) == list(OUTPUT_KINDS[name].components)
    np.testing.assert_allclose(array.time, array.readout / RATE)


@pytest.mark.parametrize("name", ["image", "flow", "saliency", "boxes"])
def test_unwritten_items_read_as_nan(tmp_path, name):
    write_output(tmp_path, name, range(2), range(6, 8))
    array = xr.open_zarr(tmp_path / "clip" / name)[OUTPUT_KINDS[name].name]
    expected = np.full(array.shape, np.nan)
    expected[[0, 1, 6, 7]] = OUTPUT_VALUES[name][[0, 1, 6, 7]]
    np.testing.assert_allclose(array, expected, atol=1e-5)
    assert list(array.readout) == list(READOUTS)
    raw = da.from_zarr(tmp_path / "clip" / name / OUTPUT_KINDS[name].name)[2:6].compute()
    assert (np.isnan(raw) | (raw.astype(float) == 65535)).all()


def test_no_import_of_spikeline_is_needed(store):
    script = "import sys; sys.modules['spikeline'] = None; import xarray"
    script += "; print(float(xarray.open_zarr(sys.argv[1]).image.max()))"
    stdout = subprocess.check_output([sys.executable, "-W", "error", "-c", script, store / "clip/image"])
    assert float(stdout) == pytest.approx(OUTPUT_VALUES["image"].max(), abs=1e-5)


def test_statistics_example_matches_numpy(store, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["summarise.py", str(store), "--to", str(tmp_path / "statistics.npz")])
    runpy.run_path(EXAMPLE, run_name="__main__")
    image = OUTPUT_VALUES["image"]
    assert f"clip: 12 frames, mean {image.mean():.4f}" in capsys.readouterr().out
    with np.load(tmp_path / "statistics.npz") as statistics:
        np.testing.assert_allclose(statistics["clip/frame_mean"], image.mean((1, 2)), atol=1e-5)
        np.testing.assert_allclose(statistics["clip/pixel_deviation"], image.std(0), atol=1e-5)
        assert statistics["clip/histogram"].sum() == image.size


def test_the_statistics_example_holds_few_chunks_at_once(tmp_path):
    series = Series(IMAGE, range(4000), 64, 64)
    output = create_output(tmp_path, "image", series, items_per_chunk=20)
    output.array.write(0, np.full((4000, 64, 64), FULL_SCALE // 2, np.uint16))
    output.commit(RangeSet.from_ranges([range(4000)]), {})
    compute_statistics = runpy.run_path(EXAMPLE)["compute_statistics"]
    frames = spikeline.open_run(tmp_path)["clip"]["image"]
    with dask.config.set(num_workers=2):
        compute_statistics(frames[:20])  # imports
        tracemalloc.start()
        statistics = compute_statistics(frames)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (statistics["pixel_mean"] == 0.5).all()
    assert peak_bytes < frames.nbytes / 3
