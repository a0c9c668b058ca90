"""Selects the reconstruction dataset from the layout of the training data."""

from __future__ import annotations

from functools import partial

from spikeline.errors import InputError, ParameterError
from spikeline.learning.datasets.benchmark_layouts import find_reds_splits
from spikeline.learning.datasets.images import ImageSequence, open_video_clips
from spikeline.learning.datasets.splits import load_splits
from spikeline.learning.simulator.scenes.filmed import VideoClip
from spikeline.learning.simulator.sensor import DEFAULT_GAIN
from spikeline.learning.ssmt.batch import SSMTDataset
from spikeline.learning.ssmt.recorded_dataset import RecordedSSMTDataset, find_labeled_recordings
from spikeline.learning.ssmt.simulated_dataset import SamplingOptions, SimulatedSSMTDataset
from spikeline.learning.training.config import TrainingConfig
from spikeline.learning.training.task import TrainingSetup
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location


def open_ssmt_dataset(
    setup: TrainingSetup, sampling: SamplingOptions, *, seed: int, gain: float = DEFAULT_GAIN
) -> SSMTDataset:
    """Open `setup.data` as recordings with true images if it has such a layout, and otherwise as photographs.

    Args:
        setup: The data's locations, the device and the rank.
        sampling: The shape of a batch, and the distribution of simulated scenes.
        seed: With `setup.rank`, determines the training examples.
        gain: The firing rate of white in recordings that do not store their own.
    """
    if setup.data is None:
        raise ParameterError(
            f"give {format_parameter('data')}: photographs, a simulated store, "
            "or recordings in input/ with images in gt/"
        )
    data, validation = find_reds_splits(setup.data) or (setup.data, None)
    if find_labeled_recordings(data, gain):
        recordings, validation_recordings = load_splits(
            partial(find_labeled_recordings, gain=gain), data, setup.validation or validation
        )
        if not validation_recordings:
            raise InputError(
                f"{format_parameter('validation', str(setup.validation))} must hold recordings with true images, "
                f"as {format_parameter('data')} does"
            )
        return RecordedSSMTDataset(recordings, validation_recordings, sampling, (seed, setup.rank))
    photographs = load_splits(ImageSequence.open, setup.data, setup.validation)
    videos = [*map(VideoClip, open_video_clips(Location.from_path(sampling.videos)))] if sampling.videos else []
    return SimulatedSSMTDataset(*photographs, sampling, (seed, setup.rank), setup.device, videos)


def open_simulated_dataset(
    config: TrainingConfig, setup: TrainingSetup, sampling: SamplingOptions
) -> SimulatedSSMTDataset:
    """Return the dataset of a task that needs simulated scenes, or raise `InputError` if the data are recordings."""
    dataset = open_ssmt_dataset(setup, sampling, seed=config.seed)
    if not isinstance(dataset, SimulatedSSMTDataset):
        raise InputError(f"the task `{config.task}` trains on photographs, but {setup.data} holds recordings")
    return dataset
