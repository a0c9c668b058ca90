"""Runs the trainer on tiny reconstruction configs."""

import torch
from safetensors.torch import load_file

from spikeline.learning.training.config import load_config
from spikeline.learning.training.launch import train

SMALL_BATCH_OVERRIDES = [
    "precision=float32",
    "validate_every=0",
    "options={batch: 2, size: 16, clips: 2, validation_scenes: 1, validation_size: 16, validation_clips: 2}",
]
SMALL_NETWORK_OVERRIDES = [
    "networks.initial.settings={width: 8, encoder_blocks: 1, decoder_blocks: 1}",
    "networks.flow.settings={width: 8}",
    "networks.transfer.settings={width: 32, blocks: 1}",
]


def run_training(config_name, output_directory, data, *overrides, **options):
    """Train on one CPU thread with small batches, and return the weights files by network."""
    config = load_config(config_name, [*SMALL_BATCH_OVERRIDES, *overrides])
    return train(config, output_directory, data=data, device="cpu", thread_count=1, **options)


def checkpoints_equal(*run_directories):
    """Return whether the checkpoints of two runs are identical."""
    first, second = (load_file(directory / "checkpoint.safetensors") for directory in run_directories)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
