"""Measure how long the viewer takes to open a store and to seek in it, in headless Chromium.

python benchmarks/viewer.py

Each store has the outputs image, flow and saliency, which are all shown. The commit records claim every item, but only
the files that the benchmark reads exist, so that an hour of outputs fits on the disk.
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from measure import print_table
from playwright.sync_api import sync_playwright

import spikeline
from spikeline.core.range_set import RangeSet
from spikeline.core.series import CLIP_STRIDE, FLOW, FULL_SCALE, IMAGE, SALIENCY, Series
from spikeline.storage.exports.exposure import SAMPLE_FRAME_COUNT
from spikeline.storage.exports.selection import FrameSelection
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.commit_record import CommitRecord
from spikeline.storage.store.output import Output
from spikeline.storage.store.store import Store

SEEK_COUNT = 10
OPEN_COUNT = 3
CHUNK_PIXEL_COUNT = 10**6
HOUR_IMAGE_COUNT = 3600 * 40_000 // CLIP_STRIDE
CASES = [  # width, height, images, recordings
    (400, 250, 100, 1),
    (400, 250, HOUR_IMAGE_COUNT, 1),
    (400, 250, 100, 1000),
    (1000, 1000, HOUR_IMAGE_COUNT, 1),
]
# Seeks to `item` unless it is null. Resolves to the time in milliseconds until the panes have drawn `readout`.
MEASURE_SCRIPT = """async ([item, readout]) => {
    const [panes, scrub] = ["panes", "scrub"].map((id) => document.getElementById(id));
    const start = item === null ? 0 : performance.now();
    if (item !== null) Object.assign(scrub, { value: item }).dispatchEvent(new Event("input"));
    while (panes.dataset.readout !== String(readout)) {
        await new Promise((resolve) => new MutationObserver(resolve).observe(panes, { attributes: true }));
    }
    await new Promise(requestAnimationFrame);
    if (!document.getElementById("error").hidden) throw new Error(document.getElementById("error").textContent);
    return performance.now() - start;
}"""


def write_store(root, width, height, image_count, recording_count, seek_items):
    """Write noisy frames where the viewer reads: the first ones, the samples of the exposure, and `seek_items`."""
    store = Store(Location.from_path(root))
    store.create()
    for index in range(recording_count):
        store.create_recording(f"{index:04}")
    items, items_per_chunk = range(image_count), max(1, CHUNK_PIXEL_COUNT // (width * height))
    all_items = RangeSet.from_ranges([items])
    read_items = [1, *FrameSelection(items, all_items).sample_evenly(SAMPLE_FRAME_COUNT), *seek_items]
    for kind in (IMAGE, FLOW, SALIENCY):
        series = Series(kind, range(0, image_count * CLIP_STRIDE, CLIP_STRIDE), height, width)
        record = CommitRecord(series, 40_000, items_per_chunk, kind.name, {}, "noise", {}, CLIP_STRIDE, "cpu")
        output = Output(store.root / "0000" / kind.name, record)
        output.prepare_directory()
        values = np.random.default_rng(0).normal(0.3, 0.02, (items_per_chunk, *series.item_shape))
        chunk = (values * (10 if kind == FLOW else FULL_SCALE)).astype(kind.dtype)
        for chunk_index in {item // items_per_chunk for item in read_items}:
            output.array.write(chunk_index * items_per_chunk, chunk)
        output.commit(all_items, {})


def get_cpu_seconds():
    """Return the CPU time of this process, which runs the server, and of the browser."""
    return time.process_time() + sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))


def measure_case(page, width, height, image_count, recording_count):
    """Return a table row with medians of the wall time, and means of the CPU time. Each opening has a new server."""
    seek_items = [(3 * index + 1) * image_count // (3 * SEEK_COUNT) for index in range(SEEK_COUNT)][::-1]
    open_times, seek_times, open_cpu_seconds, seek_cpu_seconds = [], [], 0, 0
    with tempfile.TemporaryDirectory() as directory:
        write_store(Path(directory), width, height, image_count, recording_count, seek_items)
        for _ in range(OPEN_COUNT):
            with spikeline.view(directory) as viewer:
                start = get_cpu_seconds()
                page.goto(viewer.url)
                open_times.append(page.evaluate(MEASURE_SCRIPT, [None, CLIP_STRIDE]))
                opened = get_cpu_seconds()
                seek_times += [page.evaluate(MEASURE_SCRIPT, [item, item * CLIP_STRIDE]) for item in seek_items]
                open_cpu_seconds += opened - start
                seek_cpu_seconds += get_cpu_seconds() - opened
                page.goto("about:blank")
    return {
        "frame": f"{width}x{height}",
        "images": f"{image_count:,}",
        "recordings": f"{recording_count:,}",
        "open, ms": round(statistics.median(open_times)),
        "open, CPU ms": round(1000 * open_cpu_seconds / len(open_times)),
        "seek, ms": round(statistics.median(seek_times)),
        "seek, CPU ms": round(1000 * seek_cpu_seconds / len(seek_times)),
    }


def measure_viewer():
    """Return a table row for each of `CASES`."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        return [measure_case(page, *case) for case in CASES]


if __name__ == "__main__":
    print_table("Viewer", measure_viewer())
