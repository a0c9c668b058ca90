"""The interface for arrays with three axes, which are read one block at a time."""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol

import numpy as np

from spikeline.core.units import format_bytes
from spikeline.errors import InputError, SpikelineError, make_unknown_name_error
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location

BLOCK_VALUE_COUNT = 2**21
MAX_BLOCK_BYTES = 2**27
SPIKE_KEYS = ("spk", "raw_spike")  # UHSR's and SCFlow's, both with time first
LENGTH_KEY = "length"

type Shape = tuple[int, ...]
type ArrayBlock = tuple[Shape, np.ndarray]  # the index of its first element, and its values


class NoSpikeArrayError(InputError):
    """A valid array file has no array with three axes."""


@dataclass(frozen=True)
class ArrayHeader:
    """The shape, dtype and storage properties of an array with three axes."""

    display_name: str
    key: str | None
    shape: Shape  # in storage order: the last axis is contiguous
    dtype: np.dtype[Any]
    chunk_shape: Shape  # the smallest unit that can be read
    reversed_axes: bool = False  # Fortran order: the logical axes are the reverse of `shape`
    seekable: bool = True  # a range of the first axis can be read without reading the data before it
    stated_length: int | None = None  # read-outs, if the file has a `LENGTH_KEY` beside the array

    @property
    def logical_shape(self) -> Shape:
        return self.shape[::-1] if self.reversed_axes else self.shape

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def iter_block_slices(self, planes: range) -> Iterator[tuple[slice, ...]]:
        """Yield the slices of blocks of whole chunks that cover `planes`, a range of the first axis.

        On the other two axes, each block starts at a multiple of 8, so that it packs into whole bytes.
        """
        steps = [self.chunk_shape[0], *(math.lcm(8, length) for length in self.chunk_shape[1:])]
        steps = [min(pair) for pair in zip(steps, self.shape, strict=True)]
        if (min_block_bytes := math.prod(steps) * self.dtype.itemsize) > MAX_BLOCK_BYTES:
            raise InputError(
                f"{self.display_name} cannot be read in blocks under {format_bytes(min_block_bytes)}, and the limit is "
                f"{format_bytes(MAX_BLOCK_BYTES)}; save it as (time, height, width), in shorter chunks if it has any"
            )
        for axis in (2, 1, 0):
            steps[axis] = min(self.shape[axis], steps[axis] * max(1, BLOCK_VALUE_COUNT // math.prod(steps)))
            if steps[axis] < self.shape[axis]:
                break
        for first in range(planes.start - planes.start % self.chunk_shape[0], planes.stop, steps[0]):
            for row, column in product(range(0, self.shape[1], steps[1]), range(0, self.shape[2], steps[2])):
                yield (
                    slice(max(first, planes.start), min(first + steps[0], planes.stop)),
                    slice(row, min(row + steps[1], self.shape[1])),
                    slice(column, min(column + steps[2], self.shape[2])),
                )


class ArraySource(Protocol):
    """An array with three axes, in a file or in memory."""

    @property
    def header(self) -> ArrayHeader: ...

    def iter_blocks(self, planes: range) -> Iterator[ArrayBlock]:
        """Yield the blocks that cover `planes` of the first axis, in the order of `header.iter_block_slices`."""


def iter_array_blocks(array: Any, header: ArrayHeader, planes: range) -> Iterator[ArrayBlock]:
    """Implement `ArraySource.iter_blocks` for an `array` that supports slicing."""
    return ((tuple(part.start for part in slices), array[slices]) for slices in header.iter_block_slices(planes))


def check_array(display_name: object, shape: Shape, dtype: np.dtype[Any]) -> None:
    """Raise `InputError`, naming `display_name`, unless `shape` has three non-empty axes and `dtype` is real."""
    if dtype.kind not in "biuf":
        description = (
            "pickled Python objects, which are never loaded" if dtype.hasobject else f"values of the type {dtype}"
        )
        raise InputError(f"{display_name} holds {description}; save the spikes as a plain array of 0 and 1")
    if len(shape) != 3 or min(shape) < 1:
        error = InputError if len(shape) == 3 else NoSpikeArrayError
        raise error(f"{display_name} has the shape {shape}; spikes have three axes, such as (time, height, width)")


def squeeze_shape(shape: Shape) -> Shape:
    """Return `shape` without a tensor's channel or batch axes of length 1."""
    return tuple(shape[axis] for axis in get_kept_axes(shape))


def get_kept_axes(shape: Shape) -> list[int]:
    """Return the axes that are left when the first ones of length 1 are dropped, down to three axes."""
    dropped = [axis for axis, length in enumerate(shape) if length == 1][: max(0, len(shape) - 3)]
    return [axis for axis in range(len(shape)) if axis not in dropped]


def select_array_key(file: Location, shapes: dict[str, Shape], key: str | None) -> str:
    """Return the name of the array that holds the spikes.

    Args:
        file: The file, for messages.
        shapes: The shape of each of its arrays, by name.
        key: The name that the user specified, or None to select the only array that can hold spikes.
    """
    if key is not None:
        if key not in shapes:
            raise InputError(f"{file}: {make_unknown_name_error('array', key, shapes)}")
        return key
    candidates = [name for name, shape in shapes.items() if len(shape) == 3]
    if len(preferred := [name for name in candidates if name in SPIKE_KEYS] or candidates) == 1:
        return preferred[0]
    listing = ", ".join(f"{name!r} {shapes[name]}" for name in (candidates or list(shapes))[:8]) or "nothing"
    if candidates:
        raise InputError(
            f"{file} holds several arrays that could be spikes: {listing}. Choose one with {format_parameter('key')}"
        )
    raise NoSpikeArrayError(f"{file} holds no array with the three axes of spikes, but {listing}")


@contextlib.contextmanager
def wrap_read_errors(file: Location, format_name: str) -> Iterator[None]:
    """Convert a library's exception while reading `file`, of the format `format_name`, to an `InputError`."""
    try:
        yield
    except SpikelineError:
        raise
    except Exception as error:  # zipfile, its codecs, NumPy and HDF5 each raise many types for a damaged file
        cause = str(error).partition("\n")[0][:160] or type(error).__name__
        raise InputError(f"{file} is damaged, or is not a valid {format_name} file: {cause}") from None


class _LocationReader(io.RawIOBase):
    """A file object for libraries, with the retries and errors of `Location`, and no large read-ahead."""

    def __init__(self, file: Location, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("an offset in it is negative")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if count := max(0, min(len(buffer), self._size - self._position)):
            buffer[:count] = self._file.read_range(self._position, self._position + count).data
        self._position += count
        return count


def open_buffered(file: Location, size: int) -> io.BufferedReader:
    """Open `file`, which has `size` bytes, as a seekable binary file object."""
    return io.BufferedReader(_LocationReader(file, size), 2**17 if file.local_path else 2**20)
