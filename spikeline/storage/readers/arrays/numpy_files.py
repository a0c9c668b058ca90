"""Reads `.npy` and `.npz` files. Only their headers are parsed, so nothing is ever unpickled."""

from __future__ import annotations

import io
import math
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
from numpy.lib import format as npy

from spikeline.core.units import format_bytes, format_count
from spikeline.errors import InputError, ParameterError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.arrays.base import (
    LENGTH_KEY,
    ArrayBlock,
    ArrayHeader,
    check_array,
    open_buffered,
    select_array_key,
    squeeze_shape,
    wrap_read_errors,
)

MAX_ARRAY_COUNT = 256  # inspected to select an array
MAX_HEADER_BYTES = 10_000  # as in NumPy
ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of a member's name and extra field


@dataclass(frozen=True)
class NumpyArray:
    """An `ArraySource` for a `.npy` file, or for one member of a `.npz` file."""

    header: ArrayHeader
    file: Location
    size: int  # of the file
    offset: int  # of the values: in the member if there is one, or else in the file
    member: str | None = None  # the name of the archive member, if it is compressed

    def iter_blocks(self, planes: range) -> Iterator[ArrayBlock]:
        if not self.member:
            yield from iter_file_blocks(
                self.header, self.offset, planes, lambda start, count: self.file.read_range(start, start + count)
            )
            return
        with wrap_read_errors(self.file, ".npz"), _open_archive(self.file, self.size).open(self.member) as member:

            def read_member(start: int, count: int) -> np.ndarray:
                member.seek(start)
                return np.frombuffer(member.read(count), np.uint8)

            yield from iter_file_blocks(self.header, self.offset, planes, read_member)


def iter_file_blocks(
    header: ArrayHeader, offset: int, planes: range, read: Callable[[int, int], np.ndarray]
) -> Iterator[ArrayBlock]:
    """Yield the blocks of a contiguous array in a file.

    Args:
        header: The array's header.
        offset: The byte offset of its first value.
        planes: The range of its first axis to read.
        read: Takes a byte offset and a byte count, and returns those bytes as uint8.
    """
    (_, rows, columns), dtype = header.shape, header.dtype
    for slices in header.iter_block_slices(planes):
        shape = [span.stop - span.start for span in slices]
        start = offset + (slices[0].start * rows + slices[1].start) * columns * dtype.itemsize
        data = read(start, math.prod(shape) * dtype.itemsize)
        yield tuple(span.start for span in slices), data.view(dtype).reshape(shape)


def open_npy(file: Location, size: int, key: str | None) -> NumpyArray:
    """Open a `.npy` `file` of `size` bytes. `key` must be None."""
    if key is not None:
        raise ParameterError(f"{format_parameter('key')} does not apply to {file}, which holds one array; leave it out")
    with wrap_read_errors(file, ".npy"):
        header, offset = _read_header(open_buffered(file, size), str(file), None)
    _check_size(header, size - offset)
    return NumpyArray(header, file, size, offset)


def open_npz(file: Location, size: int, key: str | None) -> NumpyArray:
    """Open the array `key` of a `.npz` `file` of `size` bytes, or else the only one that can hold spikes."""
    with wrap_read_errors(file, ".npz"), _open_archive(file, size) as archive:
        members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
        members = {name: members[name] for name in (key, LENGTH_KEY) if name in members} if key in members else members
        if len(members) > MAX_ARRAY_COUNT:
            raise InputError(
                f"{file} holds more than {MAX_ARRAY_COUNT} arrays; choose one with {format_parameter('key')}"
            )
        headers = {}
        for name, member in members.items():
            # zipfile does not bound the memory that the other methods use.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"{file} is compressed by another method than NumPy's; unzip it")
            with archive.open(member) as member_file:
                headers[name] = _read_header(member_file, f"{file} ({name})", name)
        key = select_array_key(file, {name: header.logical_shape for name, (header, _) in headers.items()}, key)
        (header, offset), member = headers[key], members[key]
        _check_size(header, member.file_size - offset)
        if LENGTH_KEY in headers:
            header = replace(header, stated_length=_read_integer(archive, members[LENGTH_KEY], *headers[LENGTH_KEY]))
        if member.compress_type == zipfile.ZIP_DEFLATED:
            return NumpyArray(replace(header, seekable=False), file, size, offset, member.filename)
        start = member.header_offset + ZIP_HEADER.size
        start += sum(ZIP_HEADER.unpack(file.read_range(member.header_offset, start).data))
        return NumpyArray(header, file, size, start + offset)


def _open_archive(file: Location, size: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(open_buffered(file, size))


def _read_integer(archive: zipfile.ZipFile, member: zipfile.ZipInfo, header: ArrayHeader, offset: int) -> int | None:
    if header.dtype.kind not in "iu" or math.prod(header.shape) != 1:
        return None
    with archive.open(member) as member_file:
        return int(np.frombuffer(member_file.read(offset + header.byte_count), header.dtype, 1, offset)[0])


def _read_header(file: IO[bytes], display_name: str, key: str | None) -> tuple[ArrayHeader, int]:
    """Return the array's header, and the byte offset of its values."""
    buffer = io.BytesIO(file.read(MAX_HEADER_BYTES))  # NumPy would read any length that the header states
    read_header = npy.read_array_header_1_0 if npy.read_magic(buffer) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(buffer)
    shape = squeeze_shape(shape)[:: -1 if is_fortran_order else 1]
    header = ArrayHeader(display_name, key, shape, dtype, (1, 1, *shape[-1:]), reversed_axes=is_fortran_order)
    return header, buffer.tell()


def _check_size(header: ArrayHeader, available_bytes: int) -> None:
    check_array(header.display_name, header.logical_shape, header.dtype)
    if available_bytes > header.byte_count:
        raise InputError(
            f"{header.display_name} has {format_count(available_bytes - header.byte_count, 'byte')} "
            f"more than its shape {header.logical_shape} needs: it is damaged, or several arrays were saved into it"
        )
    if available_bytes < header.byte_count:
        raise InputError(
            f"{header.display_name} is truncated: its shape {header.logical_shape} "
            f"needs {format_bytes(header.byte_count)}, "
            f"and {format_count(header.byte_count - available_bytes, 'byte')} of that are missing"
        )
