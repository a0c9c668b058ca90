"""Small recordings, and plain versions of what the product computes from them."""

import subprocess
import sys

import numpy as np

import spikeline

FRAME_SIZE = (28, 18)  # neither side is a multiple of 8


def make_spikes(length=333, size=FRAME_SIZE, seed=0):
    """(read-out, y, x) bool: drifting blobs through an integrate-and-fire sensor."""
    t, y, x = np.ogrid[:length, : size[1], : size[0]]
    return integrate_and_fire(0.3 + 0.29 * np.sin(x / 5 + t / 60 + seed) * np.cos(y / 4 - t / 110), seed)


def integrate_and_fire(light, seed=0):
    """Spikes from light (read-out, y, x), with a random first charge."""
    charge = np.random.default_rng(seed).random(light.shape[1:]) + light.cumsum(0)
    return np.diff(np.floor(charge), axis=0, prepend=0) > 0


def write_dat(path, spikes):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.packbits(spikes[:, ::-1], bitorder="little").tofile(path)
    return path


def compute_reference_intervals(spikes, limit=255):
    """Eq. 2-4, with the estimates of docs/methods.md where a spike is missing, clipped to `limit`."""
    result = np.empty(spikes.shape, int)
    for y, x in np.ndindex(spikes.shape[1:]):
        times = np.flatnonzero(spikes[:, y, x])
        for n in range(len(spikes)):
            start, stop = max(n - 1024, 0), min(n + 1024, len(spikes))
            visible = times[(times >= start) & (times < stop)]
            parts, index = np.diff([start - 1, *visible.tolist(), stop]), np.searchsorted(visible, n)
            if len(visible) == 0:
                length = 16383
            elif len(visible) == 1:
                length = 2 * parts.max() ** 2 // parts.sum()
            else:
                length = max(parts[index], parts[np.clip(index, 1, len(visible) - 1)])
            result[n, y, x] = min(length, limit)
    return result


def compute_reference_tfp(spikes, window=41):
    centers = range(20, len(spikes) - 20, 20)
    return np.stack([spikes[max(0, n - window // 2) : n + window // 2 + 1].mean(0) for n in centers])


def run_pipeline(graph, inputs, out, **options):
    return spikeline.run(graph, inputs, out, **{"size": FRAME_SIZE, "executor": "local"} | options)


def read_output(store, output, recording="clip"):
    return spikeline.open_run(store)[recording][output].values


def snapshot_store_files(directory):
    """Every file of a store's outputs, with its content and when it was written."""
    paths = (file for file in directory.rglob("*") if file.is_file() and ".spikeline" not in file.parts)
    return {str(file.relative_to(directory)): (file.read_bytes(), file.stat().st_mtime_ns) for file in paths}


def run_command(*arguments, **options):
    command = [sys.executable, "-m", "spikeline", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
