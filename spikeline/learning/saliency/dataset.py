"""Selects the saliency dataset from the layout of the training data."""

from __future__ import annotations

from itertools import chain

from spikeline.errors import InputError, ParameterError
from spikeline.learning.datasets.benchmark_layouts import RecordingImagePair, find_svs_sequences
from spikeline.learning.datasets.image_mask_pairs import find_image_mask_pairs
from spikeline.learning.datasets.splits import load_splits
from spikeline.learning.saliency.batch import SaliencyDataset
from spikeline.learning.saliency.recorded_dataset import RecordedSaliencyDataset
from spikeline.learning.saliency.simulated_dataset import SceneMix, SimulatedSaliencyDataset
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location


def open_saliency_dataset(
    data: Location | None, validation: Location | None, *, size: int, mix: SceneMix | None = None, device: str = "cpu"
) -> SaliencyDataset:
    """Open `data` as SVS sequences if it has that layout, and otherwise as image and mask pairs.

    Args:
        data: The training data.
        validation: The validation data, or None to hold out part of `data`.
        size: The side length of a clip, in pixels.
        mix: The kinds of simulated training scenes; by default, only the pairs as they are.
        device: Where scenes are simulated.
    """
    if data is None:
        raise ParameterError(
            f"give {format_parameter('data')}: an .npz archive of pairs, a directory with images/ and masks/, "
            "or SVS sequences"
        )
    if _find_sequences(data):
        # Shuffled, because datasets are sorted by subject.
        sequences, validation_sequences = load_splits(_find_sequences, data, validation, shuffle=True)
        if not validation_sequences:
            raise InputError(
                f"{format_parameter('validation', str(validation))} must hold SVS sequences, "
                f"as {format_parameter('data')} does"
            )
        return RecordedSaliencyDataset(list(chain(*sequences)), list(chain(*validation_sequences)), size)
    return SimulatedSaliencyDataset(
        *load_splits(find_image_mask_pairs, data, validation, shuffle=True), size, mix or SceneMix(), device
    )


def _find_sequences(source: Location) -> list[list[RecordingImagePair]]:
    return find_svs_sequences(source) if (entry := source.stat()) and entry.is_directory else []
