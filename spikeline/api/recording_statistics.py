"""Spike counts, firing rates and faulty pixels of a recording."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from spikeline.core.arrays import sort_neighbors
from spikeline.core.series import CLIP_LENGTH, MAX_STORED_INTERVAL
from spikeline.stages.kernels.cpu import packed_bits
from spikeline.storage.readers.base import Recording
from spikeline.storage.readers.dat.reader import DatRecording

MAX_READ_BYTES = 2**24
MAX_READ_LENGTH = 255  # read-outs; `packed_bits.count_spikes` counts in eight bits
IDENTITY_TABLE = np.arange(256, dtype=np.uint8)[None]
SAMPLE_WINDOW_COUNT = 4
SAMPLE_WINDOW_BYTES = 2**22
PREVIEW_SPIKE_COUNT = 2  # of an average pixel; in a dim recording this takes longer than one clip
MIN_SPIKE_DIFFERENCE = 10  # between a dead or hot pixel and its neighbors


@dataclass(frozen=True)
class RecordingStatistics:
    """Statistics of a few short, evenly spaced windows of a recording.

    Attributes:
        sampled_readout_count: The total length of the windows.
        last_sampled_readout: The last read-out of the range that the windows were taken from.
        rates: Each pixel's mean spikes per read-out, float64 (y, x).
        saturated_fraction: The fraction of pixels that fire at every read-out of a window.
        dead_pixel_count: The number of pixels that never fire while their neighbors do.
        hot_pixel_count: The number of pixels that fire over twice as often as their neighbors.
        preview: Spikes per read-out over `preview_readouts`, float64 (y, x).
        preview_readouts: A short window at the middle of the recording.
    """

    sampled_readout_count: int
    last_sampled_readout: int
    rates: np.ndarray = field(repr=False)
    saturated_fraction: float
    dead_pixel_count: int
    hot_pixel_count: int
    preview: np.ndarray = field(repr=False)
    preview_readouts: range


def get_intact_readouts(recording: Recording) -> range:
    """Return the longest range of read-outs without a known gap."""
    return recording.seekable_readouts if isinstance(recording, DatRecording) else recording.readouts


def count_recording_spikes(recording: Recording, readouts: range) -> np.ndarray:
    """Return each pixel's spike count over `readouts`, upright, as int32 (y, x)."""
    layout = recording.layout
    read_length = int(np.clip(MAX_READ_BYTES // layout.frame_bytes, 1, MAX_READ_LENGTH))
    total_counts = np.zeros((layout.height, layout.width), np.int32)
    for offset in range(0, len(readouts), read_length):
        packed = packed_bits.decode_frames(recording.read(readouts[offset : offset + read_length]).data, layout)
        counts = packed_bits.count_spikes(packed, np.array([0]), np.array([len(packed)]), IDENTITY_TABLE)
        total_counts += counts[0, :, : layout.width]
    return total_counts


def compute_recording_statistics(recording: Recording) -> RecordingStatistics:
    """Sample the seekable read-outs of `recording`, of which there must be some. The cost is independent of length."""
    readouts = recording.seekable_readouts
    max_window_length = int(np.clip(SAMPLE_WINDOW_BYTES // recording.layout.frame_bytes, 2, MAX_STORED_INTERVAL))
    window_length = min(len(readouts), max_window_length)
    window_count = min(SAMPLE_WINDOW_COUNT, len(readouts) // window_length)
    offsets = np.linspace(0, len(readouts) - window_length, window_count).astype(int)
    counts = np.stack([count_recording_spikes(recording, readouts[offset:][:window_length]) for offset in offsets])
    total_counts = counts.sum(0, np.int32)
    rates = total_counts / (window_length * window_count)

    neighbor_counts = sort_neighbors(total_counts)
    is_dead = (total_counts == 0) & (neighbor_counts[3] >= MIN_SPIKE_DIFFERENCE)
    # Hot pixels also occur in pairs, so the reference is the second brightest neighbor.
    is_hot = total_counts > 2 * neighbor_counts[-2] + MIN_SPIKE_DIFFERENCE

    preview_length = min(window_length, max(CLIP_LENGTH, round(PREVIEW_SPIKE_COUNT / max(rates.mean(), 1e-3))))
    preview_readouts = readouts[(len(readouts) - preview_length) // 2 :][:preview_length]
    return RecordingStatistics(
        sampled_readout_count=window_length * window_count,
        last_sampled_readout=readouts[-1],
        rates=rates,
        saturated_fraction=float(np.mean(counts == window_length)),
        dead_pixel_count=int(is_dead.sum()),
        hot_pixel_count=int(is_hot.sum()),
        preview=count_recording_spikes(recording, preview_readouts) / preview_length,
        preview_readouts=preview_readouts,
    )
