"""Reads spikes that are saved as one array, or as the numbered parts of one recording."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from spikeline.core.frame_layout import FrameLayout, RawFrames
from spikeline.core.hashing import hash_json
from spikeline.core.range_set import ceil_div
from spikeline.core.units import MAX_FRAME_SIDE, format_bytes
from spikeline.errors import InputError
from spikeline.parameters import format_parameter
from spikeline.storage.readers.arrays import packing
from spikeline.storage.readers.arrays.axis_detection import (
    AXIS_DESCRIPTIONS,
    detect_axes,
    get_frame_size,
    read_first_block,
)
from spikeline.storage.readers.arrays.base import SPIKE_KEYS, ArraySource
from spikeline.storage.readers.arrays.packing_detection import PACKINGS, detect_bit_order
from spikeline.storage.readers.arrays.spill_file import MAX_SPILL_BYTES, get_spill_file
from spikeline.storage.readers.base import ReaderNote
from spikeline.storage.readers.concatenated_files import split_range
from spikeline.storage.readers.options import ReaderOptions

MAX_EAGER_DECOMPRESS_BYTES = 2**27  # decompressed in about half a second


@dataclass(frozen=True)
class ArrayPart:
    """One array of a recording, with the meaning of its axes."""

    array: ArraySource
    axes: str  # one of `ARRAY_LAYOUTS`
    msb_first: bool = False  # of a packed array

    @property
    def is_transposed(self) -> bool:
        """Whether its frames are stored column by column."""
        return (self.axes == "twh") != self.array.header.reversed_axes

    @property
    def is_time_last(self) -> bool:
        """Whether time is the last axis in storage order."""
        return (self.axes == "hwt") != self.array.header.reversed_axes

    @property
    def is_seekable(self) -> bool:
        return self.array.header.seekable and not self.is_time_last

    @property
    def readout_count(self) -> int:
        return self.capacity - self.padding

    @property
    def capacity(self) -> int:
        """The read-out count, including `padding`."""
        return self.array.header.shape[-self.is_time_last] * (8 if self.axes == "time-packed" else 1)

    @property
    def padding(self) -> int:
        """The count of read-outs at the end of a time-packed array that its stated length excludes."""
        header = self.array.header
        if self.axes != "time-packed" or header.stated_length in (None, header.shape[0]):
            return 0
        if (padding := self.capacity - (header.stated_length or 0)) not in range(8):
            raise InputError(
                f"{header.display_name} holds {self.capacity - 7} to {self.capacity} read-outs, "
                f"but the file states a length of {header.stated_length}"
            )
        return padding

    @property
    def packed_frame_shape(self) -> tuple[int, int]:
        """The rows and the bytes per row of a packed frame, in storage order."""
        rows, columns = self.array.header.shape[:2] if self.is_time_last else self.array.header.shape[1:]
        return rows, columns if self.axes == "row-packed" else ceil_div(columns, 8)

    @property
    def seekable_readout_count(self) -> int:
        """The count of leading read-outs that can be read without decompressing a large part of the file."""
        header = self.array.header
        if self.is_seekable or header.byte_count <= MAX_EAGER_DECOMPRESS_BYTES:
            return self.readout_count
        readout_count = self.readout_count * MAX_EAGER_DECOMPRESS_BYTES // header.byte_count
        return 0 if self.is_time_last else readout_count - readout_count % header.chunk_shape[0]

    def iter_tiles(self, readouts: range) -> Iterator[packing.Tile]:
        """Yield the tiles that cover `readouts`, in storage order."""
        if self.axes == "time-packed":
            return packing.pack_time_packed(self.array, readouts, msb_first=self.msb_first)
        if self.axes == "row-packed":
            return packing.read_row_packed(self.array, readouts, msb_first=self.msb_first)
        return (packing.pack_time_last if self.is_time_last else packing.pack_time_first)(self.array, readouts)

    def read(self, readouts: range, version: str) -> np.ndarray:
        """Return `readouts` as uint8 (read-out, y, byte). `version` identifies the file's content, for caching."""
        header = self.array.header
        if self.is_seekable:
            packed = packing.assemble_tiles(
                self.iter_tiles, readouts, self.packed_frame_shape, 8 * header.chunk_shape[0]
            )
        else:
            all_tiles = self.iter_tiles(range(self.readout_count))
            spill = get_spill_file((self, version), all_tiles, header.display_name, in_time_order=not self.is_time_last)
            packed = packing.assemble_tiles(spill.iter_tiles, readouts, self.packed_frame_shape, 1)
        return self.orient_frames(packed)

    def orient_frames(self, packed: np.ndarray) -> np.ndarray:
        """Convert `packed` frames from storage order to uint8 (read-out, y, byte)."""
        if not self.is_transposed:
            return packed
        height = get_frame_size(self.array.header, self.axes)[1]
        transposed = (np.unpackbits(frame, axis=1, count=height, bitorder="little").T for frame in packed)
        return np.stack([np.packbits(frame, axis=1, bitorder="little") for frame in transposed])


@dataclass(frozen=True)
class ArrayRecording:
    """A `Recording` of one or more arrays, concatenated in time."""

    parts: tuple[ArrayPart, ...]
    starts: tuple[int, ...]  # each part's first read-out, then the total count
    layout: FrameLayout
    identity: dict[str, Any]
    notes: tuple[ReaderNote, ...]
    rate: None = None

    @property
    def readouts(self) -> range:
        return range(self.starts[-1])

    @property
    def seekable_readouts(self) -> range:
        is_fully_seekable = all(part.seekable_readout_count == part.readout_count for part in self.parts)
        return self.readouts if is_fully_seekable else range(self.parts[0].seekable_readout_count)

    def read(self, readouts: range) -> RawFrames:
        version = hash_json(self.identity)
        blocks = [self.parts[index].read(span, version) for index, span in split_range(self.starts, readouts)]
        packed = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return RawFrames(readouts, packed.reshape(len(readouts), -1), self.layout)


def open_arrays(arrays: Sequence[ArraySource], identity: dict[str, Any], options: ReaderOptions) -> ArrayRecording:
    """Open arrays as the consecutive parts of one recording.

    Args:
        arrays: The parts in order. The first determines the layout, and the others must match it.
        identity: The identity of their files, to which the array's key and layout are added.
        options: How to read them.
    """
    first = arrays[0].header
    part, layout, notes = infer_array_layout(arrays[0], options, default_time_first=first.key in SPIKE_KEYS)
    parts = tuple(replace(part, array=array) for array in arrays)
    for part in parts:
        header = part.array.header
        if (get_frame_size(header, part.axes), header.dtype) != (get_frame_size(first, part.axes), first.dtype):
            raise InputError(
                f"cannot join {header.display_name}, {header.dtype} {header.logical_shape}, "
                f"to {first.display_name}, {first.dtype} {first.logical_shape}"
            )
        if not part.is_seekable and (size := part.readout_count * math.prod(part.packed_frame_shape)) > MAX_SPILL_BYTES:
            raise InputError(
                f"{header.display_name} can only be read from its beginning, which would take {format_bytes(size)} of "
                f"temporary disk, and the limit is {format_bytes(MAX_SPILL_BYTES)}. "
                f"Save it as {AXIS_DESCRIPTIONS['thw']} in an uncompressed .npy file, "
                f"or as numbered parts for {format_parameter('join', True)}"
            )
    starts = (0, *accumulate(part.readout_count for part in parts))
    details = {"msb_first": part.msb_first, "padding": sum(part.padding for part in parts)}
    identity = (
        identity | {"array": first.key, "axes": part.axes} | {key: value for key, value in details.items() if value}
    )
    return ArrayRecording(parts, starts, layout, identity, notes)


def infer_array_layout(
    array: ArraySource, options: ReaderOptions, *, default_time_first: bool
) -> tuple[ArrayPart, FrameLayout, tuple[ReaderNote, ...]]:
    """Detect or check the axes and the bit order of `array` against `options`.

    `default_time_first` is as for `detect_axes`.

    Returns:
        The array as a part, the layout of the frames that `ArrayPart.read` returns, and notes for the user.
    """
    display_name = array.header.display_name
    options.reject_options(display_name, "frame_header", "offset")
    sample = read_first_block(array)
    axes, reason = detect_axes(array.header, sample, options, default_time_first=default_time_first)
    msb_first = axes in PACKINGS and detect_bit_order(array.header, sample, axes, options) == "msb"
    width, height = options.size or get_frame_size(array.header, axes)
    if max(width, height) > MAX_FRAME_SIDE:
        raise InputError(f"{display_name} has {width}x{height} frames, and the limit is {MAX_FRAME_SIDE} a side")
    layout = FrameLayout(width, height, width + -width % 8, bottom_up=bool(options.flip))
    order = ", most significant bit first" * msb_first
    note = f"{display_name}: read as {AXIS_DESCRIPTIONS[axes]}{order}, {width}x{height}, {layout.row_order}: {reason}"
    return ArrayPart(array, axes, msb_first), layout, (ReaderNote(note, (axes, msb_first, layout)),) * bool(reason)
