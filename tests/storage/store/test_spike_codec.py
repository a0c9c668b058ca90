from unittest import mock

import numpy as np
import pytest
import zarr
from numcodecs import Blosc

import spikeline
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.byte_transposition import transpose_bytes
from spikeline.storage.store.output import Output
from tests.support.recordings import FRAME_SIZE


@pytest.mark.parametrize("shape", [(1, 1), (15, 40), (16, 16), (17, 131), (200, 65)])
def test_transposition_of_views_equals_that_of_numpy(shape):
    source = np.random.default_rng(0).integers(1, 256, (shape[0], shape[1] + 5), np.uint8)[:, 3:-2]
    buffer = np.zeros((shape[1] + 2, shape[0] + 2), np.uint8)
    transpose_bytes(source, buffer[1:-1, 1:-1])
    np.testing.assert_array_equal(buffer, np.pad(source.T, 1))


def test_windows_of_one_chunk_decompress_it_once(clip, spikes, out):
    spikeline.ingest(clip, out, size=FRAME_SIZE)
    array, packed = (
        Output.find(Location.from_path(out / "clip/spikes")).array,
        np.packbits(spikes, -1, bitorder="little"),
    )
    with mock.patch("numcodecs.Blosc", wraps=Blosc) as codec_class:
        for start in 0, 100, 200:
            np.testing.assert_array_equal(array.read(range(start, start + 41)), packed[start : start + 41])
    assert codec_class.call_count == 1


def test_zarr_reads_compressed_spikes(clip, spikes, out):
    spikeline.ingest(clip, out, size=FRAME_SIZE, chunk=100)
    array = zarr.open_array(out / "clip/spikes/spikes")
    assert [type(codec).__name__ for codec in array.compressors] == ["BloscCodec", "Crc32cCodec"]
    np.testing.assert_array_equal(array[:], np.packbits(spikes, axis=-1, bitorder="little"))
