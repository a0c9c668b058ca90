"""`spikeline.ClipDataset`."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate
from typing import Any, TypedDict

import torch
from torch.utils.data import Dataset

from spikeline.api.recordings import open_sources
from spikeline.api.validation import check_positive_integer
from spikeline.core.range_set import ceil_div
from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE
from spikeline.core.units import format_count, parse_rate, parse_readouts
from spikeline.errors import InputError
from spikeline.stages.data.spikes import Spikes
from spikeline.storage.readers.base import Recording
from spikeline.storage.readers.dat.reader import DatRecording
from spikeline.storage.readers.discovery import InputPaths, find_sources
from spikeline.storage.readers.options import ReaderOptions


class Clip(TypedDict):
    spikes: torch.Tensor
    recording: str
    readout: int


class ClipDataset(Dataset[Clip]):
    """A torch dataset of the clips of recordings, which reads each clip on demand.

    It holds no data and no open file, so a `DataLoader` can fork or spawn its workers. With the default `length` and
    `stride`, each clip is the input of one image of `run`. Clips that overlap data known to be lost are left out.

    An item is a dict. "spikes" is an upright uint8 tensor of 0 and 1 with shape (length, y, x). "recording" is the
    recording's name, and "readout" is the clip's middle read-out: together they select its outputs in `open_run`.

    Args:
        inputs: Paths or URLs of files, directories, patterns or stores of ingested spikes.
        length: The number of read-outs in a clip.
        stride: The number of read-outs from one clip to the next.
        start: The first read-out of each recording, or a time such as "1.5s".
        stop: The read-out or time to stop before.
        rate: Read-outs a second, for a `start` or `stop` that is a time.
        join: Whether a directory's numbered files are parts of one recording.
        **reader_options: The layout of the files, as for `run`.

    Raises:
        InputError: A recording cannot be read, or no recording has a whole clip.
    """

    def __init__(
        self,
        inputs: InputPaths,
        *,
        length: int = CLIP_LENGTH,
        stride: int = CLIP_STRIDE,
        start: str | int | None = None,
        stop: str | int | None = None,
        rate: str | float | None = None,
        join: bool | None = None,
        **reader_options: Any,
    ) -> None:
        check_positive_integer("length", length)
        check_positive_integer("stride", stride)
        options, rate_hz = ReaderOptions.parse(**reader_options), None if rate is None else parse_rate(rate)
        self._length = length
        self._recordings = open_sources(find_sources(inputs, join=join), options)
        # For each intact range of each recording: the recording's name, and the first read-out of every clip.
        self._clip_ranges: list[tuple[str, range]] = []
        for name, recording in self._recordings.items():
            selected = _select_readouts(recording, start, stop, rate_hz or recording.rate)
            for intact in _get_intact_ranges(recording):
                first = selected.start + ceil_div(max(intact.start - selected.start, 0), stride) * stride
                self._clip_ranges.append((name, range(first, min(intact.stop, selected.stop) - length + 1, stride)))
        self._offsets = [0, *accumulate(len(starts) for _, starts in self._clip_ranges)]
        if not len(self):
            raise InputError(f"no recording has a clip of {format_count(length, 'read-out')} in the selected range")

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, index: int) -> Clip:
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {format_count(len(self), 'clip')}")
        index = int(index) % len(self)
        range_index = bisect_right(self._offsets, index) - 1
        name, starts = self._clip_ranges[range_index]
        start = starts[index - self._offsets[range_index]]
        spikes = Spikes.of(self._recordings[name].read(range(start, start + self._length))).numpy()
        return Clip(spikes=torch.from_numpy(spikes), recording=name, readout=start + self._length // 2)

    def __repr__(self) -> str:
        clips = f"{format_count(len(self), 'clip')} of {format_count(self._length, 'read-out')}"
        return f"<spikeline ClipDataset: {clips} from {format_count(len(self._recordings), 'recording')}>"


def _select_readouts(
    recording: Recording, start: str | int | None, stop: str | int | None, rate: float | None
) -> range:
    available = recording.readouts
    return range(
        available.start if start is None else parse_readouts(start, rate),
        available.stop if stop is None else parse_readouts(stop, rate),
    )


def _get_intact_ranges(recording: Recording) -> list[range]:
    if isinstance(recording, DatRecording):
        return [segment.readouts for segment in recording.segments]
    return [recording.readouts]
