"""Measure how much of a clean sensor's PSNR calibration recovers, on simulated scenes at 96x64.

python benchmarks/calibration.py [--scenes 3] [--graphs tfp,maf]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from measure import print_table

import spikeline
from spikeline.learning.evaluation.metrics.image import compute_psnr, normalize_rates
from spikeline.learning.simulator.builder import Simulation, build_simulation
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.sensor import Noise, Sensor

SIZE, GAIN, READOUT_COUNT, CALIBRATION_READOUT_COUNT = (96, 64), 0.6, 241, 4000
SCENE_READOUT_COUNT = 1000  # of the scene that is recorded only for calibration
SENSOR_DEFECTS = {
    "10% pattern": {"fixed_pattern": 0.1},
    "10% pattern, dark current, 0.3% hot": {"fixed_pattern": 0.1, "dark_current": 0.002, "hot_pixels": 0.003},
}
GRAPHS = ("tfp", "tfi", "tfstp", "maf", "reconstruct")


def build_sensor(defects):
    return Sensor(SIZE[::-1], gain=GAIN, noise=Noise(photons=2500, **defects), seed=1)


def build_camera(seed, defects):
    scene = build_simulation(Simulation(source="scene", size=SIZE, seed=seed), "cpu").camera.scene
    return Camera(scene, build_sensor(defects))


def simulate_recording(seed, defects):
    """Return the spikes of one scene and its ground-truth images."""
    camera = build_camera(seed, defects)
    return camera.record_spikes(READOUT_COUNT).numpy(), camera.render_ground_truth(
        range(20, READOUT_COUNT - 20, 20)
    ).image


def compute_mean_psnr(graph, recordings, **options):
    def score_recording(spikes, ground_truth):
        image = torch.from_numpy(spikeline.compute(graph, spikes, executor="local", **options)["image"].values)
        return compute_psnr(normalize_rates(image, GAIN), normalize_rates(ground_truth, GAIN)).mean().item()

    return round(float(np.mean([score_recording(*recording) for recording in recordings])), 2)


def measure_calibration(scene_count=3, graphs=GRAPHS):
    """Return a table row for each sensor and graph, with PSNR in dB, averaged over all images."""
    recordings = [simulate_recording(seed, {}) for seed in range(scene_count)]
    clean_psnr, rows = {graph: compute_mean_psnr(graph, recordings) for graph in graphs}, []
    for name, defects in SENSOR_DEFECTS.items():
        flat, dark = (
            build_sensor(defects).integrate_light(torch.full((CALIBRATION_READOUT_COUNT, *SIZE[::-1]), light_level))
            for light_level in (0.5, 0.0)
        )
        recordings = [simulate_recording(seed, defects) for seed in range(scene_count)]
        with tempfile.TemporaryDirectory() as directory:
            profiles = {method: Path(directory, method) for method in ("flat", "another scene", "the scored scenes")}
            spikeline.calibrate(flat, dark, out=profiles["flat"])
            other_scene = build_camera(scene_count, defects).record_spikes(SCENE_READOUT_COUNT).numpy()
            spikeline.calibrate(scene=other_scene, out=profiles["another scene"])
            files = [Path(directory, f"scene-{index}.npy") for index in range(scene_count)]
            for file, (spikes, _) in zip(files, recordings, strict=True):
                np.save(file, spikes)
            spikeline.calibrate(scene=files, out=profiles["the scored scenes"], layout="thw")
            for graph in graphs:
                scores = {"uncalibrated": compute_mean_psnr(graph, recordings)}
                scores |= {key: compute_mean_psnr(graph, recordings, sensor=file) for key, file in profiles.items()}
                rows.append({"sensor": name, "graph": graph, "clean": clean_psnr[graph]} | scores)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=3)
    parser.add_argument("--graphs", default=",".join(GRAPHS))
    arguments = parser.parse_args()
    print_table("Calibration", measure_calibration(arguments.scenes, arguments.graphs.split(",")))
