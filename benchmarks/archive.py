"""Measures archives: their size and speed, and the cost of opening an hour against a second.

python benchmarks/archive.py [size] [speed] [opening] [merging]
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

from measure import FRAME_BYTES, print_table, time_call, write_repeated_clip

import spikeline
from spikeline.api.run import INGEST_GRAPH
from spikeline.core.range_set import RangeSet, ceil_div, get_chunk_indices
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store import layout
from spikeline.storage.store.output import Output
from spikeline.storage.store.store import Store

RECORDINGS = ("real/car.dat", "captures/balloon.dat", "captures/card.dat", "captures/fan-pcie.dat")
RATE = 40_000
OPTIONS = {"executor": "local", "size": "400x250"}


class StopRunError(Exception):
    """Ends a run from its listener."""


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def measure_size(arguments, directory):
    rows = []
    for name in RECORDINGS:
        file, store = arguments.data / name, directory / f"{Path(name).stem}.zarr"
        spikeline.ingest(file, store, listener=lambda _: None)
        restored = spikeline.export(store, "spikes", directory / "restored.dat", overwrite=True).path
        stored_bytes = sum(path.stat().st_size for path in list_files(store))
        rows.append(
            {
                "recording": file.name,
                "bytes": file.stat().st_size,
                "store, with metadata": stored_bytes,
                "ratio": file.stat().st_size / stored_bytes,
                "export is identical": restored.read_bytes() == file.read_bytes(),
            }
        )
    print_table("Size", rows)


def time_run(graph, source, store, readout_count):
    """Return the read-outs per second after start-up, and per CPU second of the whole call."""
    start_cpu_seconds = time.process_time()
    timing = time_call(graph, source, store, **OPTIONS)
    return timing.steady_state_rate, readout_count / (time.process_time() - start_cpu_seconds)


def measure_speed(arguments, directory):
    rows, count = [], arguments.readouts
    archive, images = directory / "archive.zarr", directory / "images.zarr"
    for name in RECORDINGS[:2]:
        # A loop must not repeat within a chunk, where the compressor would find it. Spike trains are also as
        # predictable backward as forward.
        data = (arguments.data / name).read_bytes()
        frames = [data[offset : offset + FRAME_BYTES] for offset in range(0, len(data), FRAME_BYTES)]
        (clip := directory / "clip.dat").write_bytes(b"".join(frames + frames[::-1]))
        file = write_repeated_clip(clip, directory / "long.dat", count * FRAME_BYTES)
        runs = {
            "ingest": (INGEST_GRAPH, file, archive),
            ".dat": ("tfp", file, images),
            "archive": ("tfp", archive, images),
        }
        samples = [{label: time_run(*run, count) for label, run in runs.items()} for _ in range(arguments.repeats)]
        for index, unit in enumerate(("second", "CPU second")):
            rates = {label: statistics.median(sample[label][index] for sample in samples) for label in runs}
            rows.append(
                {
                    "recording": Path(name).name,
                    "read-outs per": unit,
                    "ingest": rates["ingest"],
                    "tfp from .dat": rates[".dat"],
                    "tfp from archive": rates["archive"],
                    "ratio": rates["archive"] / rates[".dat"],
                }
            )
    print_table(f"Speed, on {len(os.sched_getaffinity(0))} cores", rows)


def run_until_first_event(file, store, predicate):
    def listen(event):
        if predicate(event):
            raise StopRunError

    try:
        with mock.patch.object(Store, "get_free_bytes", return_value=None):  # an hour would need 3 TB
            spikeline.run("tfp", file, store, save="spikes,image", rate=RATE, insist=True, listener=listen, **OPTIONS)
    except StopRunError:
        return
    raise RuntimeError("the run ended before the expected event")


def build_half_finished_store(clip, directory, seconds):
    """Return a recording of `seconds`, and a store whose records say that half of it is committed and merged.

    The recording is a sparse file. The first shard of each output is real, and the other data files are empty.
    """
    file, store = directory / f"{seconds}s" / "clip.dat", directory / f"{seconds}s.zarr"
    file.parent.mkdir()
    os.truncate(shutil.copyfile(clip, file), seconds * RATE * FRAME_BYTES)
    run_until_first_event(file, store, lambda event: getattr(event, "done", 0))
    for name in ("spikes", "image"):
        output = Output.find(Location.from_path(store / "clip" / name))
        array, half = output.array, len(output.record.series) // 2
        items = range(half - half % array.items_per_shard)
        first_items = array.read(range(array.items_per_chunk))
        for start in array.get_shard_items(0)[:: array.items_per_part]:
            values = first_items.repeat(array.chunks_per_part, axis=0)
            replace(array, has_residuals=False).write(start, values)
        if array.parts_per_shard > 1:
            array.write_shard(0)
            array.remove_parts(0)
        for index in get_chunk_indices(items, array.items_per_shard)[1:]:
            (array.directory.local_path / f"{'c.' * (array.parts_per_shard == 1)}{index}.0.0").touch()
        committed = RangeSet.from_ranges([items])
        output.commit(committed, {}, output.record.source_checksums, committed)
    return file, store


def count_final_files(store):
    """Return the files that the outputs of `store` have once they are finished: in all, and in one directory."""
    counts = []
    for name in ("spikes", "image"):
        record = Output.find(Location.from_path(store / "clip" / name)).record
        counts.append(ceil_div(len(record.series), record.items_per_part * record.parts_per_shard))
        counts += 2 * [ceil_div(len(record.series), record.coordinate_chunk_length)]
    return sum(counts), max(counts)


def measure_milliseconds(function, repeats):
    """Return the least CPU time of a call, after one call that is not timed."""
    seconds = []
    for _ in range(repeats + 1):
        start_time = time.process_time()
        function()
        seconds.append(time.process_time() - start_time)
    return 1000 * min(seconds[1:])


def measure_opening(arguments, directory):
    warnings.simplefilter("ignore")
    rows = []
    for seconds in (1, 3600):
        file, store = build_half_finished_store(arguments.data / RECORDINGS[1], directory, seconds)
        operations = {
            "open": lambda store=store: dict(spikeline.open_run(store)["clip"]),
            "open and read an image": lambda store=store: spikeline.open_run(store)["clip"]["image"][9].values,
            "open and read a frame of spikes": lambda store=store: (
                spikeline.open_run(store)["clip"]["spikes"][9].values
            ),
            "inspect": lambda store=store: repr(spikeline.inspect(store)),
            "resume, to the first result": lambda file=file, store=store: run_until_first_event(
                file, store, lambda event: hasattr(event, "done")
            ),
        }
        row = {label: measure_milliseconds(function, arguments.repeats) for label, function in operations.items()}
        total_count, directory_count = count_final_files(store)
        rows.append({"seconds": seconds, **row, "final files": total_count, "in a directory": directory_count})
    print_table("CPU milliseconds, for spikes and images at 40 kHz", rows)


def measure_merging(arguments, directory):
    file = write_repeated_clip(arguments.data / RECORDINGS[1], directory / "long.dat", arguments.readouts * FRAME_BYTES)
    rows = []
    for max_part_count in (layout.MAX_UNMERGED_PARTS, 0):
        layout.MAX_UNMERGED_PARTS, store = max_part_count, directory / "merged.zarr"

        def run_tfp(store=store):
            shutil.rmtree(store, ignore_errors=True)
            spikeline.run("tfp", file, store, listener=lambda _: None, **OPTIONS)

        milliseconds = measure_milliseconds(run_tfp, arguments.repeats)
        extensions = json.loads((store / "long/image/zarr.json").read_text())["attributes"]["spikeline"]["extensions"]
        rows.append({"merged": "merging" in extensions, "CPU milliseconds of tfp": milliseconds})
    print_table("The cost of merging", rows)


def main():
    parts = {"size": measure_size, "speed": measure_speed, "opening": measure_opening, "merging": measure_merging}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared/data")
    parser.add_argument("--readouts", type=int, default=51_200, help="the length of the timed recordings")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](arguments, Path(directory))


if __name__ == "__main__":
    main()
