"""The commit protocol: lock a recording, prepare its outputs, write their chunks, and then publish them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from spikeline.core.range_set import RangeSet
from spikeline.storage.store.output import Output
from spikeline.storage.store.shard_merger import MergeSubmitter, ShardMerger
from spikeline.storage.store.source_checksums import SourceChecksum
from spikeline.storage.store.store import Store


@dataclass(frozen=True)
class Commit:
    """An update of one output's commit record.

    Attributes:
        output: The output.
        items: The indices of the items to publish. Their chunks must be durable already.
        resolved_params: By stage, the parameters that were chosen from the hardware.
        source_checksums: The checksums that replace those in the record.
    """

    output: Output
    items: RangeSet
    resolved_params: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    source_checksums: Sequence[SourceChecksum] = ()


class LockedRecording:
    """The exclusive right to change one recording in a store, until `close`."""

    def __init__(
        self, store: Store, name: str, notify: Callable[[str], None], submit_merge: MergeSubmitter | None = None
    ) -> None:
        """Lock a recording.

        Args:
            store: The store.
            name: The recording's name.
            notify: Gets a message before any wait for an earlier writer's lease, and during long waits for merges.
            submit_merge: Runs a picklable function in the background. By default, a thread of this process does.
        """
        self._store, self._name = store, name
        self._lock = store.acquire_lock(name, notify)
        self._merger = ShardMerger(self._lock.check_held, notify, submit_merge)

    def prepare_outputs(self, outputs: Iterable[Output], *, repair: bool = False) -> None:
        """Create the recording's group, and make the directory of each of `outputs` agree with its record.

        With `repair`, all coordinates are written again.
        """
        self._store.create_recording(self._name)
        for output in outputs:
            self._store.require_format_version(output.record.format)
            self._merger.reset_output(output)
            if output.record.is_finished and output.record.parts_per_shard > 1:
                self._merge_finished_output(output)
            output.prepare_directory(repair=repair)

    def commit(self, commits: Iterable[Commit]) -> None:
        """Write the records, unless another run has taken over the lock.

        Shards that are complete are merged in the background. The commit that finishes an output waits for that.
        """
        commits = list(commits)
        self._lock.check_held()
        merged_items = [self._merger.merge_shards(commit.output, commit.items) for commit in commits]
        for commit, items in zip(commits, merged_items, strict=True):
            commit.output.commit(commit.items, dict(commit.resolved_params), commit.source_checksums, items)

    def remove_outputs(self, outputs: Iterable[Output]) -> None:
        """Remove `outputs`, unless another run has taken over the lock."""
        self._lock.check_held()
        for output in outputs:
            output.remove()

    def close(self) -> None:
        """Wait for the merges that are running, and release the lock."""
        try:
            self._merger.close()
        finally:
            self._lock.release()

    def _merge_finished_output(self, output: Output) -> None:
        """Merge an output that gets no further commit, as when a followed source ends with no new item."""
        if stored := Output.find(output.directory):
            count, starts = output.record.parts_per_shard, output.record.extension_starts
            record = replace(stored.record, parts_per_shard=count, extension_starts=starts)
            if record != stored.record:  # before any shard is written
                Output(output.directory, record).prepare_directory()
        output.record = replace(output.record, merged_items=self._merger.merge_shards(output, RangeSet()))
