"""Merges the parts of outputs into shards in the background. Each shard has one merge at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial

from spikeline.core.range_set import RangeSet
from spikeline.errors import SpikelineError, StoreError
from spikeline.storage.store.chunked_array import ChunkedArray
from spikeline.storage.store.output import Output, is_replaced

THREAD_COUNT = 2
MAX_ATTEMPTS = 4  # of one merge, whose worker may die
MAX_BACKLOG_PARTS = 4096  # of one output, in complete shards; beyond that, a commit waits for merges
MAX_PREPARING_MERGES = 16  # at a time, of an output that gets no commit; Ctrl-C must wait for those on workers
MAX_GROWING_MERGES = 1  # at a time, of a followed output, so that a backlog leaves bandwidth for the live items
NOTICE_INTERVAL_SECONDS = 30

type MergeSubmitter = Callable[[Callable[[], None]], Future[None]]


def merge_shard(array: ChunkedArray, shard_index: int) -> None:
    """Write one shard from its parts, and then delete them. It is safe to repeat, and to interrupt at any point."""
    array.write_shard(shard_index)
    if is_replaced(array):  # the parts would be another output's
        raise StoreError(f"{array.directory.parent} was replaced or removed during the run")
    array.remove_parts(shard_index)


@dataclass
class _MergeState:
    """The merged items of one output, and by shard index its running merges, their items and their attempts."""

    merged_items: RangeSet
    running: dict[int, tuple[Future[None], range]] = field(default_factory=dict)
    attempt_counts: dict[int, int] = field(default_factory=dict)


class ShardMerger:
    """Starts and follows the merges of one locked recording. One thread at a time may call it."""

    def __init__(
        self, check_lock: Callable[[], None], notify: Callable[[str], None], submit_merge: MergeSubmitter | None
    ) -> None:
        """`check_lock` is called after each wait. The other parameters are those of `LockedRecording`."""
        self._check_lock, self._notify = check_lock, notify
        self._thread_pool = ThreadPoolExecutor(THREAD_COUNT, "merge")  # it starts no thread until it is used
        self._submit_merge = submit_merge or self._thread_pool.submit
        self._states: dict[str, _MergeState] = {}  # by output ID

    def merge_shards(self, output: Output, new_items: RangeSet) -> RangeSet:
        """Start a merge for each shard whose items are all durable, and return the items that are merged by now.

        If `new_items` finish the output, this waits for all merges, so that a finished output has no parts.

        Args:
            output: The output, before the commit.
            new_items: The items that were written since its last commit.
        """
        if output.record.parts_per_shard == 1:
            return RangeSet()
        record = replace(output.record, committed_items=output.record.committed_items | new_items)
        state = self._get_state(output)
        state.merged_items = (state.merged_items & record.committed_items) - new_items
        max_running = MAX_GROWING_MERGES if record.is_growing else math.inf if new_items else MAX_PREPARING_MERGES
        while True:
            self._collect_results(state)
            array = replace(output.array, merged_items=state.merged_items)
            stop = len(record.series) + (array.items_per_shard if record.is_growing else 0)
            missing_items = RangeSet.from_ranges([range(stop)]) - record.committed_items
            unmerged_shards = (record.committed_items - state.merged_items).get_chunk_indices(array.items_per_shard)
            for index in unmerged_shards - missing_items.get_chunk_indices(array.items_per_shard):
                if index not in state.running and len(state.running) < max_running:
                    future = self._submit_merge(partial(merge_shard, array, index))
                    state.running[index] = future, array.get_shard_items(index)
            max_backlog = 0 if record.is_finished else max(THREAD_COUNT, MAX_BACKLOG_PARTS // record.parts_per_shard)
            if len(state.running) <= max_backlog or record.is_growing:  # a live run's commits never wait
                return state.merged_items
            self._wait_for_any([future for future, _ in state.running.values()])
            self._check_lock()

    def reset_output(self, output: Output) -> None:
        """Wait for the merges of `output`, and forget those of items that its record no longer has as committed."""
        if output.record.parts_per_shard > 1:
            state = self._get_state(output)
            self._wait_for_all([future for future, _ in state.running.values()])
            self._collect_results(state)
            state.merged_items &= output.record.committed_items

    def close(self) -> None:
        """Cancel the merges that have not started, and wait for the others. A resumed run repeats them."""
        futures = [future for state in self._states.values() for future, _ in state.running.values()]
        self._wait_for_all([future for future in futures if not future.cancel()])
        self._thread_pool.shutdown()

    def _get_state(self, output: Output) -> _MergeState:
        return self._states.setdefault(output.record.output_id, _MergeState(output.record.merged_items))

    @staticmethod
    def _collect_results(state: _MergeState) -> None:
        """A merge that has failed is forgotten, so that it is started again, until `MAX_ATTEMPTS`."""
        for index in [index for index, (future, _) in state.running.items() if future.done()]:
            future, items = state.running.pop(index)
            try:
                future.result()
            except SpikelineError:
                state.attempt_counts[index] = state.attempt_counts.get(index, 0) + 1
                if state.attempt_counts[index] >= MAX_ATTEMPTS:
                    raise
            else:
                state.merged_items |= RangeSet.from_ranges([items])

    def _wait_for_any(self, futures: list[Future[None]]) -> None:
        while not wait(futures, NOTICE_INTERVAL_SECONDS, FIRST_COMPLETED).done:
            self._notify(f"still waiting for merges of shards: {len(futures):,} are unfinished")

    def _wait_for_all(self, futures: list[Future[None]]) -> None:
        while futures := [future for future in futures if not future.done()]:
            self._wait_for_any(futures)
