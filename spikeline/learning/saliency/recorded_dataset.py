"""Recordings with masks, laid out as in SVS: `SEQUENCE/spike_numpy/NAME.npy` and `SEQUENCE/label/NAME.png`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from spikeline.errors import InputError
from spikeline.learning.datasets.benchmark_layouts import RecordingImagePair, get_key_readout
from spikeline.learning.datasets.images import binarize_mask, decode_grayscale
from spikeline.learning.datasets.recordings import read_spikes_with_context
from spikeline.learning.saliency.batch import SaliencyBatch
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.saliency import get_step_readouts
from spikeline.stages.networks.settings import MAX_SALIENCY_STEPS
from spikeline.stages.networks.sota.saliency_net import resize_maps
from spikeline.storage.readers.discovery import RecordingSource
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording


@dataclass(frozen=True)
class RecordedSaliencyDataset:
    """A `SaliencyDataset` of recordings, resized to `size` pixels square, and flipped at random for training."""

    recordings: Sequence[RecordingImagePair]
    validation_recordings: Sequence[RecordingImagePair]
    size: int

    def sample_clip(self, sampler: RandomSampler, step_count: int) -> SaliencyBatch:
        clip = self._read_clip(self.recordings[sampler.sample_index(len(self.recordings))], step_count)
        return SaliencyBatch(*(maps.flip(-1) for maps in clip)) if sampler.sample_bernoulli(0.5) else clip

    def get_validation_clips(self, count: int) -> dict[str, list[SaliencyBatch]]:
        count = min(count, total := len(self.validation_recordings))
        return {
            "recorded": [
                self._read_clip(self.validation_recordings[index * total // count], MAX_SALIENCY_STEPS)
                for index in range(count)
            ]
        }

    def _read_clip(self, pair: RecordingImagePair, step_count: int) -> SaliencyBatch:
        file, mask_file = pair
        mask = torch.from_numpy(binarize_mask(decode_grayscale(mask_file.read(), mask_file)))
        recording = open_recording(RecordingSource(file.name, file), ReaderOptions())
        layout, length = recording.layout, len(recording.readouts)
        if mask.shape != (layout.height, layout.width):
            raise InputError(f"{mask_file} is {mask.shape[1]}x{len(mask)}, but {file} is {layout}")
        readouts = get_step_readouts(key_readout := get_key_readout(file, length), step_count)
        if readouts[0] < 0 or key_readout >= length:
            raise InputError(
                f"{file} has {length} read-outs, too few for {step_count} steps up to read-out {key_readout}"
            )
        rates = Intervals(readouts, read_spikes_with_context(recording, readouts)).rates("cpu")
        return SaliencyBatch(*(resize_maps(maps, self.size)[:, None] for maps in (rates, mask[None])))
