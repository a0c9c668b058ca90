"""Statistics of an image or saliency output, over a store that may be larger than memory.

python examples/statistics/summarise.py STORE [--output image] [--to statistics.npz]
"""

import argparse
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np

import spikeline

BIN_EDGES = np.linspace(0, 1, 1001)


def compute_statistics(frames):
    """Compute all statistics in one pass: Dask reads a chunk, adds it to each statistic, and frees it."""
    values = frames.data.astype(np.float64)
    lazy_statistics = {
        "frame_mean": values.mean(axis=(1, 2)),
        "pixel_mean": values.mean(axis=0),
        "pixel_deviation": values.std(axis=0),
        "histogram": da.histogram(values, bins=len(BIN_EDGES) - 1, range=(0, 1))[0],
    }
    return {"readout": frames.readout.values, **dask.compute(lazy_statistics)[0]}


def format_statistics(statistics):
    cumulative_fractions = statistics["histogram"].cumsum() / statistics["histogram"].sum()
    median, percentile_99 = BIN_EDGES[1 + np.searchsorted(cumulative_fractions, [0.5, 0.99])]
    brightest_readout = statistics["readout"][statistics["frame_mean"].argmax()]
    y, x = np.unravel_index(statistics["pixel_deviation"].argmax(), statistics["pixel_deviation"].shape)
    return (
        f"{len(statistics['readout']):,} frames, mean {statistics['frame_mean'].mean():.4f}, median {median:.3f}, "
        f"99th percentile {percentile_99:.3f}; brightest at read-out {brightest_readout}; pixel ({x}, {y}) varies most"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--output", default="image")
    parser.add_argument("--to", type=Path, help="a new .npz file for the arrays, named RECORDING/STATISTIC")
    arguments = parser.parse_args()
    if arguments.to and arguments.to.exists():
        sys.exit(f"error: {arguments.to} exists")
    arrays = {}
    for recording, outputs in spikeline.open_run(arguments.store).items():
        frames = outputs[arguments.output]
        if frames.kind not in ("image", "saliency") or not len(frames):
            sys.exit(f"error: {recording}/{arguments.output} holds no images or saliency maps")
        statistics = compute_statistics(frames)
        print(f"{recording}: {format_statistics(statistics)}")
        if arguments.to:
            arrays |= {f"{recording}/{name}": array for name, array in statistics.items()}
    if arguments.to:
        with arguments.to.open("xb") as file:
            np.savez(file, **arrays)


if __name__ == "__main__":
    try:
        main()
    except spikeline.SpikelineError as error:
        sys.exit(f"error: {error}")
