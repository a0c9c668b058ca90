"""Running means of scores."""

from __future__ import annotations

from collections import Counter
from typing import Any


class RunningMeans:
    """The mean of each named score over the items added so far."""

    def __init__(self) -> None:
        self.item_count = 0
        self._sums: Counter[str] = Counter()

    def add_scores(self, **scores: Any) -> None:
        """Add the `scores` of one item, which are numbers or arrays."""
        self.item_count += 1
        self._sums.update(scores)

    def merge(self, other: RunningMeans) -> None:
        """Add all items of `other`."""
        self.item_count += other.item_count
        self._sums.update(other._sums)

    def get_means(self) -> dict[str, float]:
        return {name: total / self.item_count for name, total in self._sums.items()}
