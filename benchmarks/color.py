"""Score demosaicing against a library on simulated color scenes, and compare its cost with that of a gray run.

python benchmarks/color.py quality color_photos.npz [--pictures DIRECTORY]
python benchmarks/color.py cost [--size 1000x1000]
"""

from __future__ import annotations

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import typer
from measure import print_table
from PIL import Image

import spikeline
from spikeline.core.bayer import sample_mosaic
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.datasets.splits import load_splits
from spikeline.learning.demosaic.examples import build_color_camera
from spikeline.learning.simulator.builder import Simulation, build_simulation
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS
from spikeline.storage.filesystem.location import Location

CONDITIONS = ("still", "slow", "fast", "dim", "dark")
PATTERN, SEED, WIDTH, HEIGHT, READOUT_COUNT = "BGGR", 170_001, 128, 96, 201
SCORED_READOUTS = range(100, 141, 20)  # a recurrent graph has filled its memory by then
RUN_OPTIONS = {"executor": "local", "device": "cpu", "listener": lambda _: None}

app = typer.Typer()


def iterate_cameras(condition_name, photographs, photograph_scene_count):
    """Yield cameras on photographs that training held out, and then one on the built-in scene."""
    conditions, seed = VALIDATION_CONDITIONS[condition_name], SEED + 100 * CONDITIONS.index(condition_name)
    for index in range(photograph_scene_count):
        yield build_color_camera(conditions, photographs, (HEIGHT, WIDTH), RandomSampler(seed + index), PATTERN)
    options = {"speed": conditions.appearance.speed, "light": conditions.gain, "noise": conditions.noise}
    yield build_simulation(Simulation(size=(WIDTH, HEIGHT), seed=seed, bayer=PATTERN, **options)).camera


def compute_images(graph, spikes):
    """Return by method the RGB images at `SCORED_READOUTS`, all from the same reconstructed planes."""
    with warnings.catch_warnings(action="ignore"):  # about its optional plotting
        import colour_demosaicing

    stages = {"linear": {"type": "linear_demosaic", "inputs": {"image": "image"}}}
    document = {"extends": graph, "stages": stages, "save": ["image", "linear"]}
    outputs = spikeline.compute(document, spikes, bayer=PATTERN, **RUN_OPTIONS)
    images, linear = (outputs[name].sel(readout=list(SCORED_READOUTS)).values for name in ("image", "linear"))
    mosaics = sample_mosaic(linear, PATTERN)  # linear demosaicing keeps each pixel's own color
    results = {"spikeline": images}
    for name in ("bilinear", "Malvar2004", "Menon2007"):
        demosaic = getattr(colour_demosaicing, f"demosaicing_CFA_Bayer_{name}")
        # The library's own treatment of the edges breaks the pattern, so it receives a reflected margin.
        results[name] = np.stack([demosaic(np.pad(mosaic, 8, "reflect"), PATTERN)[8:-8, 8:-8] for mosaic in mosaics])
    return results


def compute_psnr(errors):
    """Return the mean PSNR of the images whose errors are `errors`, (image, ...) relative to white."""
    return float(np.mean(-10 * np.log10(np.square(errors).reshape(len(errors), -1).mean(1))))


def select_edge_color_errors(images, truth):
    """Return the errors of R - G and B - G at the tenth of each image's pixels where `truth` has the steepest edges."""
    errors = images - truth
    errors = (errors[..., ::2] - errors[..., 1:2]).reshape(len(errors), -1, 2)
    slopes = np.hypot(*np.gradient(truth, axis=(1, 2))).sum(3).reshape(len(truth), -1)
    return np.take_along_axis(errors, slopes.argsort(1)[:, -slopes.shape[1] // 10 :, None], 1)


@app.command("quality")
def print_quality(
    photos: Path, graphs: str = "reconstruct-fast,reconstruct", scenes: int = 3, pictures: Path | None = None
):
    """Print the PSNR by condition. `pictures` receives Menon 2007, spikeline and the truth side by side."""
    _, photographs = load_splits(ImageSequence.open, Location.from_path(photos), None)
    rows = []
    for condition in CONDITIONS:
        scores = {graph: {} for graph in graphs.split(",")}
        for index, camera in enumerate(iterate_cameras(condition, photographs, scenes)):
            spikes, white = camera.record_spikes(READOUT_COUNT).numpy(), camera.sensor.gain
            truth = (camera.render_ground_truth(SCORED_READOUTS).image.numpy() / white).clip(0, 1)
            for graph, scores_by_method in scores.items():
                images = {name: (rates / white).clip(0, 1) for name, rates in compute_images(graph, spikes).items()}
                for name, values in images.items():
                    errors = values - truth, select_edge_color_errors(values, truth)
                    scores_by_method.setdefault(name, []).append(list(map(compute_psnr, errors)))
                if pictures:
                    strip = np.concatenate([images["Menon2007"][1], images["spikeline"][1], truth[1]], 1)
                    pictures.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(np.uint8(255 * strip + 0.5)).save(pictures / f"{graph}-{condition}-{index}.png")
        for graph, scores_by_method in scores.items():
            own = np.array(scores_by_method.pop("spikeline"))
            means = {name: np.mean(values, 0) for name, values in scores_by_method.items()}
            gain, edge_gain = own.mean(0) - np.max(list(means.values()), 0)
            worst = (own - np.max(list(scores_by_method.values()), 0))[:, 0].min()
            row = {"graph": f"`{graph}`", "scene": condition} | {name: psnr for name, (psnr, _) in means.items()}
            rows.append(row | {"spikeline": own[:, 0].mean(), "gain": gain, "least gain": worst, "edges": edge_gain})
    print_table("PSNR in dB, and the gain over the best library method", sorted(rows, key=lambda row: row["graph"]))


@app.command("cost")
def print_cost(graphs: str = "tfp,tfi,maf,flow,reconstruct-fast,reconstruct", size: str = "400x250", repeats: int = 3):
    """Print the least CPU time of a whole run with and without a pattern, after a first run has loaded the code."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        source = spikeline.simulate("scene", f"{directory}/scene.zarr", size=size, length=241, bayer=PATTERN).spikes
        for graph in graphs.split(","):
            seconds = {"none": [], PATTERN: []}
            for repeat in range(repeats + 1):
                for option, values in seconds.items():
                    out, start_time = f"{directory}/{graph}-{option}-{repeat}.zarr", time.process_time()
                    spikeline.run(graph, source, out, bayer=option, stop=None if repeat else 61, **RUN_OPTIONS)
                    values.append(time.process_time() - start_time)
            gray, color = (min(values[1:]) for values in seconds.values())
            rows.append({"graph": f"`{graph}`", "gray": gray, "color": color, "ratio": color / gray})
    print_table(f"CPU seconds for 241 read-outs of {size}", rows)


if __name__ == "__main__":
    app()
