"""Reads `.mat` files: versions 5 to 7 as in MathWorks' "MAT-File Format", and version 7.3, which is HDF5."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spikeline.errors import InputError
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.arrays.base import (
    ArrayBlock,
    ArrayHeader,
    ArraySource,
    check_array,
    select_array_key,
    squeeze_shape,
    wrap_read_errors,
)
from spikeline.storage.readers.arrays.hdf5 import open_hdf5
from spikeline.storage.readers.arrays.numpy_files import MAX_ARRAY_COUNT, iter_file_blocks

FILE_HEADER_BYTES = 128
BYTE_ORDERS = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}  # by the last four bytes of the file header
HDF5_VERSIONS = (b"\x00\x02IM", b"\x02\x00MI")
HDF5_SIGNATURE = b"\x89HDF"
MATRIX_TYPE, COMPRESSED_TYPE = 14, 15  # of an element
DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
NUMERIC_CLASSES = range(6, 16)  # a logical array has the class uint8
COMPLEX_FLAG = 0x800
MAX_FIELD_BYTES = 4096  # of a variable's name or shape
BLOCK_BYTES = 2**16


@dataclass(frozen=True)
class MatElement:
    """A variable's bytes in the file."""

    file: Location
    span: range
    compressed: bool


class ElementReader:
    """Reads an element, decompressing it if needed. A compressed element can only be read in ascending order."""

    def __init__(self, element: MatElement) -> None:
        self._element = element
        self._blocks = iter(range(0, len(element.span), BLOCK_BYTES))
        self._decompressor = zlib.decompressobj()
        self._position = 0

    def read(self, start: int, count: int) -> np.ndarray:
        """Return exactly `count` bytes from position `start`, as uint8."""
        file, span = self._element.file, self._element.span
        if not self._element.compressed:
            if start + count > len(span):
                raise ValueError("a variable is truncated")
            return file.read_range(span.start + start, span.start + start + count)
        while self._position < start:
            self._decompress_exactly(min(BLOCK_BYTES, start - self._position))
        return np.frombuffer(self._decompress_exactly(count), np.uint8)

    def verify_checksum(self) -> None:
        """Read a compressed element to its end, where zlib compares its checksum."""
        if self._element.compressed and len(self._decompress(8)) == 8:
            raise ValueError("a variable is longer than its shape")

    def _decompress_exactly(self, count: int) -> bytes:
        if len(data := self._decompress(count)) < count:
            raise ValueError("a variable is truncated")
        return data

    def _decompress(self, count: int) -> bytes:
        parts, stop = [], self._position + count
        while self._position < stop and not self._decompressor.eof:
            parts.append(self._decompressor.decompress(self._decompressor.unconsumed_tail, stop - self._position))
            if not parts[-1] and not self._decompressor.eof:
                if (first := next(self._blocks, None)) is None:
                    raise ValueError("a variable is truncated")
                span = self._element.span[first : first + BLOCK_BYTES]
                block = self._element.file.read_range(span.start, span.stop)
                parts.append(self._decompressor.decompress(block.data, stop - self._position))
            self._position += len(parts[-1])
        return b"".join(parts)


@dataclass(frozen=True)
class MatVariable:
    """An `ArraySource` for a numeric variable of a version 5 file."""

    header: ArrayHeader
    element: MatElement
    offset: int  # of the values in the element

    def iter_blocks(self, planes: range) -> Iterator[ArrayBlock]:
        with wrap_read_errors(self.element.file, "MATLAB"):
            reader = ElementReader(self.element)
            yield from iter_file_blocks(self.header, self.offset, planes, reader.read)
            if planes.stop == self.header.shape[0]:
                reader.verify_checksum()


def open_mat(file: Location, size: int, key: str | None) -> ArraySource:
    """Open the variable `key` of a MATLAB file of `size` bytes, or else the one that can hold spikes."""
    head = file.read_range(0, min(size, FILE_HEADER_BYTES)).tobytes()
    version = head[FILE_HEADER_BYTES - 4 :]
    if version in HDF5_VERSIONS or head.startswith((HDF5_SIGNATURE, b"MATLAB 7.3")):
        return open_hdf5(file, size, key)
    if version not in BYTE_ORDERS:
        raise InputError(f"{file} is not a MATLAB file of version 5 to 7.3")
    with wrap_read_errors(file, "MATLAB"):
        variables = {
            str(variable.header.key): variable for variable in _read_variables(file, size, BYTE_ORDERS[version])
        }
    variable = variables[
        select_array_key(file, {name: variable.header.logical_shape for name, variable in variables.items()}, key)
    ]
    check_array(variable.header.display_name, variable.header.logical_shape, variable.header.dtype)
    return variable


def _read_variables(file: Location, size: int, byte_order: str) -> Iterator[MatVariable]:
    position = FILE_HEADER_BYTES
    for _ in range(MAX_ARRAY_COUNT):
        if position + 8 > size:
            return
        element_type, length = struct.unpack(f"{byte_order}II", file.read_range(position, position + 8).data)
        stop = position + 8 + length
        if element_type not in (MATRIX_TYPE, COMPRESSED_TYPE) or stop > size:
            raise ValueError(f"the variable at byte {position} is truncated or invalid")
        compressed = element_type == COMPRESSED_TYPE  # its content is a matrix element, with that element's tag
        if variable := _read_variable(MatElement(file, range(position + 8 * compressed, stop), compressed), byte_order):
            yield variable
        position = stop
    if position < size:
        raise InputError(f"{file} holds more than {MAX_ARRAY_COUNT} variables; save the spikes in a file of their own")


def _read_variable(element: MatElement, byte_order: str) -> MatVariable | None:
    """Parse the variable in `element`, or return None if it is not a real, dense, numeric array."""
    reader, position = ElementReader(element), 8

    def read_tag() -> tuple[int, int]:
        nonlocal position
        (word,) = struct.unpack(f"{byte_order}I", reader.read(position, 4).data)
        if word >> 16:  # up to four bytes of data share eight bytes with their tag
            position += 4
            return word & 0xFFFF, word >> 16
        (length,) = struct.unpack(f"{byte_order}I", reader.read(position + 4, 4).data)
        position += 8
        return word, length

    def read_field() -> bytes:
        nonlocal position
        if (length := read_tag()[1]) > MAX_FIELD_BYTES:
            raise ValueError(f"a variable has a name or shape of {length} bytes")
        data = reader.read(position, length).tobytes()
        position += length + -(position + length) % 8
        return data

    (flags,) = struct.unpack_from(f"{byte_order}I", read_field())
    if flags & 0xFF not in NUMERIC_CLASSES or flags & COMPLEX_FLAG:
        return None
    dimensions = np.frombuffer(read_field(), f"{byte_order}i4").tolist()
    name, shape = read_field().decode("ascii"), squeeze_shape(tuple(dimensions))[::-1]
    data_type, length = read_tag()
    dtype, display_name = np.dtype(byte_order + DTYPES[data_type]), f"{element.file} ({name})"
    header = ArrayHeader(
        display_name, name, shape, dtype, (1, 1, *shape[-1:]), reversed_axes=True, seekable=not element.compressed
    )
    if header.byte_count != length:
        raise ValueError(f"{name} has the shape {header.logical_shape}, but {length} bytes")
    return MatVariable(header, element, position)
