"""The sizes of an output's Zarr chunks, parts and shards."""

from __future__ import annotations

from dataclasses import replace

from spikeline.core.range_set import ceil_div
from spikeline.core.series import SPIKES, Series
from spikeline.storage.store.commit_record import CommitRecord

ZARR_CHUNK_BYTES = 4e6  # before compression
# Spikes compress along time, so a chunk of large frames has this many read-outs, up to that many bytes.
MIN_SPIKE_CHUNK_READOUTS, MAX_SPIKE_CHUNK_BYTES = 160, 64e6
MAX_UNMERGED_PARTS = 4096  # an output with no more parts than this is not merged, which saves a copy of its data
SHARD_READOUTS = 40_960  # at least, in a merged shard; an hour at 40 kHz then has 3,516 shards
MAX_SHARD_COUNT = 9000  # in an output whose length is known when merging starts


def choose_part_layout(series: Series, task_readout_count: int) -> tuple[int, int]:
    """Return the items in a Zarr chunk and the chunks in a part.

    A part holds the items of one task, so that no file has two writers.
    """
    item_count, chunk_bytes = task_readout_count // series.readouts.step, ZARR_CHUNK_BYTES
    if series.kind == SPIKES:
        chunk_bytes = max(chunk_bytes, min(MIN_SPIKE_CHUNK_READOUTS * series.item_bytes, MAX_SPIKE_CHUNK_BYTES))
    limit = max(1, min(item_count, int(chunk_bytes // series.item_bytes)))
    items_per_chunk = min(next(count for count in range(limit, 0, -1) if item_count % count == 0), len(series))
    return items_per_chunk, ceil_div(min(item_count, len(series)), items_per_chunk)


def enable_merging(record: CommitRecord) -> CommitRecord:
    """Return `record` with several parts in a shard, if the output would have too many files."""
    part_count = ceil_div(len(record.series), record.items_per_part)
    if record.format == 1 or record.parts_per_shard > 1 or part_count <= MAX_UNMERGED_PARTS:
        return record
    parts_per_shard = ceil_div(SHARD_READOUTS, record.items_per_part * record.series.readouts.step)
    return replace(record, parts_per_shard=max(parts_per_shard, ceil_div(part_count, MAX_SHARD_COUNT)))
