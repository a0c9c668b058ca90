"""Reads an output's items by read-out, and converts stored codes to values."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from spikeline.core.range_set import RangeSet
from spikeline.core.series import Series
from spikeline.core.tracks import update_speeds
from spikeline.storage.store.output import Output


class UnfinishedWarning(UserWarning):
    """An output shows only the part that is committed."""


def get_value_dtype(series: Series) -> np.dtype:
    """Return the dtype of the values of `series`: float32 for 16-bit kinds, and otherwise the stored dtype."""
    return np.dtype(np.float32 if "16" in series.kind.dtype else series.kind.dtype)


def unpack_bits(series: Series, stored: np.ndarray) -> np.ndarray:
    """Unpack `stored` spikes from (..., byte) to (..., series.width), uint8. Other kinds are returned unchanged."""
    return np.unpackbits(stored, axis=-1, count=series.width, bitorder="little") if series.kind.packed else stored


def dequantize_values(series: Series, codes: np.ndarray) -> np.ndarray:
    """Convert unpacked `codes` of any shape to the units of `series.kind`, with `get_value_dtype(series)`."""
    values = codes.astype(get_value_dtype(series))
    return values / series.kind.full_scale if series.kind.full_scale else values


class OutputReader:
    """Reads single items of `output`, and caches two chunks. An item covers the read-outs up to the next item's."""

    def __init__(self, output: Output) -> None:
        self.name, self.record, self.series = output.directory.name, output.record, output.record.series
        self.output = output
        array, record = output.array, output.record

        @lru_cache(2)
        def read_chunk(chunk_index: int) -> np.ndarray:
            """Return the chunk's items up to the last committed one."""
            items = range(chunk_index * record.items_per_chunk, (chunk_index + 1) * record.items_per_chunk)
            committed_items = RangeSet.from_ranges([items]) & record.committed_items
            return array.read(range(items.start, committed_items.bounding_range.stop))

        self._read_chunk = read_chunk

    @property
    def committed_readouts(self) -> RangeSet:
        """The read-outs that the committed items cover."""
        first, stride = self.series.readouts.start, self.series.readouts.step
        return RangeSet.from_ranges(
            range(first + items.start * stride, first + items.stop * stride)
            for items in self.record.committed_items.ranges
        )

    def read_codes(self, readout: int) -> np.ndarray:
        """Return the item at `readout`, one of `committed_readouts`: `series.value_shape`, in the stored dtype."""
        chunk_index, offset = divmod(
            (readout - self.series.readouts.start) // self.series.readouts.step, self.record.items_per_chunk
        )
        return unpack_bits(self.series, self._read_chunk(chunk_index)[offset])

    def read_values(self, readout: int) -> np.ndarray:
        """Return the item at `readout`, with shape `series.value_shape`, in the units of its kind."""
        return dequantize_values(self.series, self.read_codes(readout))

    def read_table_rows(self, readout: int, rate: float | None = None) -> np.ndarray:
        """Return the rows in use at `readout`: float64, (row, column). A `rate` in Hz replaces that of the output."""
        rows = self.read_codes(readout)
        return update_speeds(self.series.kind, rows[~np.isnan(rows).all(axis=1)], rate or self.record.rate)
