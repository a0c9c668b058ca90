"""`open_run`: memory use, listing cost, selection, forked processes and NetCDF export."""

import multiprocessing
import pickle
import tracemalloc

import numpy as np
import pytest
import xarray as xr

from spikeline.core.range_set import RangeSet
from spikeline.core.series import SPIKES, Series
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.lazy_array import build_lazy_array
from spikeline.storage.store.output import Output
from spikeline.storage.store.xarray_reader import open_run
from tests.support.http_server import serve_directory
from tests.support.stores import OUTPUT_VALUES, RATE, create_output, write_output

HOUR_READOUT_COUNT = 3600 * 40_000


@pytest.mark.parametrize("method", ["sel", "isel"])
def test_one_frame_of_an_hour_needs_no_memory_per_readout(tmp_path, monkeypatch, store, method):
    series = Series(SPIKES, range(HOUR_READOUT_COUNT), 250, 400)
    output = create_output(tmp_path, "spikes", series, rate=40_000, items_per_chunk=40)
    output.array.write(HOUR_READOUT_COUNT - 40, np.full((40, 250, 50), 1, np.uint8))
    monkeypatch.setattr(Output, "_write_coordinates", lambda *_: None)  # 4,400 files that `open_run` does not read
    output.commit(RangeSet.from_ranges([series.readouts]), {})
    open_run(store)["clip"]["spikes"][0].compute()  # imports
    tracemalloc.start()
    spikes = open_run(tmp_path)["clip"]["spikes"]
    frame = getattr(spikes, method)(readout=HOUR_READOUT_COUNT - 4).compute()  # no other chunk exists
    repr(spikes)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (frame.shape, frame.sum(), frame.time.item()) == ((250, 400), 250 * 50, 3599.9999)
    assert peak_bytes < 10e6


@pytest.mark.parametrize(
    "key",
    [3, -1, np.s_[3:9], np.s_[5:5], np.s_[9:2], np.s_[::-3], np.s_[1:, 4, ::2], np.s_[5, [1, 7]], [7, 0], (), ...],
    ids=str,
)
def test_indexing_matches_numpy(store, key):
    image = open_run(store)["clip"]["image"]
    np.testing.assert_allclose(image[key], OUTPUT_VALUES["image"][key], atol=1e-5)
    np.testing.assert_allclose(image.data[key], OUTPUT_VALUES["image"][key], atol=1e-5)
    np.testing.assert_array_equal(image[key].time, image[key].readout / RATE)


def test_blocks_of_several_chunks_hold_the_right_items():
    codes = np.random.default_rng(0).integers(256, size=(2500, 1, 1), dtype=np.uint8)
    spikes = build_lazy_array(Series(SPIKES, range(2500), 1, 8), None, 1, lambda items: codes[items])
    assert spikes[1:].chunks[0][:2] == (2, 3)
    np.testing.assert_array_equal(spikes[1:], np.unpackbits(codes[1:], axis=-1, bitorder="little"))


def test_lazy_array_supports_masks_arithmetic_assignment_and_pickling(store):
    image, expected = open_run(store)["clip"]["image"], OUTPUT_VALUES["image"]
    assert list(image.where(image.time < 50 / RATE, drop=True).readout) == [20, 40]
    assert image.swap_dims(readout="time").sel(time=60 / RATE).readout == 60
    np.testing.assert_allclose(2 * image - image, expected, atol=1e-5)
    np.testing.assert_allclose(xr.concat([image[:3], image[3:] + 0], "readout"), expected, atol=1e-5)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(image))[3], expected[3], atol=1e-5)
    image[3] = 7
    assert (image[3] == 7).all()


def test_filesystem_calls_are_linear_in_the_recording_count(tmp_path, monkeypatch):
    call_counts, call = [], Location._call

    def count_call(*arguments):
        call_counts[-1] += 1
        return call(*arguments)

    for recording_count in (3, 12):
        root = tmp_path / str(recording_count)
        for index in range(recording_count):
            write_output(root, "boxes", recording=f"clip{index}")
        call_counts.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(Location, "_call", count_call)
            assert len([outputs["boxes"] for _, outputs in open_run(root).items()]) == recording_count
    assert call_counts[1] <= 4 * call_counts[0]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("protocol", ["file", "http"])
@pytest.mark.forks
def test_forked_process_reads_after_its_parent(store, protocol):
    def check_values():
        np.testing.assert_allclose(image, OUTPUT_VALUES["image"], atol=1e-5)  # in Dask's threads
        np.testing.assert_allclose(image[3], OUTPUT_VALUES["image"][3], atol=1e-5)

    with serve_directory(store.parent) as server:
        image = open_run(f"{server.url}/{store.name}" if protocol == "http" else store)["clip"]["image"]
        check_values()
        child = multiprocessing.get_context("fork").Process(target=check_values)
        child.start()
        child.join(30)
        exit_code = child.exitcode
        child.kill()
    assert exit_code == 0


@pytest.mark.parametrize("name", OUTPUT_VALUES)
def test_open_run_array_converts_to_netcdf(store, tmp_path, name):
    array = open_run(store)["clip"][name]
    array.to_netcdf(tmp_path / "a.nc")
    with xr.open_dataarray(tmp_path / "a.nc") as converted:
        xr.testing.assert_identical(converted, array)


@pytest.mark.parametrize("kind", ["spikes", "intervals", "image", "saliency"])
def test_open_zarr_array_converts_to_netcdf(store, tmp_path, kind):
    dataset = xr.open_zarr(store / "clip" / kind).astype("float32")  # SciPy writes NetCDF 3, without unsigned types
    for index, source in enumerate([dataset[kind], dataset.drop_attrs(deep=False)]):
        source.to_netcdf(tmp_path / f"{index}.nc", engine="scipy")
        with xr.open_dataarray(tmp_path / f"{index}.nc") as converted:
            xr.testing.assert_identical(converted, dataset[kind])
