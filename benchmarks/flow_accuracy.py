"""Measure the flow's error on simulated scenes, beside the network alone and OpenCV's DIS, and the graph's speed.

python benchmarks/flow_accuracy.py [scene] [translation] [speed]

DIS runs on the images of `reconstruct`, and needs opencv-python-headless. The photographs come with scikit-image.
"""

import argparse
import importlib.util
import tempfile
import time
from pathlib import Path

import numpy as np
import skimage.data
import torch
from measure import print_table

import spikeline
from spikeline.core.events import ProgressEvent
from spikeline.core.series import CLIP_STRIDE
from spikeline.learning.simulator.builder import Simulation, build_simulation
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.scenes.layered import Layer, LayeredScene
from spikeline.learning.simulator.scenes.motion import Motion
from spikeline.learning.simulator.sensor import DEFAULT_GAIN, Noise, Sensor

SIZE, READOUT_COUNT, SEED, NOISE = (256, 160), 161, 7, Noise(photons=2500)
SCENE_SPEEDS = (0.1, 0.25, 0.6)  # pixels per read-out
TRANSLATION_SPEEDS = (1, 2, 9.3, 15, 30, 40, 60)  # pixels per image
PHOTOGRAPH_ANGLES = {"camera": 0.3, "gravel": 4.0}  # the direction of each photograph's motion, in radians
GRAPHS = ("flow", "flow-network")
TIMED_SIZE, TIMED_READOUT_COUNT, TIMED_CHUNK, TIMED_RUN_COUNT = (400, 250), 1001, 160, 3


def compute_dis_flow(images):
    """Return DIS's flow from each image to the previous one, with the medium preset at full resolution."""
    import cv2

    estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    estimator.setFinestScale(0)
    codes = (images / DEFAULT_GAIN * 255).clip(0, 255).round().astype(np.uint8)
    return np.stack([estimator.calc(codes[index], codes[index - 1], None) for index in range(1, len(codes))])


def compute_flows(camera, with_dis):
    """Return the true flow and each method's, without the first image, as (image, y, x, 2)."""
    spikes = camera.record_spikes(READOUT_COUNT).numpy()

    def compute_output(graph, name):
        return spikeline.compute(graph, spikes, layout="thw", executor="local")[name].values

    flows = {f"`{graph}`": compute_output(graph, "flow")[1:] for graph in GRAPHS}
    if with_dis:
        flows["DIS"] = compute_dis_flow(compute_output("reconstruct", "image"))
    readouts = range(2 * CLIP_STRIDE, READOUT_COUNT - CLIP_STRIDE, CLIP_STRIDE)
    return camera.render_ground_truth(readouts).flow.permute(0, 2, 3, 1).numpy(), flows


def measure_scene(with_dis):
    rows = []
    for speed in SCENE_SPEEDS:
        simulation = Simulation(size=SIZE, length=READOUT_COUNT, seed=SEED, speed=speed, noise=NOISE)
        true_flow, flows = compute_flows(build_simulation(simulation).camera, with_dis)
        errors = {name: np.linalg.norm(flow - true_flow, axis=-1) for name, flow in flows.items()}
        cells = {name: f"{values.mean():.3f} ({np.median(values):.2f})" for name, values in errors.items()}
        rows.append({"pixels a read-out": speed, **cells})
    print_table("The built-in scene: mean (median) end-point error, in pixels", rows)


def measure_translation(with_dis):
    rows = []
    for name, angle in PHOTOGRAPH_ANGLES.items():
        photograph = torch.from_numpy(getattr(skimage.data, name)() / np.float32(255))
        for speed in TRANSLATION_SPEEDS:
            layer = Layer(photograph, Motion(velocity=speed / CLIP_STRIDE * np.exp(1j * angle)))
            sensor = Sensor(SIZE[::-1], gain=DEFAULT_GAIN, noise=NOISE, seed=SEED)
            true_flow, flows = compute_flows(Camera(LayeredScene([layer], SIZE[::-1]), sensor), with_dis)
            row = {"photograph": name, "pixels an image": str(speed)}
            for method, flow in flows.items():
                speed_error = (flow * true_flow).sum(-1).mean() / speed**2 - 1
                row[method] = f"{np.linalg.norm(flow - true_flow, axis=-1).mean():.3f} ({speed_error:+.1%})"
            rows.append(row)
    print_table("A translating photograph: mean end-point error in pixels (error of the mean speed)", rows)


def time_graph(graph, recording, store):
    """Return the wall-clock and CPU milliseconds for an image, from the first commit to the last."""
    commit_times = {}

    def record_commit(event):
        if isinstance(event, ProgressEvent) and event.done:
            commit_times.setdefault(event.done, np.array([time.perf_counter(), time.process_time()]))

    options = {"size": TIMED_SIZE, "chunk": TIMED_CHUNK, "executor": "local"}
    spikeline.run(graph, recording, store, listener=record_commit, **options)
    first, last = min(commit_times), max(commit_times)
    return (commit_times[last] - commit_times[first]) / (last - first) * CLIP_STRIDE * 1000


def measure_speed():
    with tempfile.TemporaryDirectory() as directory:
        recording = Path(directory, "scene.dat")
        spikeline.simulate("scene", recording, size=TIMED_SIZE, length=TIMED_READOUT_COUNT)
        runs = [
            [time_graph(graph, recording, Path(directory, f"{graph}{index}.zarr")) for graph in GRAPHS]
            for index in range(TIMED_RUN_COUNT)
        ]
    rows = [
        {"graph": f"`{graph}`", "wall-clock": float(wall_time), "CPU": float(cpu_time)}
        for graph, (wall_time, cpu_time) in zip(GRAPHS, np.median(runs, 0), strict=True)
    ]
    print_table("Milliseconds for an image of 400x250", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=("scene", "translation", "speed"))
    parser.add_argument("--no-dis", action="store_true", help="omit DIS, which takes most of the time")
    arguments = parser.parse_args()
    parts = arguments.parts or ("scene", "translation", "speed")
    if not arguments.no_dis and parts != ["speed"] and not importlib.util.find_spec("cv2"):
        parser.error("DIS needs opencv-python-headless; install it, or pass --no-dis")
    if "scene" in parts:
        measure_scene(not arguments.no_dis)
    if "translation" in parts:
        measure_translation(not arguments.no_dis)
    if "speed" in parts:
        measure_speed()


if __name__ == "__main__":
    main()
