"""Check that the recurrent state helps and stays stable: on long sequences, cuts, light changes and constant input.

python benchmarks/long_memory.py PHOTOGRAPHS [--images 2000] [--set image.weights=FILE]
"""

import argparse
import math
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import spikeline
from spikeline.core.series import CLIP_STRIDE
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.datasets.splits import split_train_validation
from spikeline.learning.evaluation.metrics import image as image_metrics
from spikeline.learning.simulator.builder import SimulationSetup
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.scenes.base import GroundTruth, Scene
from spikeline.learning.simulator.scenes.layered import Layer, LayeredScene
from spikeline.learning.simulator.scenes.motion import Motion, Oscillation
from spikeline.learning.simulator.sensor import DEFAULT_GAIN, Noise, Sensor
from spikeline.learning.simulator.writer import SimulationDestination, write_simulation
from spikeline.storage.filesystem.location import Location

SPEED = 0.13  # pixels per read-out
PSNR_TOLERANCE_DB = 0.1  # the difference that noise alone causes between two windows of one sequence
IMAGES_BEFORE_CUT = 15


@dataclass(frozen=True)
class SceneCut:
    """One scene before `cut_readout` and another from there on, each with its own factor on the light."""

    scenes: tuple[Scene, Scene]
    cut_readout: int
    light_scales: tuple[float, float] = (1, 1)

    def render_light(self, readouts):
        return self._render(lambda scene, part: scene.render_light(part), readouts)

    def render_ground_truth(self, readouts):
        return GroundTruth(self._render(lambda scene, part: scene.render_ground_truth(part).image, readouts))

    def _render(self, render_part, readouts):
        cut_index = sum(time <= self.cut_readout - 1 for time in readouts)
        parts = zip(self.scenes, self.light_scales, (readouts[:cut_index], readouts[cut_index:]), strict=True)
        return torch.cat([render_part(scene, part) * scale for scene, scale, part in parts if len(part)])


def build_circling_scene(photograph, shape, speed, period=100):
    """Return a scene that repeats every `period` images, so that all windows of that length have the same content."""
    frequency = math.tau / (period * CLIP_STRIDE)
    motion = Motion(oscillations=(Oscillation(speed, frequency), Oscillation(speed * 1j, frequency, math.pi / 2)))
    return LayeredScene([Layer(torch.from_numpy(photograph), motion)], shape)


def compute_psnr(images, ground_truth, white=DEFAULT_GAIN):
    """Return the PSNR in dB of each image. Both arrays are firing rates, and `white` is the rate of white."""
    return image_metrics.compute_psnr(
        *(image_metrics.normalize_rates(torch.from_numpy(rates), white) for rates in (images, ground_truth))
    ).numpy()


@dataclass
class LongMemoryBenchmark:
    directory: Path
    shape: tuple[int, int]
    overrides: dict = field(default_factory=dict)

    def reconstruct(self, scene, image_count, starts=(0,)):
        """Return the ground-truth images, and then the outputs of a run from each read-out in `starts`."""
        run_directory = Path(tempfile.mkdtemp(dir=self.directory))
        camera = Camera(scene, Sensor(self.shape, gain=DEFAULT_GAIN, noise=Noise(photons=2500), seed=0))
        write_simulation(
            SimulationSetup(camera, 21 + CLIP_STRIDE * image_count, "s", {}),
            SimulationDestination.from_path(str(run_directory / "in"), "s"),
        )
        runs = []
        for start in starts:
            output_store = run_directory / str(start)
            options = {"start": start, "set": self.overrides, "save": "initial,image", "executor": "local"}
            spikeline.run("reconstruct", [run_directory / "in"], output_store, **options)
            runs.append({name: array.values for name, array in spikeline.open_run(output_store)["s"].items()})
        return spikeline.open_run(run_directory / "in")["s"]["true_image"].values, *runs

    def measure_long_sequence(self, photograph, speed, images, window=100):
        """Return the PSNR of images 10 to 10 + `window`, of the last `window`, and of `initial` on the last."""
        ground_truth, run = self.reconstruct(build_circling_scene(photograph, self.shape, speed, window), images)
        image, initial = compute_psnr(run["image"], ground_truth), compute_psnr(run["initial"], ground_truth)
        return image[10 : 10 + window].mean(), image[-window:].mean(), initial[-window:].mean()

    def measure_after_cut(self, photographs, speeds, light_scales):
        """Return the PSNR of the fourth image after a cut: in a continuous run, and in one started at the cut."""
        scenes = tuple(
            build_circling_scene(photograph, self.shape, speed)
            for photograph, speed in zip(photographs, speeds, strict=True)
        )
        cut_readout = IMAGES_BEFORE_CUT * CLIP_STRIDE
        ground_truth, continuous, restarted = self.reconstruct(
            SceneCut(scenes, cut_readout, light_scales), IMAGES_BEFORE_CUT + 8, (0, cut_readout)
        )
        image_index, white = IMAGES_BEFORE_CUT + 3, DEFAULT_GAIN * light_scales[1]
        images = continuous["image"][image_index], restarted["image"][3]
        return tuple(compute_psnr(image, ground_truth[image_index], white) for image in images)

    def measure_constant_input(self, light_scale, images=60):
        """Return the maximum error of any pixel in any image, in spikes per read-out."""
        white_scene = build_circling_scene(np.ones((8, 8), np.float32), self.shape, 0)
        scene = SceneCut((white_scene, white_scene), 0, (light_scale, light_scale))
        ground_truth, run = self.reconstruct(scene, images)
        return np.abs(run["image"] - ground_truth).max()


def run_checks(benchmark, photographs, image_count, scene_count):
    """Yield the description of each check and whether it passed."""
    for name, speed in (("still", 0), ("moving", SPEED)):
        early_psnr, late_psnr, initial_psnr = benchmark.measure_long_sequence(photographs[0], speed, image_count)
        text = f"{name}: images 10-110 {early_psnr:.2f} dB, last 100 {late_psnr:.2f}, `initial` {initial_psnr:.2f}"
        yield text, late_psnr > max(early_psnr - PSNR_TOLERANCE_DB, initial_psnr)
    changes = {"another scene": (1, (1, 1)), "a tenth of the light": (0, (1, 0.1)), "tenfold light": (0, (0.1, 1))}
    for name, (index_offset, light_scales) in changes.items():
        differences = []
        for scene_index in range(scene_count):
            speed = SPEED * (scene_index % 2)
            pair = photographs[scene_index], photographs[scene_index + index_offset]
            speeds = speed, -speed if index_offset else speed
            continuous, restarted = benchmark.measure_after_cut(pair, speeds, light_scales)
            differences.append(continuous - restarted)
        yield (
            f"{name}, against a fresh run: mean {np.mean(differences):+.2f} dB, worst {min(differences):+.2f}",
            min(differences) > -1,
        )
    for name, light_scale in (("black", 0), ("saturated", 3)):
        error = benchmark.measure_constant_input(light_scale)
        yield f"{name}: maximum error {error:.4f} spikes per read-out", error < 0.025


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", help="an image directory or archive; its validation split is used")
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--scenes", type=int, default=6, help="for each kind of cut; half of them move")
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--set", action="append", default=[], metavar="STAGE.PARAM=VALUE")
    arguments = parser.parse_args()
    photographs = split_train_validation(ImageSequence.open(Location.from_path(arguments.photographs)))[1]
    failed = False
    with tempfile.TemporaryDirectory() as directory:
        benchmark = LongMemoryBenchmark(
            Path(directory), (arguments.side,) * 2, dict(text.split("=", 1) for text in arguments.set)
        )
        for text, passed in run_checks(benchmark, photographs, arguments.images, arguments.scenes):
            print("pass" if passed else "FAIL", text, flush=True)
            failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
