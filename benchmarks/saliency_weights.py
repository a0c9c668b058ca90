"""Compare new saliency weights with old ones. The exit status is 1 unless they win on every validation condition.

python benchmarks/saliency_weights.py DATA NEW_FILE [--old FILE] [--conditions NAME ...]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

from spikeline.learning.evaluation.metrics.saliency import compute_s_measure
from spikeline.learning.saliency.batch import SaliencyBatch
from spikeline.learning.saliency.dataset import open_saliency_dataset
from spikeline.learning.saliency.scene_conditions import VALIDATION_CONDITIONS
from spikeline.learning.saliency.validation import compute_marked_fraction, predict_at_input_size
from spikeline.stages.learned.saliency import Saliency
from spikeline.stages.runtime import conv_fusion
from spikeline.stages.runtime import device as runtime_device
from spikeline.storage.filesystem.location import Location


def compute_s_measures(network, clips, step_count):
    """Return each clip's S-measure, at the size of the larger network; for empty scenes, the unmarked fraction."""
    maps = predict_at_input_size(network, clips.rates[-step_count:])
    if not clips.masks.any():
        return 1 - np.array(list(map(compute_marked_fraction, maps)))
    return np.array(list(map(compute_s_measure, maps.double().numpy(), clips.masks[-1, :, 0].numpy() > 0.5)))


def format_mean_difference(differences):
    return f"{differences.mean():+.3f} ± {differences.std(ddof=1) / len(differences) ** 0.5:.3f} |"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Location.from_path, help="as for `spikeline train`; its validation split is used")
    parser.add_argument("new", type=Path)
    parser.add_argument("--old", type=Path, help="by default, the shipped weights")
    parser.add_argument("--conditions", nargs="+", choices=VALIDATION_CONDITIONS, help="by default, all")
    parser.add_argument("--clips", type=int, default=150, help="the number of clips for each condition")
    arguments = parser.parse_args()
    dtype = getattr(torch, runtime_device.get_fastest_precision("cpu"))
    stages = (Saliency(weights=file) for file in (arguments.old, arguments.new))
    networks = [
        conv_fusion.fuse_convolutions(stage.load_network(), dtype, "cpu", allow_winograd=False) for stage in stages
    ]
    dataset = open_saliency_dataset(arguments.data, None, size=max(network.settings.size for network in networks))
    print(
        f"S-measure in {dtype}, or the unmarked fraction of empty scenes; gains are paired, with their standard errors."
    )
    print(
        "| scene | old, one step | old | new, one step | new | new minus old | new minus its one step |",
        "|---" * 7 + "|",
        sep="\n",
    )
    failed = False
    for condition, single_clips in dataset.get_validation_clips(arguments.clips).items():
        if arguments.conditions and condition not in arguments.conditions:
            continue
        clips = SaliencyBatch.concatenate(single_clips, "cpu")
        columns = [
            compute_s_measures(network, clips, step_count)
            for network in networks
            for step_count in (1, network.settings.steps)
        ]
        _, old_scores, single_step_scores, new_scores = columns
        print(
            f"| {condition} |",
            *(f"{column.mean():.3f} |" for column in columns),
            format_mean_difference(new_scores - old_scores),
            format_mean_difference(new_scores - single_step_scores),
        )
        failed |= new_scores.mean() <= old_scores.mean()
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
