"""Selects the recording, outputs and read-outs of an export."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from spikeline.core.range_set import RangeSet
from spikeline.core.series import find_index_slice
from spikeline.core.units import format_count
from spikeline.errors import ParameterError, StoreError, UnknownNameError, make_unknown_name_error
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.commit_record import NewerFormatError
from spikeline.storage.store.output import find_superseded_outputs
from spikeline.storage.store.output_reader import OutputReader
from spikeline.storage.store.store import Store

MAX_PANELS = 8
MAX_LISTED_NAMES = 10  # recordings or gaps in one message


class MissingOutputError(UnknownNameError):
    """A store lacks an output that an export names."""


class NothingCommittedError(StoreError):
    """None of the frames that an export selects is committed."""


def list_recordings(store: Store) -> list[str]:
    """Return the recordings of `store`, or raise `StoreError` if it has none."""
    if not (names := store.list_recordings()):
        raise StoreError(f"{store.root} holds no recordings yet")
    return names


def select_recording(store: Store, name: str | None) -> str:
    """Return the recording `name` of `store`, or its only recording if `name` is None."""
    names = list_recordings(store)
    if name is not None and name not in names:
        raise make_unknown_name_error("recording", name, names)
    if name is None and len(names) > 1:
        raise ParameterError(
            f"{store.root} holds several recordings; "
            f"choose one with {format_parameter('recording')}: {_format_list(names)}; "
            f"or export all, with {{recording}} in {format_parameter('to')}"
        )
    return name or names[0]


def open_outputs(store: Store, recording: str, names: Sequence[str] = ()) -> dict[str, OutputReader]:
    """Return the outputs of `recording` that may be shown together, by name.

    They come from the same recorded data as the outputs in `names`, or else as the newest output.
    """
    outputs = {}
    for name in store.list_outputs(recording):
        try:
            if output := store.find_output(recording, name):
                outputs[name] = output
        except NewerFormatError:
            if name in names:
                raise
    names_by_source = {outputs[name].record.source_id: name for name in names if name in outputs}
    if len(names_by_source) > 1:
        raise ParameterError(
            f"{' and '.join(names_by_source.values())} come from different recorded data, because the source of "
            f"{recording!r} changed, or was read differently, between their runs; "
            "export them separately, or compute them from one source"
        )
    if names_by_source:
        return {
            name: OutputReader(output) for name, output in outputs.items() if output.record.source_id in names_by_source
        }
    superseded = find_superseded_outputs(outputs.values())
    return {name: OutputReader(output) for name, output in outputs.items() if name not in superseded}


def select_outputs(available: dict[str, OutputReader], names: Sequence[str], directory: Location) -> list[OutputReader]:
    """Return the outputs that have `names`, in that order, of those `available` in a recording's `directory`."""
    for name in names:
        if name not in available:
            if name.endswith(".zarr"):
                raise ParameterError(f"{name!r} names no output; for an output of that store, write {name}:OUTPUT")
            raise MissingOutputError(
                f"{make_unknown_name_error('output', name, available)} "
                f"(a run with {format_parameter('save')} adds outputs to {directory})"
            )
    return [available[name] for name in names]


def get_coarsest_readouts(outputs: Sequence[OutputReader]) -> range:
    """Return the read-outs of the one of `outputs` that has the largest stride."""
    return max((output.series.readouts for output in outputs), key=lambda readouts: readouts.step)


@dataclass(frozen=True)
class FrameSelection:
    """A sequence of the read-outs that were requested and are committed."""

    requested_readouts: range
    available_indices: RangeSet  # into `requested_readouts`

    @staticmethod
    def from_outputs(requested_readouts: range, outputs: Sequence[OutputReader]) -> FrameSelection:
        """Select the `requested_readouts` that are committed in all of `outputs`."""
        available_indices = RangeSet.from_ranges([range(len(requested_readouts))])
        for output in outputs:
            index_slices = (
                find_index_slice(requested_readouts, index_range.start, index_range.stop - 1)
                for index_range in output.committed_readouts.ranges
            )
            available_indices &= RangeSet.from_ranges(
                range(index_slice.start, index_slice.stop) for index_slice in index_slices
            )
        return FrameSelection(requested_readouts, available_indices)

    def __len__(self) -> int:
        return len(self.available_indices)

    def __iter__(self) -> Iterator[int]:
        return (self.requested_readouts[index] for index in self.available_indices)

    def __getitem__(self, index: int) -> int:
        for index_range in self.available_indices.ranges:
            if index < len(index_range):
                return self.requested_readouts[index_range[index]]
            index -= len(index_range)
        raise IndexError(index)

    def sample_evenly(self, count: int) -> list[int]:
        """Return up to `count` evenly spaced read-outs."""
        count = min(count, len(self))
        return [self[(2 * index + 1) * len(self) // (2 * count)] for index in range(count)]

    def format_ranges(self, indices: RangeSet) -> str:
        """Format the read-outs at `indices` into `requested_readouts`, as in "20 to 80, 180"."""
        endpoints = (
            dict.fromkeys((self.requested_readouts[index_range[0]], self.requested_readouts[index_range[-1]]))
            for index_range in indices.ranges
        )
        return _format_list([" to ".join(map(str, pair)) for pair in endpoints])


def select_frames(
    outputs: Sequence[OutputReader], readouts: range, start: int, stop: int | None, step: int
) -> FrameSelection:
    """Select the committed frames of an export.

    Args:
        outputs: The exported outputs.
        readouts: The read-outs of all frames that the outputs can give.
        start: The first read-out.
        stop: The read-out after the last, or None for the end.
        step: Every `step`-th frame is selected.
    """
    if step < 1:
        raise ParameterError(f"{format_parameter('step')} must be 1 or more, not {step}")
    last_readout = (readouts.stop if stop is None else stop) - 1
    requested_readouts = readouts[find_index_slice(readouts, start, last_readout)][::step]
    if not requested_readouts:
        raise ParameterError(
            f"{format_parameter('start')} and {format_parameter('stop')} select no frame: "
            f"the frames are at read-outs {readouts[0]} to {readouts[-1]}"
        )
    frames = FrameSelection.from_outputs(requested_readouts, outputs)
    if not frames:
        raise NothingCommittedError(f"there is nothing to export: {describe_missing_frames(frames, outputs)}")
    return frames


def describe_missing_frames(frames: FrameSelection, outputs: Sequence[OutputReader]) -> str:
    """Return a message about unfinished `outputs` and the requested `frames` that they lack; empty if none."""
    parts = [
        f"{output.name} is unfinished "
        f"({len(output.record.committed_items):,} of {len(output.series):,} items committed)"
        for output in outputs
        if output.record.missing_items
    ]
    if missing_indices := RangeSet.from_ranges([range(len(frames.requested_readouts))]) - frames.available_indices:
        incomplete_names = ", ".join(
            output.name
            for output in outputs
            if len(FrameSelection.from_outputs(frames.requested_readouts, [output])) < len(frames.requested_readouts)
        )
        parts.append(
            f"{format_count(len(missing_indices), 'frame')} left out, not committed in {incomplete_names}: "
            f"read-outs {frames.format_ranges(missing_indices)}"
        )
    if gap_count := len(frames.available_indices.ranges[1:]):
        parts.append(f"the export jumps over {format_count(gap_count, 'gap')}")
    return "; ".join(parts)


def _format_list(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
