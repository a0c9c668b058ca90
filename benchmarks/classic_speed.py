"""Compare the classic graphs with another checkout, at 400x250 from a .dat file to a committed store.

python benchmarks/classic_speed.py BASELINE_CHECKOUT [--graphs tfi,tfstp,maf] [--repeats 1]
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import FRAME_BYTES, build_command, print_table, simulate_recording, write_repeated_clip

READOUT_COUNTS = {"tfi": 40_000, "tfstp": 24_000, "maf": 3_200}
SHORT_READOUT_COUNT = 60  # a run of this length measures the start-up


def measure_run(checkout, graph, recording, readout_count):
    """Return the wall seconds, the CPU seconds and the peak resident kilobytes of one run from `checkout`."""
    store = recording.with_suffix(".zarr")
    shutil.rmtree(store, ignore_errors=True)
    command = build_command("run", graph, recording, "--out", store, "--stop", readout_count, "--executor", "local")
    start_time = time.perf_counter()
    with subprocess.Popen(command, cwd=checkout, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def compare_graph(graph, checkouts, recording, repeat_count):
    """Return a table row for each of `checkouts`, with its rates after start-up. The first is the baseline."""
    readout_count, results = READOUT_COUNTS[graph], {name: [] for name in checkouts}
    for checkout in checkouts.values():
        measure_run(checkout, graph, recording, SHORT_READOUT_COUNT)  # compiles the kernels
    for _ in range(repeat_count):
        for name, checkout in checkouts.items():
            short, long = (measure_run(checkout, graph, recording, n) for n in (SHORT_READOUT_COUNT, readout_count))
            rates = (readout_count - SHORT_READOUT_COUNT) / np.subtract(long[:2], short[:2])
            results[name].append([*rates, long[2] * 1024 / 1e6])
    medians = np.median(list(results.values()), axis=1)
    columns = ("read-outs/s", "read-outs per CPU second", "peak MB", "rate ratio", "CPU rate ratio")
    return [
        {"graph": graph, "checkout": name} | dict(zip(columns, (*values, *values[:2] / medians[0, :2]), strict=True))
        for name, values in zip(checkouts, medians, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("--graphs", default=",".join(READOUT_COUNTS))
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    graphs, checkouts = arguments.graphs.split(","), {"baseline": arguments.baseline, "this": Path(__file__).parents[1]}
    with tempfile.TemporaryDirectory() as directory:
        byte_count = FRAME_BYTES * max(READOUT_COUNTS[graph] for graph in graphs)
        clip = simulate_recording(Path(directory, "clip.dat"))
        recording = write_repeated_clip(clip, Path(directory, "long.dat"), byte_count)
        rows = [row for graph in graphs for row in compare_graph(graph, checkouts, recording, arguments.repeats)]
    print_table("Classic graphs", rows)
