"""Check that the reconstruction networks beat TFP and zero flow after a short CPU training from random weights.

python benchmarks/learn_from_scratch.py PHOTOGRAPHS
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS
from spikeline.learning.training.config import load_config
from spikeline.learning.training.launch import train

SHORT_RUN_OVERRIDES = ["steps=400", "optimiser.warmup=30"]
SMALL_SCENE_OVERRIDE = "options={size: 48, clips: 2, validation_size: 64, validation_clips: 4, validation_scenes: 3}"


def train_and_validate(config, arguments):
    with tempfile.TemporaryDirectory() as directory:
        train(config, Path(directory), data=arguments.photographs, device="cpu", thread_count=arguments.threads)
        return json.loads(Path(directory, "validation.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", help="an image directory or archive")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    image_scores = train_and_validate(load_config("ssmt", [*SHORT_RUN_OVERRIDES, SMALL_SCENE_OVERRIDE]), arguments)
    # Flow needs more steps, which are cheap without the other networks.
    flow_scores = train_and_validate(load_config("ssmt-flow-small"), arguments)
    failed = False
    for condition_name, conditions in VALIDATION_CONDITIONS.items():
        image_psnr, initial_psnr, tfp_psnr = (
            image_scores[f"{condition_name}/{name}_psnr"] for name in ("image", "initial", "tfp")
        )
        flow_error, zero_flow_error = (
            flow_scores[f"{condition_name}/flow_error"],
            flow_scores[f"{condition_name}/zero_flow_error"],
        )
        passed = min(image_psnr, initial_psnr) > tfp_psnr and (
            flow_error < zero_flow_error or not conditions.appearance.speed
        )
        failed |= not passed
        text = f"image {image_psnr:.2f} dB, initial {initial_psnr:.2f}, TFP {tfp_psnr:.2f}"
        print(
            "pass" if passed else "FAIL",
            f"{condition_name}: {text}; flow error {flow_error:.2f} pixels, zero flow {zero_flow_error:.2f}",
        )
    sys.exit(failed)


if __name__ == "__main__":
    main()
