"""The split of a dataset into training and validation items."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence

from spikeline.errors import InputError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location

VALIDATION_FRACTION = 0.1  # taken from the end of the data
VALIDATION_SEED = 2**40  # greater than any seed that a config accepts


def split_train_validation[T](items: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    """Return the training and validation parts of `items`. Each has at least one item."""
    if len(items) < 2:
        raise InputError(
            f"{format_parameter('data')} holds one item, so none can be held out; "
            f"add more, or give {format_parameter('validation')}"
        )
    validation_count = max(1, round(len(items) * VALIDATION_FRACTION))
    return items[:-validation_count], items[-validation_count:]


def load_splits[T](
    find_items: Callable[[Location], Sequence[T]], data: Location, validation: Location | None, *, shuffle: bool = False
) -> tuple[Sequence[T], Sequence[T]]:
    """Return the training items and the validation items.

    Args:
        find_items: Lists the items at a location.
        data: The training data.
        validation: The validation data, or None to hold out part of `data`.
        shuffle: Whether to shuffle `data` before it is split. The order is the same in every run.
    """
    items = find_items(data)
    if validation:
        return items, find_items(validation)
    if shuffle:
        random.Random(0).shuffle(items := list(items))
    return split_train_validation(items)
