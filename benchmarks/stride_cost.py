"""Measure the CPU time of an image at several strides and in a crop, and the time of an overview of a large file.

python benchmarks/stride_cost.py [--graphs tfp,reconstruct] [--directory DIR] [--no-overview]
"""

import argparse
import tempfile
import time
from pathlib import Path

from measure import FRAME_BYTES, print_table, simulate_recording, time_call, write_repeated_clip

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE
from spikeline.core.units import parse_names, parse_size

STRIDES = (1, 5, 7, 200, 4000)
CROP_SIDE_FRACTION = 4
OVERVIEW_IMAGE_COUNT = 100
FAST_GRAPHS = {"tfp": 1000, "tfi": 1000, "tfstp": 320}  # with the images that are timed, at 400x250
SLOW_IMAGE_COUNT = 24
MAX_READOUT_COUNT = 80_000


def measure_image_seconds(graph, recording, store, image_count, stride=CLIP_STRIDE, **options):
    """Return the CPU seconds of an image: the difference between a long and a short run, which excludes start-up."""
    short_count = max(1, CLIP_STRIDE // stride)  # the first image of each stream needs no flow
    image_count = min(max(image_count, 4 * short_count), MAX_READOUT_COUNT // stride - 1)
    seconds = []
    for count in (short_count, short_count + image_count):
        start_time, stop = time.process_time(), CLIP_LENGTH + (count - 1) * stride
        time_call(graph, recording, store, stride=stride, stop=stop, executor="local", insist=True, **options)
        seconds.append(time.process_time() - start_time)
    return (seconds[1] - seconds[0]) / image_count


def measure_graph(graph, recording, store, size):
    image_count, (width, height) = FAST_GRAPHS.get(graph, SLOW_IMAGE_COUNT), size
    measure_image_seconds(graph, recording, store, 1, size=size)  # compiles and imports
    default = measure_image_seconds(graph, recording, store, image_count, size=size)
    row = {"graph": graph, "size": f"{width}x{height}", "ms at stride 20": 1000 * default}
    for stride in STRIDES:
        count = image_count if stride < CLIP_STRIDE else image_count // 3
        row[f"stride {stride}"] = measure_image_seconds(graph, recording, store, count, stride, size=size) / default
    crop = (width // 3, height // 3, width // CROP_SIDE_FRACTION, height // CROP_SIDE_FRACTION)
    cropped = measure_image_seconds(graph, recording, store, image_count, size=size, crop=crop)
    return row | {f"1/{CROP_SIDE_FRACTION**2} of the area": cropped / default}


def measure_overviews(clip, directory):
    rows = []
    for gigabytes in (1, 10):
        recording = write_repeated_clip(clip, directory / "large.dat", gigabytes * 10**9)
        row = {"GB": gigabytes}
        for graph in ("tfp", "tfi"):
            stride = gigabytes * 10**9 // FRAME_BYTES // OVERVIEW_IMAGE_COUNT
            timings = [time_call(graph, recording, directory / "out.zarr", stride=stride) for _ in range(3)]
            row[f"{graph}, s"] = min(timing.seconds for timing in timings)
        rows.append(row)
        recording.unlink()
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", default="tfp,tfi,tfstp,maf,reconstruct-fast,reconstruct", type=parse_names)
    parser.add_argument("--network-size", default="200x128", type=parse_size, help="for all but tfp, tfi and tfstp")
    parser.add_argument("--directory", help="for temporary files, of up to 10 GB")
    parser.add_argument("--overview", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as name:
        directory, clips, rows = Path(name), {}, []
        for graph in arguments.graphs:
            size = (400, 250) if graph in FAST_GRAPHS else arguments.network_size
            if size not in clips:
                clips[size] = simulate_recording(directory / f"clip{len(clips)}.dat", "{}x{}".format(*size), 200)
                byte_count = MAX_READOUT_COUNT * size[0] * size[1] // 8
                write_repeated_clip(clips[size], directory / "long.dat", byte_count).rename(f"{clips[size]}.long.dat")
            rows.append(measure_graph(graph, f"{clips[size]}.long.dat", directory / "out.zarr", size))
        print_table("CPU time of an image, over that at the default stride", rows)
        if arguments.overview:
            clip = clips.get((400, 250)) or simulate_recording(directory / "clip.dat", length=200)
            print_table(f"An overview of {OVERVIEW_IMAGE_COUNT} images", measure_overviews(clip, directory))


if __name__ == "__main__":
    main()
