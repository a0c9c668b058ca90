"""Compare LPIPS, NIQE and BRISQUE with the results of their authors' code: perceptual_check.py DIRECTORY

DIRECTORY is ResultsCalibra of pyiqa, which `pip install --no-deps --target . pyiqa` unpacks. The expected values are
from results_official.csv in the same directory of pyiqa's repository. It needs spikeline[perceptual].
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from spikeline.learning.evaluation.metrics.perceptual import PerceptualMetrics

METRIC_NAMES = ("lpips", "niqe", "brisque")
TOLERANCES = (0.0001, 0.02, 0.1)
UNIFORM_IMAGE_TOLERANCES = (0.0001, 0.5, 2)  # in uniform areas, the statistics count the signs of rounding errors
EXPECTED_SCORES = {
    "I03": ((0.7237, 15.7536, 94.6421), TOLERANCES),
    "I04": ((0.2572, 3.6549, -0.1076), TOLERANCES),
    "I06": ((0.05079, 3.2355, 0.9929), TOLERANCES),
    "I08": ((0.05205, 3.1840, 5.3583), TOLERANCES),
    "I19": ((0.4253, 8.6352, 72.2617), UNIFORM_IMAGE_TOLERANCES),
}


def read_image(file):
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) / 255


def main(directory):
    metrics, failures = PerceptualMetrics(METRIC_NAMES), []
    for image_name, (expected_scores, tolerances) in EXPECTED_SCORES.items():
        scores = metrics(*(read_image(directory / name / f"{image_name}.bmp") for name in ("dist_dir", "ref_dir")))
        for name, expected, tolerance in zip(METRIC_NAMES, expected_scores, tolerances, strict=True):
            print(f"{image_name} {name}: {scores[name]:.4f}, expected {expected}")
            if abs(scores[name] - expected) > tolerance:
                failures.append(f"{image_name} {name}")
    sys.exit(f"outside the tolerance: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
