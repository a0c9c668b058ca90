"""Measure the frame rate of `spikeline.export` at 400x250, from a store on the local disk.

python benchmarks/exports.py [--frames 600]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import print_table

import spikeline
from spikeline.core.range_set import RangeSet
from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE, FLOW, FULL_SCALE, Series
from spikeline.learning.simulator.builder import Simulation, build_simulation
from spikeline.learning.simulator.writer import SimulationDestination, write_simulation
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.commit_record import CommitRecord
from spikeline.storage.store.output import Output
from spikeline.storage.store.store import Store

TARGET_FRAME_RATE = 300  # frames per second, for one output on two cores
SCENE_IMAGE_COUNT = 10
RELATIVE_NOISE = 0.01  # ground truth is smoother than a network's output, so it would compress faster
CASES = [
    ("image", "mp4", 8),
    ("image", "gif", 8),
    ("image", "png", 8),
    ("image", "png", 16),
    ("image", "tif", 16),
    ("image", "npy", 8),
    ("flow", "mp4", 8),
    ("flow", "gif", 8),
    ("flow", "png", 8),
    ("flow", "flo", 8),
    ("saliency", "mp4", 8),
    ("saliency", "gif", 8),
    ("saliency", "png", 8),
    ("spikes", "mp4", 8),
    ("image,flow,saliency", "mp4", 8),
]


def build_store(directory, frame_count):
    """Write a store that loops a scene's ground truth and spikes back and forth, with new noise on each frame."""
    simulation = Simulation(source="scene", size=(400, 250), length=CLIP_LENGTH + CLIP_STRIDE * SCENE_IMAGE_COUNT)
    write_simulation(
        build_simulation(simulation, "cpu"), SimulationDestination.from_path(str(directory / "scene"), "scene")
    )
    scene_store, store = Store(Location.from_path(directory / "scene")), Store(Location.from_path(directory / "store"))
    store.create()
    store.create_recording("long")
    generator = np.random.default_rng(0)
    for name in ("true_image", "true_flow", "true_saliency", "spikes"):
        source = scene_store.find_output("scene", name)
        kind = source.record.series.kind
        items = source.array.read(range(1, len(source.record.series)))
        items = np.concatenate([items, items[::-1]])
        series = Series(kind, range(frame_count), 250, 400)
        record = CommitRecord(series, None, SCENE_IMAGE_COUNT, name, {}, "simulated", {}, CLIP_STRIDE, "cpu")
        output = Output(store.root / "long" / kind.name, record)
        output.prepare_directory()
        for start in range(0, frame_count, record.items_per_chunk):
            block = items[np.arange(start, min(frame_count, start + record.items_per_chunk)) % len(items)]
            if not kind.packed:
                noisy = block * (1 + RELATIVE_NOISE * generator.standard_normal(block.shape, np.float32))
                block = (noisy if kind == FLOW else noisy.clip(0, FULL_SCALE)).astype(kind.dtype)
            output.array.write(start, block)
        output.commit(RangeSet.from_ranges([range(frame_count)]), {})
    return directory / "store"


def measure_exports(frame_count=600):
    """Return a table row for each case. A time covers the whole call with automatic exposure, but no imports."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        store = build_store(Path(directory), frame_count)
        for outputs, file_format, bits in CASES:
            with tempfile.TemporaryDirectory(dir=directory) as output_directory:
                destination = Path(output_directory, "out" if file_format in ("png", "flo") else f"out.{file_format}")
                options = {"format": file_format, "bits": bits, "overwrite": True}
                spikeline.export(store, outputs, destination, stop=2, **options)
                start_time, start_cpu_time = time.perf_counter(), time.process_time()
                spikeline.export(store, outputs, destination, **options)
                seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
            rows.append(
                {
                    "export": f"{outputs} to {'16-bit ' * (bits == 16)}{file_format}",
                    "frames/s": round(frame_count / seconds),
                    "CPU ms per frame": round(1000 * cpu_seconds / frame_count, 2),
                    "target": None if "," in outputs else TARGET_FRAME_RATE,
                }
            )
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=600)
    print_table("Exports", measure_exports(parser.parse_args().frames))
