"""Measure long recordings and large clusters.

python benchmarks/scale.py [length] [start] [segments] [64-workers] [512-workers] [--directory DIR]

length       memory and time against a recording's length; it needs 30 GB of free disk
start        the time to the first commit
segments     the error of `--segments`
N-workers    how busy one driver keeps simulated GPUs, with a store on S3
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from measure import FRAME_BYTES, print_table, simulate_recording, time_command, write_repeated_clip
from simulated_cluster import measure_utilization, start_s3_server

import spikeline
from spikeline.core.events import ProgressEvent

HOUR_READOUTS = 144_000_000  # at 40 kHz
WINDOW_SECONDS = 15


def write_sparse_recording(clip, file, data_readout_count, readout_count):
    """Write a recording whose frames after `data_readout_count` are zero, and need no disk space."""
    os.truncate(write_repeated_clip(clip, file, data_readout_count * FRAME_BYTES), readout_count * FRAME_BYTES)
    return file


def measure_length_scaling(directory):
    clip, rows = simulate_recording(directory / "clip.dat"), []
    for gigabytes in (1, 10):
        recording = write_repeated_clip(clip, directory / "long.dat", gigabytes * 10**9)
        timing = time_command(["run", "tfp", recording, "--executor", "ray"], directory / "out")
        rows.append(
            {
                "input, GB": gigabytes,
                "seconds": timing.seconds,
                "steady read-outs/s": timing.steady_state_rate,
                "peak memory, MB": timing.peak_bytes / 1e6,
            }
        )
    print_table("tfp on Ray against the recording's length", rows)


def measure_first_commit(directory):
    class FirstCommitReached(BaseException):
        pass

    def stop_at_first_commit(event):
        if isinstance(event, ProgressEvent) and event.done:
            raise FirstCommitReached

    clip, rows = simulate_recording(directory / "start.dat"), []
    for name, readout_count in (("warm-up", 20_000), ("half a second", 20_000), ("one hour", HOUR_READOUTS)):
        recording = write_sparse_recording(clip, directory / "sparse.dat", 20_000, readout_count)
        start_time = time.perf_counter()
        with mock.patch("spikeline.storage.store.store.Store.get_free_bytes", return_value=None):
            try:
                options = {"size": "400x250", "executor": "local", "listener": stop_at_first_commit}
                spikeline.run("tfp", recording, directory / name, **options)
            except FirstCommitReached:
                rows.append({"at 40 kHz": name, "seconds to the first commit": time.perf_counter() - start_time})
    print_table("Time to the first commit", rows[1:])


def measure_segment_error(directory, size="96x64", image_count=128):
    rows = [{"warm-up, images": warm_up} for warm_up in (2, 8, 16, 32)]
    for name, speed in (("still", 0), ("slow", 0.05), ("fast", 0.5)):
        scene = simulate_recording(directory / f"{name}.dat", size, 20 * image_count, speed=speed)

        def reconstruct(store, scene=scene, **options):
            spikeline.run("reconstruct", scene, store, size=size, executor="local", precision="float32", **options)
            return spikeline.open_run(store)[scene.stem]["image"].values

        exact = reconstruct(directory / f"{name}-exact")
        for row in rows:
            warm_up = row["warm-up, images"]
            with mock.patch("spikeline.pipeline.planning.recording_status.WARM_UP_ITEMS", warm_up):
                segmented = reconstruct(directory / f"{name}-{warm_up}", segments=2)
            row[f"{name}, dB"] = float(-10 * np.log10(np.square(segmented - exact).mean((1, 2)).max()))
    print_table("The worst image of two segments against the exact run", rows)


def measure_cluster(worker_count, directory):
    clip, rows = directory / "frames.dat", []
    np.random.default_rng(0).integers(256, size=100 * FRAME_BYTES, dtype=np.uint8).tofile(clip)
    files = [write_sparse_recording(clip, directory / f"take{n}.dat", 100, HOUR_READOUTS) for n in range(worker_count)]
    for name, inputs, options in (
        ("an hour for each worker, --chunk 20k", files, {"chunk": "20k"}),
        ("an hour for each worker, default chunk", files, {}),
        ("one hour, --segments", files[0], {"segments": worker_count}),
    ):
        with start_s3_server():
            measurements = measure_utilization(
                worker_count, inputs, "s3://archive/images.zarr", WINDOW_SECONDS, **options
            )
        rows.append({"recordings": name} | measurements)
    print_table(f"{worker_count} simulated workers", rows)


if __name__ == "__main__":
    parts = {"length": measure_length_scaling, "start": measure_first_commit, "segments": measure_segment_error}
    parts |= {f"{count}-workers": partial(measure_cluster, count) for count in (64, 512)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(parts))
    parser.add_argument("--directory", help="the parent directory of the temporary files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as temporary_directory:
        for part in arguments.parts or parts:
            parts[part](Path(temporary_directory))
