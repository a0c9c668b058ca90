"""Compare the images at several strides, and those of a crop, with a default run on a simulated scene.

python benchmarks/stride_quality.py [--graphs reconstruct,maf] [--source PHOTOGRAPH] [--size 64x64]
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import spikeline
from spikeline.core.region import Region
from spikeline.core.series import CLIP_STRIDE
from spikeline.core.units import parse_names, parse_size
from spikeline.learning.evaluation.metrics import image as image_metrics
from spikeline.learning.simulator.builder import Simulation, build_simulation
from spikeline.learning.simulator.writer import SimulationDestination, write_simulation

STRIDES = (1, 5, 7, 200)
FIRST_SCORED_READOUT = 220  # the memory has seen ten clips
MAX_PSNR_LOSS_DB = 0.3


@dataclass
class SimulatedRecording:
    """A recording whose true image is known at every read-out."""

    directory: Path
    simulation: Simulation
    start_readout: int = 0  # of every run

    def __post_init__(self):
        setup = build_simulation(self.simulation)
        write_simulation(setup, SimulationDestination.from_path(str(self.directory), "scene"))
        self._scene = setup.camera.scene

    def compute_images(self, graph, **options):
        """Return the images of `graph` from `FIRST_SCORED_READOUT` on."""
        options |= {"start": self.start_readout, "save": "image", "executor": "local"}
        outputs = spikeline.compute(graph, self.directory, **options)
        return outputs["image"].sel(readout=slice(FIRST_SCORED_READOUT, None))

    def compute_psnr(self, images):
        """Return the PSNR in dB of each of `images`, which may be a crop."""
        truths = [self._scene.render_ground_truth(range(time, time + 1)).image for time in images.readout.values]
        truth = torch.cat(truths).numpy()[:, images.y.values][:, :, images.x.values]
        values = image_metrics.normalize_rates(torch.from_numpy(images.values), self.simulation.light)
        return image_metrics.compute_psnr(values, torch.from_numpy(truth)).numpy()

    def measure_psnr_changes(self, graph, strides, image_count):
        """Return the default's PSNR, and by stride the change over up to `image_count` images at the same times."""
        default = self.compute_images(graph)
        default_psnr, changes = self.compute_psnr(default), {}
        for stride in strides:
            images = self.compute_images(graph, stride=stride, stop=FIRST_SCORED_READOUT + 41 + stride * image_count)
            images = images[:image_count]
            expected = np.interp(images.readout, default.readout, default_psnr)
            changes[stride] = float((self.compute_psnr(images) - expected).mean())
        return float(default_psnr.mean()), changes

    def measure_flicker(self, graph, stride):
        """Return the root mean square difference between consecutive images, in spikes per read-out."""
        images = self.compute_images(graph, stride=stride)
        return float(np.sqrt((images.diff("readout") ** 2).mean()))

    def measure_crop(self, graph, crop):
        """Return the change in PSNR, and the mean absolute difference from the same pixels of a default run."""
        cropped = self.compute_images(graph, crop=str(crop))
        expected = self.compute_images(graph)[:, *crop.slices].assign_coords(x=cropped.x, y=cropped.y)
        change = (self.compute_psnr(cropped) - self.compute_psnr(expected)).mean()
        return float(change), float(abs(cropped - expected).mean())


def main():
    from measure import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", default="tfp,tfi,tfstp,maf,reconstruct-fast,reconstruct", type=parse_names)
    parser.add_argument("--source", default="scene", help="a photograph to move; by default, the built-in scene")
    parser.add_argument("--size", default="64x64", type=parse_size)
    parser.add_argument("--speed", default=0.25, type=float, help="pixels per read-out")
    arguments = parser.parse_args()
    crop = Region(77, 61, 50, 40)
    with tempfile.TemporaryDirectory() as directory:

        def simulate(name, size=arguments.size, speed=arguments.speed, length=FIRST_SCORED_READOUT + 101):
            simulation = Simulation(source=arguments.source, size=size, speed=speed, length=length, seed=3)
            return SimulatedRecording(Path(directory, name), simulation)

        moving, still, large = (
            simulate("moving", length=1241),
            simulate("still", speed=0),
            simulate("large", (208, 160)),
        )
        rows = []
        for graph in arguments.graphs:
            psnr, changes = moving.measure_psnr_changes(graph, STRIDES, image_count=40)
            crop_change, crop_difference = large.measure_crop(graph, crop)
            flicker_ratio = still.measure_flicker(graph, 1) / still.measure_flicker(graph, CLIP_STRIDE)
            rows.append(
                {"graph": graph, "dB at stride 20": psnr}
                | {f"change at {stride}": change for stride, change in changes.items()}
                | {"still: difference at 1 over that at 20": flicker_ratio, "change in a crop": crop_change}
                | {"its mean difference": f"{crop_difference:.1e}"}
            )
    print_table(f"Quality by stride (target: a loss below {MAX_PSNR_LOSS_DB} dB)", rows)


if __name__ == "__main__":
    main()
