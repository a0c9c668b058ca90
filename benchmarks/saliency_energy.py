"""Estimate the energy of one saliency map (table 5 of the SOTA paper), from firing rates on validation scenes.

python benchmarks/saliency_energy.py DATA [WEIGHTS ...]
"""

import argparse
from pathlib import Path

from spikeline.learning.evaluation.metrics.energy import count_operations
from spikeline.learning.saliency.batch import SaliencyBatch
from spikeline.learning.saliency.dataset import open_saliency_dataset
from spikeline.stages.learned.saliency import Saliency
from spikeline.storage.filesystem.location import Location


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Location.from_path, help="as for `spikeline train`")
    parser.add_argument("weights", type=Path, nargs="*", default=[None], help="by default, the shipped ones")
    parser.add_argument("--clips", type=int, default=2, help="the number of clips for each condition")
    arguments = parser.parse_args()
    print(
        "| weights | steps | firing rate | additions | multiply-adds | energy | without spikes |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for file in arguments.weights:
        network = Saliency(weights=file).load_network()
        dataset = open_saliency_dataset(arguments.data, None, size=network.settings.size)
        clips_by_condition = dataset.get_validation_clips(arguments.clips)
        rates = SaliencyBatch.concatenate(
            [clip for clips in clips_by_condition.values() for clip in clips], "cpu"
        ).rates
        for step_count in sorted({1, network.settings.steps}):
            operations, map_count = count_operations(network, rates[-step_count:]), rates.shape[1]
            counts = (
                f"{count / map_count / 1e6:.0f} M |" for count in (operations.additions, operations.multiply_adds)
            )
            energies = (
                f"{joules / map_count * 1e3:.2f} mJ |"
                for joules in (operations.joules, operations.joules_without_spikes)
            )
            print(f"| {file or 'shipped'} | {step_count} | {operations.firing_rate:.3f} |", *counts, *energies)


if __name__ == "__main__":
    main()
