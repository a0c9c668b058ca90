"""The directory layouts of the REDS and SVS datasets, which pair recordings with ground-truth images."""

from __future__ import annotations

import os
import re

from spikeline.errors import InputError
from spikeline.learning.datasets.images import IMAGE_SUFFIXES, list_image_files
from spikeline.storage.filesystem.location import Location

KEY_ID = re.compile(r"key_id(\d+)")

type RecordingImagePair = tuple[Location, Location]  # a recording and its ground-truth image


def find_reds_pairs(directory: Location) -> list[RecordingImagePair]:
    """Return the pairs in `directory`, or an empty list if it is not in the REDS layout.

    A pair is `input/NAME.dat` (or `spike/NAME.dat`) with `gt/NAME.png`, or both files in `directory` itself. The
    benchmark's training clips have four more images, whose names differ in `key_id`. Those are skipped, because no
    whole clip is centered on them.
    """
    for input_directory in (directory / "input", directory / "spike"):
        if input_directory.stat() and (directory / "gt").stat():
            stems = {
                os.path.splitext(entry.name)[0]
                for entry in input_directory.list_directory()
                if entry.name.endswith(".dat")
            }
            clip_names = {KEY_ID.sub("key_id", name) for name in stems}
            images = list_image_files(directory / "gt")
            extra_stems = {
                get_stem(image) for image in images if KEY_ID.sub("key_id", get_stem(image)) in clip_names
            } - stems
            return _pair_with_recordings(
                input_directory, ".dat", [image for image in images if get_stem(image) not in extra_stems]
            )
    names = dict.fromkeys(entry.name for entry in directory.list_directory() if not entry.name.startswith("."))
    image_names = [
        name for name in names if name.lower().endswith(IMAGE_SUFFIXES) and f"{get_stem(directory / name)}.dat" in names
    ]
    return _pair_with_recordings(directory, ".dat", [directory / name for name in image_names])


def find_reds_splits(directory: Location) -> tuple[Location, Location] | None:
    """Return the subdirectories `train` and `test` of `directory`, if both are in the REDS layout."""
    splits = directory / "train", directory / "test"
    return splits if all((split / "gt").stat() and find_reds_pairs(split) for split in splits) else None


def find_svs_sequences(directory: Location) -> list[list[RecordingImagePair]]:
    """Return the pairs of each sequence, or an empty list if `directory` is not in the SVS layout.

    A sequence is `directory` or a subdirectory of it, and pairs `spike_numpy/NAME.npy` with `label/NAME.png`.
    """
    subdirectories = [directory / entry.name for entry in directory.list_directory() if entry.is_directory]
    sequences = [sequence for sequence in (directory, *subdirectories) if (sequence / "spike_numpy").stat()]
    return [
        _pair_with_recordings(sequence / "spike_numpy", ".npy", list_image_files(sequence / "label"))
        for sequence in sequences
    ]


def get_key_readout(file: Location, readout_count: int) -> int:
    """Return the read-out of the ground truth of `file`: the 1-based `key_id` in its name, or else the middle one."""
    key_match = KEY_ID.search(file.name)
    return int(key_match[1]) - 1 if key_match else readout_count // 2


def get_stem(file: Location) -> str:
    """Return the name of `file` without its last suffix."""
    return os.path.splitext(file.name)[0]


def _pair_with_recordings(input_directory: Location, suffix: str, images: list[Location]) -> list[RecordingImagePair]:
    names = {entry.name for entry in input_directory.list_directory()}
    pairs = [(input_directory / f"{get_stem(image)}{suffix}", image) for image in images]
    for file, image in pairs:
        if file.name not in names:
            raise InputError(f"{image} has no recording {file}")
    return pairs
