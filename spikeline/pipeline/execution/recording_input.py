"""Reads the part of a recording that a task needs, and computes its checksums."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from spikeline.core.frame_layout import RawFrames
from spikeline.pipeline.planning.tasks import RecordingWindows, Task
from spikeline.stages.data.spikes import Spikes
from spikeline.stages.strided_invocation import Windows
from spikeline.storage.readers.base import Recording
from spikeline.storage.store.source_checksums import SourceChecksum, compute_source_checksum


def read_frames(recording: Recording, readouts: range, windows: RecordingWindows | None) -> RawFrames | Windows:
    """Read the shortest of the `windows` that determine the items, or all `readouts` if those would overlap."""
    if not windows:
        return recording.read(readouts)
    slices: list[RawFrames] = []
    contexts = windows.candidate_contexts
    while len(slices) < len(windows.readouts):
        if sum(contexts[0]) >= windows.readouts.step:
            return recording.read(readouts)
        center = windows.readouts[len(slices)]
        frames = recording.read(windows.get_readouts(center, contexts[0]))
        if len(contexts) == 1 or _contains_all_intervals(frames, windows.get_readouts(center, windows.core_context)):
            slices.append(frames)
        else:
            del contexts[0]  # the next items are probably as dark
    return Windows(windows.readouts, tuple(slices))


def compute_checksums(task: Task, frames: RawFrames | Windows) -> Iterator[SourceChecksum]:
    """Yield the checksum of each of the task's `checksum_ranges`, from the result of `read_frames`."""
    parts = iter(frames.slices if isinstance(frames, Windows) else [frames])
    part = next(parts)
    for readouts in task.checksum_ranges:
        while readouts.start not in part.readouts or readouts[-1] not in part.readouts:
            part = next(parts)
        yield compute_source_checksum(part, readouts)


def _contains_all_intervals(frames: RawFrames, core: range) -> bool:
    """Return whether every pixel of `frames` has a spike before the read-outs `core`, and one after them."""
    start = frames.readouts.start
    before, after = (
        np.bitwise_or.reduce(side) for side in (frames.data[: core.start - start], frames.data[core.stop - start :])
    )
    return bool(Spikes.of(RawFrames(range(1), (before & after)[None], frames.layout)).numpy().all())
