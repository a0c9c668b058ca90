"""Fuzzes the readers under limits on memory and time, in a process of its own.

python -m tests.storage.readers.fuzzing [SECONDS] prints the number of outcomes of each kind as JSON.
"""

import faulthandler
import itertools
import json
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from spikeline.errors import SpikelineError
from spikeline.storage.readers.base import RecordingGapError
from tests.support import recording_files

MEMORY_LIMIT = 2**30  # bytes of address space beyond that of the warm process
CASE_TIMEOUT = 60  # seconds
BATCH_SIZE = 150
SIZE, LENGTH = (160, 120), 32
HEADER = b"\x12\x34\x56\x78" + bytes(20)


def write_pcie(path, spikes):
    recording_files.encode_pcie_records(spikes).tofile(path)


# By file name: the writer, and the options that the format needs.
FORMATS = {
    "plain.dat": (recording_files.save_dat, {"size": SIZE}),
    "header.bin": (
        lambda path, spikes: recording_files.write_with_headers(path, spikes, HEADER),
        {"size": SIZE, "frame_header": len(HEADER)},
    ),
    "pcie.dat": (write_pcie, {}),
    "thw.npy": (recording_files.save_npy, {}),
    "hwt.npy": (
        lambda path, spikes: recording_files.save_npy(path, recording_files.to_time_last(spikes).astype("f4")),
        {},
    ),
    "time-packed.npy": (
        lambda path, spikes: recording_files.save_npy(path, recording_files.to_time_packed(spikes)),
        {},
    ),
    "row-packed.npy": (lambda path, spikes: recording_files.save_npy(path, np.packbits(spikes, axis=2)), {}),
    "stored.npz": (lambda path, spikes: recording_files.save_npz(path, compress=False, spk=spikes), {}),
    "compressed.npz": (
        lambda path, spikes: recording_files.save_npz(
            path, seq=recording_files.to_time_packed(spikes), length=len(spikes)
        ),
        {},
    ),
    "stored.mat": (
        lambda path, spikes: recording_files.write_mat(
            path, compress=False, spikes=recording_files.to_time_last(spikes)
        ),
        {},
    ),
    "compressed.mat": (
        lambda path, spikes: recording_files.write_mat(path, note="a", spikes=recording_files.to_time_last(spikes)),
        {},
    ),
    "blosc.h5": (lambda path, spikes: recording_files.write_blosc(path, spikes.view("u1"), (5, 50, 64)), {}),
}
FRAME_BYTES = {"plain.dat": 2400, "header.bin": 2400 + len(HEADER), "pcie.dat": 128_000}


def create_samples(directory, names=FORMATS):
    """Return, for each format in `names`, pairs of spikes and the bytes of their file."""
    moving = [
        recording_files.simulate_spikes(light * recording_files.make_scene(SIZE, 1) + 0.1, LENGTH, speed=1)
        for light in (0.1, 0.3)
    ]
    still = recording_files.simulate_spikes(0.5 * recording_files.make_scene(SIZE, 2) + 0.05, LENGTH)
    megapixel = np.random.default_rng(0).integers(2, size=(4, 1000, 1000), dtype=bool)
    samples = {name: [] for name in names}
    for name in names:
        write, _ = FORMATS[name]
        for spikes in [megapixel] if name == "pcie.dat" else [*moving, still]:
            write(directory / name, spikes)
            samples[name].append((spikes, (directory / name).read_bytes()))
    return samples


@st.composite
def draw_case(draw, samples):
    name = draw(st.sampled_from(list(FORMATS)))
    variant = draw(st.integers(0, len(samples[name]) - 1))
    size = len(samples[name][variant][1])
    # HDF5 files have no checksums by which to reject a change, and a library parses them.
    mutations = ["none", "truncate"] + ["change", "change", "delete", "insert"] * (not name.endswith(".h5"))
    mutation = draw(st.sampled_from(mutations))
    positions = st.integers(0, 300) | st.integers(0, size - 1) | st.integers(size - 300, size - 1)
    frame_bytes = FRAME_BYTES.get(name, 4096)
    if name in FRAME_BYTES and mutation in ("delete", "insert"):  # a loss is found by the intact frames around it
        margin = 1 if name == "pcie.dat" else 3
        positions = st.integers(margin * frame_bytes, size - (margin + 1) * frame_bytes)
    return name, variant, mutation, draw(positions), draw(st.integers(1, frame_bytes - 1))


def mutate(data, mutation, position, count):
    head, tail = data[:position], data[position:]
    if mutation == "change":
        return head + bytes([tail[0] ^ (count % 255 + 1)]) + tail[1:]
    if mutation == "insert":
        return head + np.random.default_rng(count).bytes(count) + tail
    return {"none": data, "truncate": head, "delete": head + tail[count:]}[mutation]


def read_frames(recording):
    """Return the frames by read-out, without those that are reported as a gap."""
    frames, pending = {}, [recording.readouts]
    while pending:
        readouts = pending.pop()
        try:
            frames |= zip(readouts, recording_files.decode_recording(recording, readouts), strict=True)
        except RecordingGapError as error:
            gap = error.readouts
            pending += filter(None, [range(readouts.start, gap.start), range(gap.stop, readouts.stop)])
    return frames


def check_case(directory, samples, case):
    """Return "accepted" or "rejected", and fail for any outcome but the correct spikes or a clear error."""
    name, variant, mutation, position, count = case
    spikes, data = samples[name][variant]
    (path := directory / f"mutated-{name}").write_bytes(mutate(data, mutation, position, count))
    try:
        recording = recording_files.open_test_recording(path, **FORMATS[name][1])
        frames = read_frames(recording)
    except SpikelineError as error:
        message = str(error)
    else:
        message = None
    if message is not None:
        assert mutation != "none", message
        assert str(path) in message
        assert "MemoryError" not in message
        return "rejected"
    if name not in FRAME_BYTES or mutation == "none":
        assert len(frames) == len(spikes)
    elif mutation == "truncate":
        assert len(frames) == position // FRAME_BYTES[name]
    else:
        assert len(frames) >= len(spikes) - (2 if name == "pcie.dat" else 6)
    # Inserted bytes look like a loss, and advance the later indices. A first PCIe frame with an invalid tag
    # looks like a partial frame, and is dropped.
    shifts = {"insert": (0, -1), "change": (0, 1)}.get(mutation, (0,)) if name in FRAME_BYTES else (0,)
    errors = sum(
        min(
            np.count_nonzero(frame != spikes[readout + shift]) for shift in shifts if 0 <= readout + shift < len(spikes)
        )
        for readout, frame in frames.items()
    )
    has_checksum = name.startswith("compressed")
    assert errors <= (8 if mutation == "change" and not has_checksum else 0)
    return "accepted"


def run_fuzzer(directory, seconds):
    samples, outcomes = create_samples(directory), Counter()
    for name in FORMATS:  # loads the libraries and kernels, and starts the threads
        check_case(directory, samples, (name, 0, "none", 0, 1))
    limit = psutil.Process().memory_info().vms + MEMORY_LIMIT
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    deadline = time.monotonic() + seconds
    for batch in itertools.count():

        @seed(batch)
        @settings(max_examples=BATCH_SIZE, deadline=None, database=None, suppress_health_check=list(HealthCheck))
        @given(draw_case(samples))
        def check_batch(case):
            faulthandler.dump_traceback_later(CASE_TIMEOUT, exit=True)
            outcome = check_case(directory, samples, case)
            faulthandler.cancel_dump_traceback_later()
            outcomes[f"{'intact' if case[2] == 'none' else 'mutated'} {outcome}"] += 1

        check_batch()
        if time.monotonic() >= deadline:
            break
    return outcomes


if __name__ == "__main__":
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(json.dumps(run_fuzzer(Path(temporary_directory), float(sys.argv[1]) if sys.argv[1:] else 0)))
