"""Reads `.h5` files, and MATLAB files of version 7.3."""

from __future__ import annotations

import errno
import math
import posixpath
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from spikeline.errors import InputError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.arrays.base import (
    LENGTH_KEY,
    ArrayBlock,
    ArrayHeader,
    check_array,
    get_kept_axes,
    open_buffered,
    select_array_key,
    squeeze_shape,
    wrap_read_errors,
)

MAX_DATASET_COUNT = 1000  # inspected to select a dataset
MAX_SEEKABLE_CHUNK_LENGTH = 256  # read-outs; too many reads would each decompress a longer chunk again
MAX_LINK_COUNT = 16  # soft links that are followed to resolve one key, as in HDF5
BLOSC_FILTER = 32001
BLOSC_HEADER = struct.Struct("<4xI4xI")  # the decompressed and the compressed length


@dataclass(frozen=True)
class Hdf5Array:
    """An `ArraySource` for the dataset `header.key` in a `file` of `size` bytes."""

    header: ArrayHeader
    file: Location
    size: int

    def iter_blocks(self, planes: range) -> Iterator[ArrayBlock]:
        with wrap_read_errors(self.file, "HDF5"), _open_file(self.file, self.size) as root:
            dataset = root[self.header.key]
            axes, uses_blosc = get_kept_axes(dataset.shape), BLOSC_FILTER in _get_filters(dataset)
            for slices in self.header.iter_block_slices(planes):
                slices_by_axis = dict(zip(axes, slices, strict=True))
                index = tuple(slices_by_axis.get(axis, slice(0, 1)) for axis in range(dataset.ndim))
                values = _read_blosc(dataset, index) if uses_blosc else dataset[index]
                yield tuple(span.start for span in slices), values.reshape([span.stop - span.start for span in slices])


def open_hdf5(file: Location, size: int, key: str | None) -> Hdf5Array:
    """Open the dataset `key` of an HDF5 `file` of `size` bytes, or else the only one that can hold spikes."""
    import h5py

    shapes: dict[str, tuple[int, ...]] = {}

    def record_shape(name: str, node: Any) -> bool | None:
        if isinstance(node, h5py.Dataset):
            shapes[name] = squeeze_shape(node.shape or ())
        if key is None and len(shapes) > MAX_DATASET_COUNT:
            raise InputError(
                f"{file} holds more than {MAX_DATASET_COUNT} arrays; choose one with {format_parameter('key')}"
            )
        return len(shapes) > MAX_DATASET_COUNT or None

    with wrap_read_errors(file, "HDF5"), _open_file(file, size) as root:
        key = key and key.strip("/")
        if key and isinstance(node := _resolve_key(root, key), h5py.Dataset):
            record_shape(key, node)
        else:
            root.visititems(record_shape)  # follows no link to another file
        key = select_array_key(file, shapes, key)
        dataset, display_name = root[key], f"{file} ({key})"
        check_array(display_name, shapes[key], dataset.dtype)
        _check_storage(dataset, display_name)
        chunks = (1, 1, shapes[key][2])
        if dataset.chunks:
            chunks = tuple(dataset.chunks[axis] for axis in get_kept_axes(dataset.shape))
        header = ArrayHeader(
            display_name,
            key,
            shapes[key],
            dataset.dtype,
            chunks,
            reversed_axes="MATLAB_class" in dataset.attrs,
            seekable=chunks[0] <= MAX_SEEKABLE_CHUNK_LENGTH,
            stated_length=_read_length(root, key),
        )
    return Hdf5Array(header, file, size)


def _open_file(file: Location, size: int) -> Any:
    import h5py

    try:
        return h5py.File(file.local_path or open_buffered(file, size), "r")
    except OSError as error:
        if error.errno == errno.EAGAIN or "open for write" in str(error):
            raise InputError(
                f"{file} is open for writing in another process. Wait until that process closes it; "
                "if it has crashed, run `h5clear -s` on the file"
            ) from None
        raise


def _resolve_key(root: Any, key: str) -> Any:
    """Return the object at `key`, or None. Hard and soft links are followed, and external links are not."""
    import h5py

    current, names, link_count = root, key.split("/"), 0
    while names:
        if (name := names.pop(0)) in ("", "."):
            continue
        link = current.get(name, getlink=True) if isinstance(current, h5py.Group) else None
        if isinstance(link, h5py.HardLink):
            current = current[name]
        elif isinstance(link, h5py.SoftLink) and (link_count := link_count + 1) <= MAX_LINK_COUNT:
            current, names = root if link.path.startswith("/") else current, link.path.split("/") + names
        else:
            return None
    return current


def _read_length(root: Any, key: str) -> int | None:
    import h5py

    length = _resolve_key(root, posixpath.join(posixpath.dirname(key), LENGTH_KEY))
    if not isinstance(length, h5py.Dataset) or length.size != 1 or length.dtype.kind not in "iu":
        return None
    return None if length.is_virtual or length.external else int(length[()].item())


def _get_filters(dataset: Any) -> list[int]:
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]


def _check_storage(dataset: Any, display_name: str) -> None:
    import h5py

    if dataset.is_virtual or dataset.external:
        raise InputError(f"{display_name} keeps its values in other files; copy them into one with h5repack")
    filters = _get_filters(dataset)
    unsupported = [code for code in filters if code == BLOSC_FILTER or not h5py.h5z.filter_avail(code)]
    if unsupported and filters != [BLOSC_FILTER]:
        raise InputError(
            f"{display_name} uses the HDF5 filters {filters}, which cannot be decoded here; "
            "convert it with `h5repack -f GZIP=1` where their plugins are installed"
        )


def _read_blosc(dataset: Any, index: tuple[slice, ...]) -> np.ndarray:
    """Return `dataset[index]`. h5py has no Blosc filter, so the chunks are decoded here."""
    from numcodecs import blosc

    values = np.full([span.stop - span.start for span in index], dataset.fillvalue, dataset.dtype)
    chunk_shape = dataset.chunks
    chunk_bytes = math.prod(chunk_shape) * dataset.dtype.itemsize
    grid = (range(span.start // step * step, span.stop, step) for span, step in zip(index, chunk_shape, strict=True))
    for origin in product(*grid):
        if dataset.id.get_chunk_info_by_coord(origin).byte_offset is None:
            continue
        is_unfiltered, data = dataset.id.read_direct_chunk(origin)
        if not is_unfiltered:
            if BLOSC_HEADER.unpack_from(data) != (chunk_bytes, len(data)):
                raise ValueError(f"the chunk at {origin} has an invalid Blosc header")
            data = blosc.decompress(data)
        chunk = np.frombuffer(data, dataset.dtype).reshape(chunk_shape)
        spans = list(zip(index, origin, strict=True))
        part = chunk[tuple(slice(max(0, span.start - first), span.stop - first) for span, first in spans)]
        starts = [max(0, first - span.start) for span, first in spans]
        values[tuple(slice(start, start + length) for start, length in zip(starts, part.shape, strict=True))] = part
    return values
