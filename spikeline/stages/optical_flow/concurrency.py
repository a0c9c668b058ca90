"""Computes the items of a chunk concurrently, within a memory limit."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from spikeline.stages.runtime.threads import parallel_for, partition_range

MIN_CONCURRENT_COUNT = 2  # the items in progress that a stage's `scratch_per_pixel` accounts for
MAX_CONCURRENT_PIXELS = 2**21  # more items are in progress only if their frames have at most this many pixels in all


def map_readouts[Result](
    compute_item: Callable[[int], Result], readouts: Sequence[int], shape: tuple[int, int]
) -> list[Result]:
    """Return `compute_item(readout)` for each of `readouts`. `shape` is the height and width of a frame."""
    partition_count = min(len(readouts), max(MIN_CONCURRENT_COUNT, MAX_CONCURRENT_PIXELS // (shape[0] * shape[1])))
    results: dict[int, Result] = {}

    def compute_partitions(first: int, last: int) -> None:
        for start, stop in partition_range(len(readouts), partition_count)[first:last]:
            results.update((readout, compute_item(readout)) for readout in readouts[start:stop])

    if readouts:
        parallel_for(compute_partitions, partition_count)
    return [results[readout] for readout in readouts]
