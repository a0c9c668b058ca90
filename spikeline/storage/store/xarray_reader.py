"""`open_run`: the outputs in a store as lazy, Dask-backed xarray arrays."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import xarray as xr

from spikeline.core.hashing import hash_json
from spikeline.core.tracks import update_speeds
from spikeline.errors import SpikelineError, StoreError, make_unknown_name_error
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.chunked_array import ChunkedArray
from spikeline.storage.store.commit_record import read_record
from spikeline.storage.store.lazy_array import build_lazy_array
from spikeline.storage.store.output import find_superseded_outputs
from spikeline.storage.store.output_reader import UnfinishedWarning
from spikeline.storage.store.store import Store, list_groups


class SupersededWarning(UserWarning):
    """An output was computed before its source changed, and newer outputs of that recording after."""


class GroupMapping[T](Mapping[str, T]):
    """The Zarr groups in a directory, by name. Nothing is cached, so the mapping follows a run that is writing."""

    def __init__(
        self,
        category: str,
        directory: Location,
        open_group: Callable[[str], T],
        is_member: Callable[[str], bool] = lambda name: True,
    ) -> None:
        self._is_member = is_member
        self._category, self._directory, self._open_group = category, directory, open_group

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise make_unknown_name_error(self._category, str(name), self)
        return self._open_group(name)

    def __contains__(self, name: object) -> bool:
        is_valid_name = isinstance(name, str) and name[:1] not in ("", ".") and "/" not in name
        exists = is_valid_name and (self._directory / str(name) / "zarr.json").stat() is not None
        return exists and self._is_member(str(name))

    def __iter__(self) -> Iterator[str]:
        return filter(self._is_member, list_groups(self._directory))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<spikeline {self._category}s: {', '.join(self)}>"


def open_run(store: str | os.PathLike[str]) -> Mapping[str, Mapping[str, xr.DataArray]]:
    """Open a store for reading.

    An unfinished output gives its committed items, with an `UnfinishedWarning`.

    Args:
        store: The path or URL of the store.

    Returns:
        The recordings by name, each with its outputs by name. An output is a lazy array whose first dimension is
        `readout`, in the units that its attribute `units` names.

    Raises:
        StoreError: `store` does not exist, or is not a spikeline store.
    """
    opened_store = Store.open(Location.from_path(store))
    return GroupMapping("recording", opened_store.root, partial(_open_recording_group, opened_store))


def _open_recording_group(store: Store, recording: str) -> GroupMapping[xr.DataArray]:
    open_output, is_output = partial(_open_output, store, recording), partial(_is_output, store, recording)
    return GroupMapping("output", store.root / recording, open_output, is_output)


def _is_output(store: Store, recording: str, name: str) -> bool:
    """A user's own Zarr group is no output. An unreadable output is one, so that opening it gives the error."""
    try:
        return store.find_output(recording, name) is not None
    except StoreError:
        return True


def _open_output(store: Store, recording: str, name: str) -> xr.DataArray:
    output = store.find_output(recording, name)
    if not output:
        raise StoreError(f"{store.root / recording / name} was removed while it was being opened")
    record = output.record
    is_superseded = False
    with contextlib.suppress(SpikelineError):  # a web server may be unable to list the other outputs
        is_superseded = name in find_superseded_outputs(store.open_intact_outputs(recording).values())
    if is_superseded:
        message = f"{output.directory} comes from other recorded data than the newer outputs of {recording!r}"
        warnings.warn(message, SupersededWarning, stacklevel=3)
    if not record.is_finished:
        counts = f"{len(record.committed_items)}" + f" of {len(record.series)}" * (not record.is_growing)
        message = f"{output.directory} is unfinished: showing the {counts} committed items"
        warnings.warn(message, UnfinishedWarning, stacklevel=3)
    array = build_lazy_array(
        record.series,
        record.rate,
        record.items_per_chunk,
        partial(_read_items, output.array, record.rate),
        items=record.committed_items,
        token=hash_json([str(output.directory), record.output_id, record.fingerprint, record.rate]),
    )
    return array.rename(name).assign_attrs(
        fingerprint=record.fingerprint, complete=int(record.is_finished), superseded=int(is_superseded)
    )


def _read_items(array: ChunkedArray, rate: float | None, items: range) -> np.ndarray:
    try:
        return update_speeds(array.series.kind, array.read(items), rate)
    finally:  # the chunks of a replaced output fail their tag check, but this message names the cause
        record = read_record(array.directory.parent)
        if not record or record.output_id != array.output_id:
            raise StoreError(f"{array.directory.parent} was replaced after it was opened; open it again")
