"""Wraps a function that reads items in a Dask-backed `xarray.DataArray`, without allocating anything per item."""

from __future__ import annotations

import math
import os
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import dask.array as da
import dask.threaded
import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import xarray as xr
from dask.array.core import getter_nofancy
from dask.blockwise import blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArrayBlockwiseDep
from xarray.backends import BackendArray
from xarray.core import indexing

from spikeline.core.range_set import RangeSet, ceil_div
from spikeline.core.series import Series
from spikeline.storage.store.output_reader import dequantize_values, get_value_dtype, unpack_bits

# A Dask block is one chunk, or several once there would be more blocks than this, because Dask's memory and
# scheduling time grow with the number of blocks.
TARGET_BLOCK_COUNT = 1024
MAX_BLOCK_BYTES = 2**27  # Dask's default block size

type ItemReader = Callable[[range], np.ndarray]


def _reset_dask_thread_pools() -> None:
    # A forked process inherits Dask's pools but not their threads, so its first computation would never finish.
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    dask.threaded.pools_lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_dask_thread_pools)


def build_lazy_array(
    series: Series,
    rate: float | None,
    items_per_chunk: int,
    read_items: ItemReader,
    *,
    items: RangeSet | None = None,
    token: str | None = None,
) -> xr.DataArray:
    """Return the items of `series` as a lazy array, unpacked and in the units of their kind.

    Args:
        series: The kind, read-outs and frame size of the items.
        rate: Read-outs per second. If it is given, the array has the coordinate `time`, in seconds.
        items_per_chunk: The number of items that `read_items` reads efficiently at once.
        read_items: A picklable, thread-safe function. It takes a non-empty range of item indices with step 1, and
            returns shape (item, *series.item_shape) with dtype `series.kind.dtype`, so spikes are packed.
        items: The indices of the items to include; all by default. If they have gaps, the coordinate `readout`
            takes 8 bytes per item.
        token: Identifies the values, so that Dask can share tasks between arrays. Random by default.

    Returns:
        Shape (item, *series.value_shape), with the dimensions `series.dimensions` and the attributes `kind` and
        `units`. The dtype is float32 for images, flow and saliency, and the stored dtype otherwise.
    """
    values = _ValueArray(series, range(len(series)), items_per_chunk, read_items, token or secrets.token_hex(16))
    item_ranges = (range(len(series)),) if items is None else items.ranges or (range(0),)
    slices = [slice(item_range.start, item_range.stop) for item_range in item_ranges]
    first_index, *other_indexes = (pd.RangeIndex.from_range(series.readouts[key]) for key in slices)
    readouts = first_index.append(other_indexes) if other_indexes else first_index
    coordinates: dict[str, Any] = {"readout": readouts, **series.pixel_coordinates}
    if rate:
        # Not a Dask array, on which `.item()` and `where(..., drop=True)` would fail.
        times = indexing.LazilyIndexedArray(_TimeArray(readouts, rate))
        coordinates["time"] = xr.Variable("readout", times, {"units": "s"})
    if series.kind.components:
        coordinates[series.dimensions[-1]] = list(series.kind.components)
    parts = [_SliceableDaskArray.from_values(values.select_items(key)) for key in slices]
    array = xr.DataArray(da.concatenate(parts) if other_indexes else parts[0], coordinates, series.dimensions)
    array.name = series.kind.name
    return array.assign_attrs(kind=series.kind.name, units=series.kind.units)


class _TimeArray(BackendArray):
    """The times of `readouts` in seconds, computed on access."""

    def __init__(self, readouts: pd.Index, rate: float) -> None:
        self._readouts, self._rate = readouts, rate
        self.shape, self.dtype = (len(readouts),), np.dtype(np.float64)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._compute_times)

    def _compute_times(self, key: tuple[Any, ...]) -> np.ndarray:
        return np.asarray(np.asarray(self._readouts[key[0]]) / self._rate)


@dataclass(frozen=True)
class _ValueArray:
    """Consecutive `items` of a series, with the interface that `dask.array.from_array` needs."""

    series: Series
    items: range
    items_per_chunk: int
    read_items: ItemReader
    token: str

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.items), *self.series.value_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return get_value_dtype(self.series)

    def select_items(self, key: slice) -> _ValueArray:
        return replace(self, items=self.items[key])

    def compute_block_lengths(self) -> tuple[int, ...]:
        """Return the number of items in each Dask block. Blocks end at chunk boundaries."""
        chunk_bytes = self.items_per_chunk * math.prod(self.series.value_shape) * self.dtype.itemsize
        chunks_per_block = ceil_div(len(self.items), self.items_per_chunk * TARGET_BLOCK_COUNT)
        block_length = self.items_per_chunk * max(1, min(chunks_per_block, MAX_BLOCK_BYTES // chunk_bytes))
        first_length = min(len(self.items), block_length - self.items.start % block_length)
        full_count, last_length = divmod(len(self.items) - first_length, block_length)
        return (first_length,) + (block_length,) * full_count + ((last_length,) if last_length else ())

    def __getitem__(self, key: tuple[Any, ...]) -> np.ndarray:
        items = self.items[key[0]]
        if isinstance(items, int):
            return self.select_items(slice(key[0], None))[(slice(1), *key[1:])][0]
        frame_key = (slice(None), *key[1:])
        if not items:
            return np.empty((0, *self.shape[1:]), self.dtype)[frame_key]
        first, last = sorted((items[0], items[-1]))
        stored = self.read_items(range(first, last + 1))[:: items.step]
        return dequantize_values(self.series, unpack_bits(self.series, stored)[frame_key])


class _LazyBlockSlices(ArrayBlockwiseDep):
    """The slices of an array's blocks. Their offsets are computed only when Dask builds the tasks."""

    def __init__(self, chunks: tuple[tuple[int, ...], ...], token: str) -> None:
        """`token` identifies `chunks`, so that Dask does not hash them."""
        super().__init__(chunks)
        self._token = token

    def __dask_tokenize__(self) -> str:
        return self._token

    def __getitem__(self, block_index: tuple[int, ...]) -> tuple[slice, ...]:
        return tuple(slice(*starts[index : index + 2]) for index, starts in zip(block_index, self._starts, strict=True))

    @cached_property
    def _starts(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(accumulate(lengths, initial=0)) for lengths in self.chunks)


class _SliceableDaskArray(da.Array):
    """A Dask array that builds a new graph for a selection of consecutive items.

    Dask's own slicing keeps the graph of the whole array and reads whole blocks, so one frame of a long recording
    would cost time and memory in proportion to the length.
    """

    _values: _ValueArray
    _original_name: str

    @staticmethod
    def from_values(values: _ValueArray) -> _SliceableDaskArray:
        """Return the equivalent of `dask.array.from_array`, which would compute the offset of every block."""
        name, axes = f"spikeline-{values.token}-{values.items.start}-{values.items.stop}", tuple(range(values.ndim))
        chunks = (values.compute_block_lengths(), *((length,) for length in values.series.value_shape))
        slices = _LazyBlockSlices(chunks, f"{name}-{values.items_per_chunk}")
        layer = blockwise(getter_nofancy, name, axes, values, None, slices, axes, numblocks={}, _data_producer=True)
        graph = HighLevelGraph.from_collections(name, layer)
        array = _SliceableDaskArray(graph, name, chunks, meta=np.empty((0,) * values.ndim, values.dtype))
        array._values, array._original_name = values, name
        return array

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.chunks))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        item_key, *frame_key = (key or (slice(None),)) if isinstance(key, tuple) else (key,)
        if self.name != self._original_name:  # an assignment has changed the values
            return super().__getitem__(key)
        if isinstance(item_key, int | np.integer):
            index = range(len(self))[item_key]
            selection, item_key = slice(index, index + 1), 0
        elif isinstance(item_key, slice) and item_key.step in (None, 1):
            selection, item_key = item_key, slice(None)
        else:
            return super().__getitem__(key)
        return da.Array.__getitem__(self.from_values(self._values.select_items(selection)), (item_key, *frame_key))
