"""Sets of integers stored as sorted ranges, such as the committed items of an output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain


@dataclass(frozen=True)
class RangeSet:
    """An immutable set of integers, with the operators `|`, `-` and `&`.

    Attributes:
        ranges: Ascending ranges of step 1. None is empty, and no two overlap or are adjacent.
    """

    ranges: tuple[range, ...] = ()

    @staticmethod
    def from_ranges(ranges: Iterable[range]) -> RangeSet:
        """Return the union of `ranges`, which have step 1 and may be empty, unsorted or overlapping."""
        merged: list[range] = []
        for span in sorted(filter(None, ranges), key=lambda span: span.start):
            if merged and span.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
            else:
                merged.append(span)
        return RangeSet(tuple(merged))

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __contains__(self, value: int) -> bool:
        return any(value in span for span in self.ranges)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges)

    def __reversed__(self) -> Iterator[int]:
        return chain.from_iterable(map(reversed, reversed(self.ranges)))

    def __or__(self, other: RangeSet) -> RangeSet:
        return RangeSet.from_ranges(self.ranges + other.ranges)

    def __sub__(self, other: RangeSet) -> RangeSet:
        remaining = self.ranges
        for removed in other.ranges:
            parts = (
                (range(span.start, min(span.stop, removed.start)), range(max(span.start, removed.stop), span.stop))
                for span in remaining
            )
            remaining = tuple(filter(None, chain.from_iterable(parts)))
        return RangeSet(remaining)

    def __and__(self, other: RangeSet) -> RangeSet:
        return self - (self - other)

    @property
    def bounding_range(self) -> range:
        """The smallest range that contains the set, which must not be empty."""
        return range(self.ranges[0].start, self.ranges[-1].stop)

    def get_chunk_indices(self, chunk_size: int) -> RangeSet:
        """Return the indices of the chunks of `chunk_size` integers that intersect the set."""
        return RangeSet.from_ranges(get_chunk_indices(span, chunk_size) for span in self.ranges)


def get_chunk_indices(span: range, chunk_size: int) -> range:
    """Return the indices of the chunks of `chunk_size` integers that intersect `span`."""
    return range(span.start // chunk_size, ceil_div(span.stop, chunk_size)) if span else range(0)


def ceil_div(dividend: int, divisor: int) -> int:
    """Return the quotient, rounded up."""
    return -(-dividend // divisor)
