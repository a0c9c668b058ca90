"""Helpers for all benchmarks: input recordings, timed runs and tables."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

import spikeline
from spikeline.core.series import CLIP_STRIDE
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.output import Output

FRAME_BYTES = 12_500  # at 400x250


def build_command(*arguments):
    return [sys.executable, "-m", "spikeline", *map(str, arguments)]


def simulate_recording(file, size="400x250", length=400, speed=0.25):
    options = ["--size", size, "--length", length, "--speed", speed, "--seed", 11, "--fixed-pattern", 0.03]
    subprocess.run(build_command("simulate", "scene", "--out", file, *options), check=True, stdout=subprocess.DEVNULL)
    return file


def write_repeated_clip(clip, file, byte_count):
    """Write a recording of `byte_count` bytes that loops `clip`, and return its path."""
    data = clip.read_bytes()
    with file.open("wb") as stream:
        for offset in range(0, byte_count, len(data)):
            stream.write(data[: byte_count - offset])
        os.fsync(stream.fileno())
    return file


@dataclass
class Timing:
    """The measurements of one run.

    Attributes:
        seconds: The total time, including start-up.
        steady_state_rate: Read-outs per second after start-up; None for several recordings, one chunk or a merge.
        stage_seconds: The time of each stage, from the run's report.
        stored_bytes: The size of all data files.
        peak_bytes: The peak resident memory, summed over the process tree; 0 for a run in this process.
    """

    seconds: float
    steady_state_rate: float | None
    stage_seconds: dict
    stored_bytes: int
    peak_bytes: int


def time_command(arguments, store, core_count=None):
    """Time a spikeline command that writes a new `store`, pinned to `core_count` cores if that is given."""
    shutil.rmtree(store, ignore_errors=True)
    set_affinity = core_count and (lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count]))
    command = build_command(*arguments, "--out", store)
    start_time, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=set_affinity)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes = (process, *process.children(recursive=True))
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            process.wait(0.25)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return _read_timing(time.perf_counter() - start_time, store, peak_bytes)


def time_call(graph, inputs, store, **options):
    """Time a call of `spikeline.run` that writes a new `store`."""
    shutil.rmtree(store, ignore_errors=True)
    start_time = time.perf_counter()
    spikeline.run(graph, inputs, store, listener=lambda _: None, **options)
    return _read_timing(time.perf_counter() - start_time, store, 0)


def _read_timing(seconds, store, peak_bytes):
    (report,) = (json.loads(file.read_text()) for file in store.glob(".spikeline/reports/*.json"))
    (recording, item_counts), *other_recordings = report["written"].items()
    stage_seconds = report["stage_seconds"]
    if other_recordings:
        rate = None
    elif "initial" in stage_seconds or len(item_counts) > 1:  # a stage runs ahead of a write, so use the compute time
        compute_seconds = sum(value for name, value in stage_seconds.items() if not name.startswith("("))
        rate = CLIP_STRIDE * item_counts["image"] / compute_seconds
    else:
        rate = _compute_steady_state_rate([store / recording / name for name in item_counts])
    stored_bytes = sum(
        file.stat().st_size for file in store.glob("*/*/*/*") if file.match("c.*") or file.match("*.0.0")
    )
    return Timing(seconds, rate, stage_seconds, stored_bytes, peak_bytes)


def _compute_steady_state_rate(output_directories):
    """Return the read-outs per second between the first task's last write and the last task's."""
    completions = {}  # by a task's first read-out: the time of its last write, and its read-out count
    for directory in output_directories:
        output = Output.find(Location.from_path(directory))
        series, task_length = output.record.series, output.record.task_readout_count
        stride = series.readouts.step
        for file in Path(str(output.array.directory)).glob("c.*"):
            file_start = int(file.name.split(".")[1]) * output.array.items_per_part * stride
            task_start = file_start // task_length * task_length
            readout_count = min(task_length, len(series) * stride - task_start)
            completions[task_start] = max(completions.get(task_start, (0, 0)), (file.stat().st_mtime, readout_count))
    (start_time, _), *later = sorted(completions.values()) or [(0, 0)]  # a merged output has no file for each task
    return sum(readout_count for _, readout_count in later) / (later[-1][0] - start_time) if later else None


def print_table(title, rows):
    """Print `rows`, which are dicts with the same keys, as a Markdown table."""
    print(f"\n### {title}\n")
    for cells in (rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(_format_cell, cells)), "|", flush=True)


def _format_cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:,.2f}"
    return "" if value is None else str(value)
