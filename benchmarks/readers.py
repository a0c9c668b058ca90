"""Compare each reader's throughput with its library's raw read of the same file, from the page cache.

python benchmarks/readers.py [--readouts 2000]

A reader reads in chunks, as in a run. Its time covers validating the values and decoding them to upright packed spikes.
Opening is timed separately.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from measure import print_table

from spikeline.core.frame_layout import PCIE_LAYOUT
from spikeline.stages.kernels.cpu import packed_bits
from spikeline.stages.runtime.allocator import configure_allocator
from spikeline.storage.readers.dat import pcie
from spikeline.storage.readers.discovery import find_sources
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording

TARGET_RATIO = 0.5  # relative to the library's throughput
CHUNK_READOUT_COUNT = 400  # read-outs
REPEAT_COUNT = 5


def make_spikes(readout_count):
    rng = np.random.default_rng(0)
    y, x = np.ogrid[:250, :400]
    light = (0.3 + 0.25 * np.sin(x / 37 + y / 53) * np.cos(y / 29)).astype(np.float32)
    charge, spikes = rng.random(light.shape, np.float32), np.empty((readout_count, 250, 400), np.uint8)
    for frame in spikes:
        charge += light
        frame[:] = charge >= 1
        charge -= frame
    return spikes


def write_pcie(path, spikes):
    """Write a PCIe capture with valid tags and arbitrary pixels, which do not affect the speed."""
    frames = np.resize(np.packbits(spikes), (len(spikes) // 10, PCIE_LAYOUT.frame_bytes)).view("<u2")
    tags = frames[:, pcie.RECORD_BYTES // 2 - 1 :: pcie.RECORD_BYTES // 2]
    tags[:], tags[:, 0], tags[:, -1] = 1 << 4, pcie.FIRST_TAG << 4, pcie.LAST_TAG << 4
    frames.tofile(path)


def make_h5_writer(**options):
    def write_file(path, spikes):
        with h5py.File(path, "w") as file:
            file.create_dataset("raw_spike", data=spikes, **options)

    return write_file


def make_dat_writer(padding_bits=0, bit_order="little"):
    return lambda path, spikes: np.packbits(
        np.pad(spikes, ((0, 0), (0, 0), (0, padding_bits))), bitorder=bit_order
    ).tofile(path)


def read_dat(path):
    np.fromfile(path, np.uint8)


def read_npz(path):
    with np.load(path) as file:
        file["arr_0"]


def read_h5(path):
    with h5py.File(path) as file:
        file["raw_spike"][:]


def to_time_last(spikes):
    return spikes.transpose(1, 2, 0).copy()


CASES = [
    (".dat", "plain", make_dat_writer(), read_dat, {}),
    (".dat", "416-wide", make_dat_writer(padding_bits=16), read_dat, {}),
    (".dat", "most significant bit first", make_dat_writer(bit_order="big"), read_dat, {"bit_order": "msb"}),
    (".dat", "PCIe", write_pcie, read_dat, {}),
    (".npy", "(T,H,W)", np.save, np.load, {}),
    (".npy", "(H,W,T)", lambda path, spikes: np.save(path, to_time_last(spikes)), np.load, {}),
    (".npy", "time-packed", lambda path, spikes: np.save(path, np.packbits(spikes, 0, "little")), np.load, {}),
    (".npz", "(T,H,W)", np.savez, read_npz, {}),
    (".npz", "(T,H,W), compressed", np.savez_compressed, read_npz, {}),
    (".npz", "(H,W,T), compressed", lambda path, spikes: np.savez_compressed(path, to_time_last(spikes)), read_npz, {}),
    (".h5", "contiguous", make_h5_writer(), read_h5, {}),
    (".h5", "gzip", make_h5_writer(compression="gzip", compression_opts=1), read_h5, {}),
]


def time_function(function, *arguments):
    """Return the duration in seconds and the result of `function(*arguments)`."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def read_all(recording):
    for start in range(0, len(recording.readouts), CHUNK_READOUT_COUNT):
        raw = recording.read(recording.readouts[start : start + CHUNK_READOUT_COUNT])
        packed_bits.decode_frames(raw.data, raw.layout)


def measure_readers(readout_count=2000, only=""):
    """Return a table row for each format whose name contains `only`, from the best of five runs."""
    configure_allocator()  # as a worker does; the library gains from it too
    spikes, rows, modification_times = make_spikes(readout_count), [], itertools.count(1)
    for suffix, variant, write_file, raw_read, options in CASES:
        if only not in f"{suffix} {variant}":
            continue
        with tempfile.TemporaryDirectory() as directory:
            write_file(path := Path(directory, f"spikes{suffix}"), spikes)
            (source,), times = find_sources(path, join=None), []
            for _ in range(REPEAT_COUNT):
                os.utime(path, (0, next(modification_times)))  # a new modification time invalidates the spill file
                open_seconds, recording = time_function(open_recording, source, ReaderOptions.parse(**options))
                times.append((open_seconds, time_function(read_all, recording)[0], time_function(raw_read, path)[0]))
            (open_seconds, reader_seconds, library_seconds), megabytes = (
                np.min(times, axis=0).tolist(),
                path.stat().st_size / 1e6,
            )
        rows.append(
            {
                "format": f"{suffix} {variant}",
                "open_ms": round(1000 * open_seconds),
                "readouts_per_s": round(len(recording.readouts) / reader_seconds),
                "reader_mb_per_s": round(megabytes / reader_seconds, 1),
                "library_mb_per_s": round(megabytes / library_seconds, 1),
                "ratio": round(library_seconds / reader_seconds, 2),
                "target_met": library_seconds / reader_seconds >= TARGET_RATIO,
            }
        )
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readouts", type=int, default=2000)
    parser.add_argument("--only", default="", help="formats with this in their name")
    arguments = parser.parse_args()
    print_table("Readers", measure_readers(arguments.readouts, arguments.only))
