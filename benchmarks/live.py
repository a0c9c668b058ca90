"""Measure the latency and the memory of following a 400x250 camera at 20 kHz.

python benchmarks/live.py [tfp] [reconstruct-fast] [--source stdin|file] [--seconds 60] [--chunk N] [--directory DIR]

This process plays the camera, and watches the commit record. An image's latency runs from the time at which the camera
would deliver the buffer with the last read-out of its clip, so a blocked pipe counts too. A minute needs 30 GB of disk.
The capture alone is 250 MB a second, so the table also gives the rate at which the idle disk takes synced writes.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from measure import build_command, print_table, simulate_recording, time_command

from spikeline.core.series import CLIP_LENGTH
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.output import read_record

OPTIONS_BY_GRAPH = {"tfp": [], "reconstruct-fast": ["--stride", 4000]}
BUFFER_READOUTS = 400
STARTUP_SECONDS = 8  # from the creation of the store to the camera's start, in which the stages are loaded
WARM_UP_SECONDS = 5  # of the recording, in which kernels and layout detection first run
POLL_SECONDS, MEMORY_POLL_COUNT = 0.005, 50


class Observer(threading.Thread):
    """Records when each image is committed, and the resident memory of `process`, until that ends."""

    def __init__(self, output_directory, process):
        super().__init__()
        self._directory, self._process = output_directory, process
        self.readouts, self.commit_times, self.memory_samples = [], [], []

    def run(self):
        version, poll_count = None, 0
        while self._process.poll() is None:
            time.sleep(POLL_SECONDS)
            with contextlib.suppress(FileNotFoundError, psutil.Error):
                if (poll_count := poll_count + 1) % MEMORY_POLL_COUNT == 0:
                    self.memory_samples.append((time.monotonic(), self._process.memory_info().rss))
                if (new_version := (self._directory / "zarr.json").stat().st_mtime_ns) != version:
                    version = new_version
                    self._record_commit()

    def _record_commit(self):
        record = read_record(Location.from_path(self._directory))
        ranges = record.committed_items.ranges
        if record.is_growing and ranges and ranges[0].start == 0:
            new_readouts = record.series.readouts[len(self.readouts) : ranges[0].stop]
            self.readouts += new_readouts
            self.commit_times += [time.monotonic()] * len(new_readouts)


def play_camera(stream, buffer, buffer_count, rate):
    """Write `buffer` to `stream` at the camera's pace. Return the start time, and the longest delay of a write."""
    start_time, max_delay = time.monotonic(), 0
    for index in range(1, buffer_count + 1):
        due_time = start_time + index * BUFFER_READOUTS / rate
        time.sleep(max(0, due_time - time.monotonic()))
        stream.write(buffer)
        stream.flush()
        max_delay = max(max_delay, time.monotonic() - due_time)
    return start_time, max_delay


def measure_disk_rate(file, buffer, buffer_count=200):
    """Return the megabytes a second of appending `buffer` to `file` as a capture does, syncing every second one."""
    start_time = time.monotonic()
    with file.open("wb", buffering=0) as stream:
        for index in range(buffer_count):
            stream.write(buffer)
            if index % 2:
                os.fsync(stream.fileno())
                if sys.platform == "linux":
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    seconds = time.monotonic() - start_time
    file.unlink()
    return buffer_count * len(buffer) / seconds / 1e6


def measure_cpu_seconds(process):
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children()))


def measure_following(graph, buffer, directory, source, seconds, rate, chunk):
    store, file, is_pipe = directory / "out", directory / "live.dat", source == "stdin"
    inputs = ["-"] if is_pipe else [file, "--follow"]
    command = build_command("run", graph, *inputs, "--out", store, "--rate", rate, *OPTIONS_BY_GRAPH[graph])
    command += ["--chunk", chunk] if chunk else []
    disk_rate = measure_disk_rate(file, buffer)
    os.sync()
    process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    while not store.exists() and process.poll() is None:
        time.sleep(POLL_SECONDS)
    time.sleep(STARTUP_SECONDS)
    observer = Observer(store / "live/image", process)
    observer.start()
    buffer_count = round(seconds * rate / BUFFER_READOUTS)
    with process.stdin if is_pipe else file.open("wb") as stream:
        cpu_seconds = measure_cpu_seconds(process)
        start_time, max_delay = play_camera(stream, buffer, buffer_count, rate)
        cpu_seconds = measure_cpu_seconds(process) - cpu_seconds
    end_time = time.monotonic()
    if not is_pipe:
        process.send_signal(signal.SIGINT)
    observer.join()
    finish_seconds = time.monotonic() - end_time
    record = read_record(Location.from_path(store / "live/image"))
    if process.returncode or not record.is_finished or record.recipe["source.stop"] != buffer_count * BUFFER_READOUTS:
        raise SystemExit(f"{graph} ended with status {process.returncode}, without all {buffer_count} buffers")

    readouts = np.array(observer.readouts)
    arrival_times = start_time + ((readouts + CLIP_LENGTH // 2) // BUFFER_READOUTS + 1) * BUFFER_READOUTS / rate
    latencies = np.array(observer.commit_times) - arrival_times
    steady = latencies[readouts >= min(WARM_UP_SECONDS, seconds / 2) * rate]
    memory = [rss / 1e6 for sample_time, rss in observer.memory_samples if start_time < sample_time < end_time]
    return {
        "graph": " ".join(map(str, [graph, *OPTIONS_BY_GRAPH[graph]])),
        "images": len(record.series),
        "committed while following": len(readouts),
        "median latency, s": float(np.median(steady)) if steady.size else None,
        "99th percentile, s": float(np.percentile(steady, 99)) if steady.size else None,
        "maximum, s": float(steady.max()) if steady.size else None,
        "maximum with warm-up, s": float(latencies.max()) if latencies.size else None,
        "longest delay of a write, s": max_delay,
        "peak MB, first half": max(memory[: len(memory) // 2]),
        "peak MB, second half": max(memory[len(memory) // 2 :]),
        "busy cores": cpu_seconds / (end_time - start_time),
        "idle disk, MB/s": disk_rate,
        "finishing, s": finish_seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("graphs", nargs="*", choices=list(OPTIONS_BY_GRAPH))
    parser.add_argument("--source", choices=["stdin", "file"], default="stdin")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rate", type=int, default=20_000, help="read-outs a second")
    parser.add_argument("--chunk", help="read-outs in a task, in place of the default")
    parser.add_argument("--directory", help="the parent directory of the temporary files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as temporary_directory:
        file = simulate_recording(Path(temporary_directory, "clip.dat"), length=BUFFER_READOUTS)
        clip, graphs = file.read_bytes(), arguments.graphs or list(OPTIONS_BY_GRAPH)
        for graph in graphs:  # compiles the kernels, which happens once after installation
            time_command(["run", graph, file, *OPTIONS_BY_GRAPH[graph]], Path(temporary_directory, "out"))
    rows = []
    for graph in graphs:
        os.sync()
        with tempfile.TemporaryDirectory(dir=arguments.directory) as temporary_directory:
            options = arguments.source, arguments.seconds, arguments.rate, arguments.chunk
            rows.append(measure_following(graph, clip, Path(temporary_directory), *options))
    print_table(f"Following {arguments.source} at {arguments.rate:,} Hz for {arguments.seconds:g} s", rows)
