"""Score the graph `track` on simulated scenes with crossing objects, and measure it on a real car.

python benchmarks/tracking.py [crossing] [conditions] [car] [--first-seed N]

The tracker's constants were tuned on seeds 1001 to 1094. `car` needs ../shared/data/real/car.dat.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import print_table
from tracking_metrics import match_tracks, summarize_matches
from tracking_scenes import HEIGHT, WIDTH, Condition, compute_true_tracks, simulate_scene

import spikeline
from spikeline.core.series import CLIP_STRIDE

CAR = Path(__file__).parents[2] / "shared/data/real/car.dat"
# By name, the condition and the number of objects in each scene.
CROSSING_SCENES = {
    "still camera": (Condition(), 3 * (1, 2, 3, 4, 5, 5)),
    "moving camera": (Condition(has_camera_motion=True), 3 * (1, 2, 3, 4, 5, 5)),
}
CONDITION_SCENES = {
    "behind a pole, moving camera": (Condition(has_camera_motion=True, has_pole=True), (2, 2)),
    "blank background": (Condition(is_blank=True), (2, 3)),
    "a sixth of the light, moving camera": (Condition(has_camera_motion=True, gain=0.1), (2, 3)),
    "2.5 times as fast": (Condition(speed_factor=2.5), (2, 3)),
    "a fifth as fast": (Condition(speed_factor=0.2), (1, 1)),
    "no objects, moving camera": (Condition(has_camera_motion=True), (0, 0)),
}


def compute_tracks(spikes):
    return spikeline.compute("track", spikes, layout="thw", executor="local")["tracks"]


def measure_scenes(title, scenes, first_seed):
    rows, seeds = [], itertools.count(first_seed)
    for name, (condition, object_counts) in scenes.items():
        results, track_count = [], 0
        for object_count in object_counts:
            spikes, objects = simulate_scene(next(seeds), object_count, condition)
            tracks = compute_tracks(spikes)
            results.append(match_tracks(tracks.values, compute_true_tracks(objects, tracks.readout), (WIDTH, HEIGHT)))
            track_count += int(tracks.sel(column="track_id").fillna(0).max())
        rows.append({"scenes": name, "objects": sum(object_counts), "tracks": track_count} | format_scores(results))
    print_table(title, rows)


def format_scores(results):
    accumulators, matches = zip(*results, strict=True)
    errors, confidences = np.concatenate(matches).T
    columns = ("MOTA", "IDF1", "switches", "speed error: median", "mean", "mean while visible")
    if not len(errors):
        return dict.fromkeys(columns)
    mota, idf1, switch_count = summarize_matches(accumulators)
    speed_errors = np.median(errors), errors.mean(), errors[confidences >= 0.5].mean()
    cells = f"{mota:.3f}", f"{idf1:.3f}", int(switch_count), *(f"{error:.1%}" for error in speed_errors)
    return dict(zip(columns, cells, strict=True))


def measure_car():
    spikeline.compute("track", CAR, stop=81)  # loads the kernels
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        spikeline.run("track", CAR, store := Path(directory, "car.zarr"), executor="local")
        seconds = time.process_time() - start_time
        tracks = spikeline.open_run(store)["car"]["tracks"].load()
    rows = tracks.to_dataset("column").to_dataframe().dropna(subset="track_id")
    speeds = np.hypot(rows.velocity_x, rows.velocity_y) * CLIP_STRIDE
    row = {"tracks": rows.track_id.nunique(), "rows": len(rows), "pixels an image: median": float(speeds.median())}
    row |= {"least": float(speeds.min()), "most": float(speeds.max()), "CPU s an image": seconds / len(tracks)}
    print_table("car.dat", [row])


def main():
    parts = ("crossing", "conditions", "car")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    parts = arguments.parts or parts
    if "crossing" in parts:
        measure_scenes("Crossing objects", CROSSING_SCENES, arguments.first_seed)
    if "conditions" in parts:
        measure_scenes("Other conditions", CONDITION_SCENES, arguments.first_seed + 100)
    if "car" in parts:
        measure_car()


if __name__ == "__main__":
    main()
