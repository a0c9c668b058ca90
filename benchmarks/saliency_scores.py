"""Score saliency weights on a test set of images with masks, recorded by a simulated camera.

python benchmarks/saliency_scores.py PAIRS [WEIGHTS ...] [--precision NAME]
"""

import argparse
from pathlib import Path

import torch
from measure import print_table

from spikeline.learning.datasets.image_mask_pairs import find_image_mask_pairs
from spikeline.learning.evaluation.report import format_score
from spikeline.learning.saliency.batch import SaliencyBatch
from spikeline.learning.saliency.scene_conditions import SaliencySceneConditions
from spikeline.learning.saliency.simulated_dataset import SceneMix, SimulatedSaliencyDataset
from spikeline.learning.saliency.validation import predict_at_input_size, score_saliency
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.sensor import Noise
from spikeline.stages.learned.saliency import Saliency
from spikeline.stages.networks.settings import MAX_SALIENCY_STEPS
from spikeline.stages.runtime import conv_fusion
from spikeline.storage.filesystem.location import Location

FRAME_SIDE, SEED = 256, 90_001


def iterate_scenes(pairs):
    """Yield the first four arguments of `simulate_clip` and of `record_scene`."""
    for pair_index, pair in enumerate(pairs):
        sampler = RandomSampler(SEED, pair_index)
        noise = Noise(fixed_pattern=sampler.sample_uniform(0, 0.04))
        conditions = SaliencySceneConditions(
            pan_speed=sampler.sample_uniform(0, 1 / 800), gain=sampler.sample_log_uniform(0.05, 0.8), noise=noise
        )
        yield pair, pair, conditions, sampler


def simulate_clips(pairs):
    dataset = SimulatedSaliencyDataset(pairs, pairs, FRAME_SIDE, SceneMix(), "cpu")
    clips = [dataset.simulate_clip(*scene, MAX_SALIENCY_STEPS) for scene in iterate_scenes(pairs)]
    return SaliencyBatch.concatenate(clips, "cpu")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Location.from_path, help="an archive or a directory, as for `spikeline train`")
    parser.add_argument("weights", type=Path, nargs="*", help="by default, the shipped ones")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    arguments = parser.parse_args()
    clips, rows = simulate_clips(find_image_mask_pairs(arguments.pairs)), []
    for file in arguments.weights or [None]:
        network = conv_fusion.fuse_convolutions(
            Saliency(weights=file).load_network(), getattr(torch, arguments.precision), "cpu", allow_winograd=False
        )
        for step_count in (network.settings.steps, 1):
            scores = score_saliency(predict_at_input_size(network, clips.rates[-step_count:]), clips.masks[-1, :, 0])
            cells = {name: format_score(name, value) for name, value in scores.items()}
            rows.append({"weights": file or "shipped", "steps": step_count} | cells)
    print_table(f"{clips.rates.shape[1]} pairs at {FRAME_SIDE}x{FRAME_SIDE}, in {arguments.precision}", rows)


if __name__ == "__main__":
    main()
