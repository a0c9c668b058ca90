"""Compare new reconstruction weights with old ones. The exit status is 1 unless they win on every validation condition.

python benchmarks/compare_weights.py PHOTOGRAPHS NEW_DIRECTORY [--old DIRECTORY]
"""

import argparse
import sys
from pathlib import Path

import torch

from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS
from spikeline.learning.ssmt.task import SSMTTask
from spikeline.learning.training.config import load_config
from spikeline.learning.training.task import TrainingSetup
from spikeline.storage.filesystem.location import Location


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", help="an image directory or archive; its validation split is used")
    parser.add_argument("new", type=Path, help="a directory of weights; missing ones default to the shipped ones")
    parser.add_argument("--old", type=Path, action="append", default=[], help="by default, the shipped weights")
    parser.add_argument("--scenes", type=int, default=12, help="the number of scenes for each condition")
    arguments = parser.parse_args()
    config = load_config(
        "ssmt-fine-tune", ["options.validation_clips=12", f"options.validation_scenes={arguments.scenes}"]
    )
    setups = (
        TrainingSetup(Location.from_path(arguments.photographs), start_from=tuple(directories))
        for directories in (arguments.old, [arguments.new])
    )
    with torch.no_grad():
        old_scores, new_scores = (SSMTTask(config, setup).eval().validate() for setup in setups)
    print("| scene | TFP | `initial` | old | new |\n|---|---|---|---|---|")
    for condition in VALIDATION_CONDITIONS:
        columns = ((new_scores, "tfp"), (new_scores, "initial"), (old_scores, "image"), (new_scores, "image"))
        print(f"| {condition} |", *(f"{scores[f'{condition}/{name}_psnr']:.2f} |" for scores, name in columns))
    sys.exit(
        any(
            new_scores[f"{condition}/image_psnr"] <= old_scores[f"{condition}/image_psnr"]
            for condition in VALIDATION_CONDITIONS
        )
    )


if __name__ == "__main__":
    main()
