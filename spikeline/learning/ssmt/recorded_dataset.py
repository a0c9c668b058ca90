"""Recordings with their true images: in the REDS benchmark's layout, or in a store that `simulate` wrote."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE, IMAGE, SPIKES
from spikeline.errors import InputError
from spikeline.learning.datasets.benchmark_layouts import find_reds_pairs, get_key_readout
from spikeline.learning.datasets.images import decode_grayscale
from spikeline.learning.datasets.recordings import read_spikes_with_context
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.ssmt.batch import SSMTExample
from spikeline.learning.ssmt.simulated_dataset import SamplingOptions
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.base import Recording
from spikeline.storage.readers.discovery import RecordingSource
from spikeline.storage.readers.ingested import IngestedRecording
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording
from spikeline.storage.store.output import Output
from spikeline.storage.store.store import Store

MAX_VALIDATION_RECORDINGS = 64  # recordings


@dataclass(frozen=True)
class LabeledRecording:
    """A recording with true images. `gain` is its firing rate of white, in spikes per read-out."""

    location: Location
    recording: Recording
    key_readouts: range  # the read-outs that have a true image
    read_images: Callable[[range], np.ndarray]  # from indices into `key_readouts` to (item, y, x) firing rates
    gain: float


type RecordingLoader = Callable[[], LabeledRecording]


def find_labeled_recordings(directory: Location, gain: float) -> list[RecordingLoader]:
    """Return a loader for each recording in `directory`, or an empty list if it has neither layout.

    `gain` is the firing rate of white in the REDS layout. A store records its own.
    """
    if (store := Store(directory)).exists():
        outputs = (
            [store.find_output(recording_name, name) for name in (SPIKES.name, "true_image")]
            for recording_name in store.list_recordings()
        )
        loaders: list[RecordingLoader] = [
            partial(_open_stored_recording, spikes, true_image)
            for spikes, true_image in outputs
            if spikes and true_image
        ]
        if not loaders:
            raise InputError(f"no recording in {directory} has both spikes and true_image")
        return loaders
    return [cache(partial(_open_pair, file, image_file, gain)) for file, image_file in find_reds_pairs(directory)]


def _open_pair(file: Location, image_file: Location, gain: float) -> LabeledRecording:
    def read_images(indices: range) -> np.ndarray:
        return decode_grayscale(image_file.read(), image_file)[None] * gain

    _, height, width = read_images(range(1)).shape
    recording = open_recording(RecordingSource(file.name, file), ReaderOptions(size=(width, height)))
    key_readout = get_key_readout(file, len(recording.readouts))
    return LabeledRecording(file, recording, range(key_readout, key_readout + 1), read_images, gain)


def _open_stored_recording(spikes: Output, true_image: Output) -> LabeledRecording:
    def read_images(indices: range) -> np.ndarray:
        return Frames(indices, true_image.array.read(indices), IMAGE).numpy()

    record = true_image.record
    return LabeledRecording(
        spikes.directory, IngestedRecording.open(spikes), record.series.readouts, read_images, record.simulated_gain
    )


@dataclass(frozen=True)
class RecordedSSMTDataset:
    """An `SSMTDataset` of random crops of recordings."""

    recordings: Sequence[RecordingLoader]
    validation_recordings: Sequence[RecordingLoader]
    sampling: SamplingOptions
    seed: tuple[int, ...]

    def sample_examples(self, step: int) -> list[SSMTExample]:
        sampler = RandomSampler(*self.seed, step)
        loaders = [self.recordings[sampler.sample_index(len(self.recordings))] for _ in range(self.sampling.batch)]
        return [self._sample_example(load(), sampler) for load in loaders]

    def get_validation_examples(self) -> dict[str, list[SSMTExample]]:
        sampler = RandomSampler(0)
        return {
            "recorded": [
                self._sample_example(load(), sampler) for load in self.validation_recordings[:MAX_VALIDATION_RECORDINGS]
            ]
        }

    def _sample_example(self, labeled: LabeledRecording, sampler: RandomSampler) -> SSMTExample:
        """Return a square crop of consecutive clips, of which at least the last has a true image."""
        recording, size, clip_count = labeled.recording, self.sampling.size, self.sampling.clips
        layout, length = recording.layout, recording.readouts.stop
        if min(layout.height, layout.width) < size:
            raise InputError(f"{labeled.location} is {layout.width}x{layout.height}; lower options.size from {size}")
        labeled_count = min(clip_count, len(labeled.key_readouts))
        first_index = sampler.sample_index(len(labeled.key_readouts) - labeled_count + 1)
        key_readout = labeled.key_readouts[first_index + labeled_count - 1]
        readouts = range(
            key_readout - CLIP_LENGTH // 2 - (clip_count - 1) * CLIP_STRIDE, key_readout + CLIP_LENGTH // 2 + 1
        )
        if readouts.start < 0 or readouts.stop > length:
            max_clips = (key_readout - CLIP_LENGTH // 2) // CLIP_STRIDE + 1 if readouts.stop <= length else 0
            remedy = f"; set options.clips={max_clips}" * (max_clips > 0)
            remedy += " and networks.transfer=null, since one clip cannot train a memory" * (max_clips == 1)
            raise InputError(
                f"{labeled.location} has {length} read-outs and a true image at {key_readout}, "
                f"too few for options.clips = {clip_count}, which needs {readouts.start} to {readouts.stop}{remedy}"
            )
        top, left_byte = (
            sampler.sample_index(layout.height - size + 1),
            sampler.sample_index((layout.width - size) // 8 + 1),
        )
        spikes = read_spikes_with_context(recording, readouts)
        packed = spikes.packed[:, top : top + size, left_byte : left_byte + size // 8].copy()
        images = labeled.read_images(range(first_index, first_index + labeled_count))[
            :, top : top + size, 8 * left_byte : 8 * left_byte + size
        ]
        intervals = Intervals(readouts, Spikes(spikes.readouts, packed, size))
        return SSMTExample(intervals, torch.from_numpy(images), None, labeled.gain, is_continuation=False)
