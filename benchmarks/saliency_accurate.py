"""Score the stages of the graph `saliency-accurate` on images with masks, recorded by a simulated camera.

python benchmarks/saliency_accurate.py PAIRS [--weights FILE] [--conditions NAME ...] [--clips COUNT]

By default it scores every pair as saliency_scores.py does. With --conditions, it scores the validation split in those
conditions, with and without the flow.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from measure import print_table
from saliency_scores import FRAME_SIDE, iterate_scenes

from spikeline.core.series import CLIP_STRIDE, FLOW
from spikeline.learning.datasets.image_mask_pairs import find_image_mask_pairs
from spikeline.learning.datasets.splits import VALIDATION_SEED, load_splits
from spikeline.learning.evaluation.report import format_score
from spikeline.learning.saliency.scene_conditions import VALIDATION_CONDITIONS
from spikeline.learning.saliency.simulated_dataset import SceneMix, SimulatedSaliencyDataset
from spikeline.learning.saliency.validation import score_conditions, score_saliency
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.accurate_saliency import AccurateSaliency
from spikeline.stages.learned.fast import Fast
from spikeline.stages.learned.fine_flow import FineFlow
from spikeline.storage.filesystem.location import Location

SCORED_READOUTS, RECORDED_READOUTS = range(0, 1, CLIP_STRIDE), range(-60, 61)
VALIDATION_SIDE = 160


def predict_scenes(stages, side, scenes, flow_factors=(1,)):
    """Return the maps at read-out 0 for each factor on the flow, and then the masks: each (scene, y, x)."""
    fast, fine_flow, saliency = stages
    dataset, results = SimulatedSaliencyDataset((), (), side, SceneMix(), "cpu"), []
    for scene in scenes:
        spikes, mask_scene = dataset.record_scene(*scene, RECORDED_READOUTS)
        intervals = Intervals(RECORDED_READOUTS, spikes)
        image = fast.run(SCORED_READOUTS, intervals)
        flow = fine_flow.run(range(-CLIP_STRIDE, 1, CLIP_STRIDE), intervals, {}).numpy()[1:]
        flows = [Frames.quantise(SCORED_READOUTS, factor * flow, FLOW) for factor in flow_factors]
        maps = [saliency.run(SCORED_READOUTS, image, frames).numpy() for frames in flows]
        results.append(np.concatenate([*maps, mask_scene.render_light(SCORED_READOUTS)]))
    return torch.from_numpy(np.stack(results, 1))


def score_validation_split(stages, pairs, condition_name, clip_count):
    scenes = (
        (pair, pairs[-1 - index], VALIDATION_CONDITIONS[condition_name], RandomSampler(VALIDATION_SEED, index))
        for index, pair in enumerate(pairs[:clip_count])
    )
    *maps_by_flow, masks = predict_scenes(stages, VALIDATION_SIDE, scenes, (0, 1))
    row = {}
    for column, maps in zip(("zero flow", "with flow"), maps_by_flow, strict=True):
        ((name, score),) = score_conditions({condition_name: maps}, {condition_name: masks}).items()
        row |= {"score": name, column: f"{score:.3f}"}
    return row


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Location.from_path, help="an archive or a directory, as for `spikeline train`")
    parser.add_argument("--weights", type=Path, help="by default, the shipped ones")
    parser.add_argument("--conditions", nargs="+", choices=VALIDATION_CONDITIONS)
    parser.add_argument("--clips", type=int, default=50, help="the number of clips for each condition")
    arguments = parser.parse_args()
    stages = (
        Fast(precision="float32"),
        FineFlow(precision="float32"),
        AccurateSaliency(weights=arguments.weights, precision="float32"),
    )
    for stage in stages:
        stage.setup("cpu")
    if arguments.conditions:
        _, pairs = load_splits(find_image_mask_pairs, arguments.pairs, None, shuffle=True)
        rows = [score_validation_split(stages, pairs, name, arguments.clips) for name in arguments.conditions]
        print_table(f"the validation split at {VALIDATION_SIDE}x{VALIDATION_SIDE}", rows)
        return
    pairs = find_image_mask_pairs(arguments.pairs)
    scores = score_saliency(*predict_scenes(stages, FRAME_SIDE, iterate_scenes(pairs)))
    row = {name: format_score(name, value) for name, value in scores.items()}
    print_table(f"{len(pairs)} pairs at {FRAME_SIDE}x{FRAME_SIDE}, in float32", [row])


if __name__ == "__main__":
    main()
