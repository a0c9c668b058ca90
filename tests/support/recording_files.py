"""Simulates spikes, bool (read-out, y, x), and writes and reads them in each supported file format."""

from itertools import product

import h5py
import numpy as np
import scipy.io
from numcodecs import Blosc

from spikeline.stages.preprocessing.decode import Decode
from spikeline.storage.readers.discovery import find_sources
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording


def make_scene(size=(400, 250), seed=0):
    """Return light, float32 (y, x) from 0 to 1, for `size` (width, height): blocks of several sizes on a gradient."""
    rng, (width, height) = np.random.default_rng(seed), size
    y, x = np.ogrid[:height, :width]
    light = x / width + sum(rng.random((height, width))[y // side, x // side] for side in (7, 19, 61))
    return ((light - light.min()) / np.ptp(light)).astype(np.float32)


def simulate_spikes(light, length, *, speed=0, seed=0):
    """Return `length` read-outs of spikes under `light` (y, x), which rolls by `speed` pixels per read-out."""
    charge, spikes = np.random.default_rng(seed).random(light.shape, np.float32), []
    for readout in range(length):
        charge += np.roll(light, speed * readout, axis=1).clip(max=1)
        spikes.append(charge >= 1)
        charge -= spikes[-1]
    return np.stack(spikes)


def save_dat(path, spikes, *, padding_bits=0, flip=True, bit_order="little"):
    rows = np.pad(spikes[:, ::-1] if flip else spikes, ((0, 0), (0, 0), (0, padding_bits)), constant_values=1)
    np.packbits(rows, bitorder=bit_order).tofile(path)
    return path


def encode_pcie_records(spikes):
    """Return the records, uint8 (record, 64), of 1000x1000 `spikes`, with the rows stored bottom-up."""
    words = np.packbits(np.pad(spikes[:, ::-1].reshape(-1, 500), ((0, 0), (0, 12))), axis=1, bitorder="little").view(
        "<u2"
    )
    record_index = np.arange(len(words)) % 2000
    # As in a real capture: lines 500 to 1 on channels 0 and 1, then lines 1 to 500 on channels 2 and 3.
    line = np.where(record_index < 1000, 500 - record_index // 2, record_index // 2 - 499)
    channel = record_index % 2 + 2 * (record_index >= 1000)
    words[:, -1] |= (line << 4 | channel << 14).astype("<u2")
    return words.view(np.uint8)


def save_npy(path, values):
    np.save(path, values)
    return path


def save_npz(path, *, compress=True, **arrays):
    (np.savez_compressed if compress else np.savez)(path, **arrays)
    return path


def save_hdf5(path, values, name="raw_spike", **options):
    with h5py.File(path, "w") as file:
        file.create_dataset(name, data=values, **options)
    return path


def write_with_headers(path, spikes, header, *, flip=True):
    frames = np.packbits((spikes[:, ::-1] if flip else spikes).reshape(len(spikes), -1), axis=1, bitorder="little")
    path.write_bytes(b"".join(header + frame.tobytes() for frame in frames))
    return path


def write_mat(path, *, compress=True, **variables):
    scipy.io.savemat(path, variables, do_compression=compress)
    return path


def write_blosc(path, values, chunks):
    """Write `values` as HDF5's Blosc plugin does: each whole chunk as one Blosc buffer."""
    padded = np.pad(values, [(0, -length % step) for length, step in zip(values.shape, chunks, strict=True)])
    with h5py.File(path, "w") as file:
        options = {"chunks": chunks, "compression": 32001, "allow_unknown_filter": True}
        dataset = file.create_dataset("raw_spike", values.shape, values.dtype, **options)
        for origin in product(*map(range, [0] * values.ndim, values.shape, chunks)):
            chunk = padded[tuple(slice(first, first + step) for first, step in zip(origin, chunks, strict=True))]
            dataset.id.write_direct_chunk(origin, Blosc().encode(np.ascontiguousarray(chunk)))
    return path


def to_time_last(spikes):
    return np.ascontiguousarray(spikes.transpose(1, 2, 0))


def to_time_packed(spikes):
    return np.packbits(spikes, axis=0, bitorder="little")


def open_test_recording(path, *, join=None, **options):
    (source,) = find_sources(path, join=join)
    return open_recording(source, ReaderOptions.parse(**options))


def decode_recording(recording, readouts=None):
    """Return `readouts` of `recording`, by default all, as bool (read-out, y, x)."""
    readouts = readouts or recording.readouts
    return Decode().run(readouts, recording.read(readouts)).numpy().astype(bool)
