"""Resolves the Python API's inputs, which are paths or an array of spikes in memory."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from spikeline.core.arrays import to_numpy
from spikeline.errors import InputError
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.arrays.base import ArrayBlock, ArrayHeader, check_array, iter_array_blocks, squeeze_shape
from spikeline.storage.readers.arrays.packing import assemble_tiles
from spikeline.storage.readers.arrays.reader import infer_array_layout
from spikeline.storage.readers.concatenated_files import ConcatenatedFiles
from spikeline.storage.readers.dat.reader import DatRecording
from spikeline.storage.readers.dat.segments import FrameSegment
from spikeline.storage.readers.discovery import InputPaths, RecordingSource, find_sources
from spikeline.storage.readers.options import ReaderOptions

if TYPE_CHECKING:
    from torch import Tensor

ARRAY_RECORDING_NAME = "array"  # in the store

type RecordingInputs = InputPaths | np.ndarray | Tensor


class TemporaryLocation(Location):
    """A temporary file, which messages describe as the array that it holds, and not by its path."""

    def __repr__(self) -> str:
        return "an array in memory"


@dataclass(frozen=True)
class InMemoryArray:
    """An `ArraySource` for an array with three axes in memory."""

    header: ArrayHeader
    values: np.ndarray

    def iter_blocks(self, planes: range) -> Iterator[ArrayBlock]:
        return iter_array_blocks(self.values, self.header, planes)


def is_array(inputs: RecordingInputs) -> bool:
    """Return whether `inputs` is an array or a tensor of spikes, as opposed to paths."""
    return getattr(inputs, "ndim", 0) > 1  # a 1-D array may be a list of paths


@contextmanager
def resolve_sources(
    inputs: RecordingInputs, options: ReaderOptions, *, join: bool | None, out: Location | None = None
) -> Iterator[list[RecordingSource]]:
    """Yield the recordings in `inputs`. An array is packed into a temporary file, so that tasks carry no data.

    Args:
        inputs: Paths as for `find_sources`, or an array or tensor of spikes with three axes.
        options: How to read an array.
        join: As for `find_sources`.
        out: As for `find_sources`.
    """
    if not is_array(inputs):
        yield find_sources(inputs, join=join, out=out)
        return
    with tempfile.TemporaryDirectory(prefix="spikeline-") as directory:
        yield [_pack_array(inputs, TemporaryLocation(str(Path(directory, "spikes"))), options)]


def _pack_array(spikes: object, file: Location, options: ReaderOptions) -> RecordingSource:
    """Write `spikes` to `file` as packed frames, and return them as an opened source."""
    options.reject_options(file, "key")
    try:
        values = to_numpy(spikes)
    except TypeError as error:
        raise InputError(f"cannot take {file} as spikes ({error}); convert it to bool or uint8") from None
    values = values.reshape(squeeze_shape(values.shape))
    check_array(file, values.shape, values.dtype)
    header = ArrayHeader(str(file), None, values.shape, values.dtype, (1, 1, values.shape[2]))
    part, layout, notes = infer_array_layout(InMemoryArray(header, values), options, default_time_first=True)
    readouts = range(part.readout_count)
    packed = part.orient_frames(
        assemble_tiles(
            part.iter_tiles, readouts, part.packed_frame_shape, part.readout_count if part.is_time_last else 8
        )
    )
    packed = np.ascontiguousarray(packed)
    file.write(packed.data.cast("B"))
    identity = {"bytes": packed.size, "content": hashlib.sha256(packed.data).hexdigest()[:32]}
    segment = FrameSegment.from_offset(ConcatenatedFiles((file,), (0, packed.size), ""), 0, layout.frame_bytes)
    recording = DatRecording((segment,), layout, identity, notes * (part.axes != "thw"))
    return RecordingSource(ARRAY_RECORDING_NAME, file, opened_recording=recording)
