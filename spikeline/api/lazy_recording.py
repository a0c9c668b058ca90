"""`spikeline.open_recording`."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from spikeline.api.recordings import open_sources
from spikeline.core.series import SPIKES, Series
from spikeline.core.units import parse_rate
from spikeline.errors import ParameterError
from spikeline.stages.kernels.cpu.packed_bits import decode_frames
from spikeline.storage.readers.base import Recording
from spikeline.storage.readers.discovery import find_sources
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.store.lazy_array import build_lazy_array

CHUNK_BYTES = 2**24  # of unpacked spikes


def open_recording(
    path: str | os.PathLike[str], *, rate: str | float | None = None, join: bool | None = None, **reader_options: Any
) -> xr.DataArray:
    """Open a recording as a lazy array. Only the frames that are selected and computed are read.

    Args:
        path: The path or URL of one recording, in any format that `run` reads.
        rate: Read-outs a second, such as 20000 or "20kHz". With a rate, the array has the coordinate `time`.
        join: Whether `path` is a directory whose numbered files are parts of one recording.
        **reader_options: The layout of the file, as for `run`.

    Returns:
        The upright spikes, uint8 0 or 1, as a Dask-backed array with the dimensions (readout, y, x). Computing a
        read-out that the recording has lost raises `RecordingGapError`.
    """
    options, rate_hz = ReaderOptions.parse(**reader_options), None if rate is None else parse_rate(rate)
    if len(sources := find_sources(path, join=join)) > 1:
        raise ParameterError(f"open_recording takes one recording, not {len(sources)}")
    (recording,) = open_sources(sources, options).values()
    series = Series(SPIKES, recording.readouts, recording.layout.height, recording.layout.width)
    items_per_chunk = max(1, CHUNK_BYTES // (series.height * series.width))
    return build_lazy_array(series, rate_hz or recording.rate, items_per_chunk, partial(_read_packed, recording))


def _read_packed(recording: Recording, items: range) -> np.ndarray:
    return decode_frames(recording.read(recording.readouts[items.start : items.stop]).data, recording.layout)
