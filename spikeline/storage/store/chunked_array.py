"""An output's data array: Zarr chunks along time, in files that each have one writer.

A task writes a *part*. In a short output each part is a Zarr shard. In a long one, consecutive parts are merged into a
shard and deleted. Only merges write such shards, so a part that exists is never older than its shard. A shard can be
older than a part that an extension has written, so it replaces a missing part only if its generation is high enough.

Chunks are encoded here and not through `zarr.Array`, which does not sync files, tag chunks or name a corrupt file.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import batched

import numpy as np

from spikeline.core.frame_layout import RawFrames
from spikeline.core.range_set import RangeSet, get_chunk_indices
from spikeline.core.series import Series
from spikeline.errors import CorruptStoreError
from spikeline.storage.filesystem.location import Location, remove_files
from spikeline.storage.store.codecs import decode_chunk, encode_chunk, read_with_checksum
from spikeline.storage.store.commit_record import read_record
from spikeline.storage.store.residuals import extract_residuals
from spikeline.storage.store.shards import EncodedChunk, MissingFileError, Shard
from spikeline.storage.store.spike_codec import decode_spikes, encode_spikes

THREAD_COUNT = 8  # compression and waiting for the disk both release the GIL
READ_ATTEMPTS = 3  # a part may be replaced or merged between reading its index and a chunk


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREAD_COUNT, "chunk")


os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)  # a forked process has none of the pool's threads


@dataclass(frozen=True)
class ChunkedArray:
    """Reads and writes the items of one output, in their stored dtype.

    Attributes:
        directory: The directory of the Zarr array.
        series: The kind, read-outs and frame size of the items.
        items_per_chunk: The number of items in a chunk.
        chunks_per_part: The number of chunks in a part, or None for format 1, whose files are single untagged chunks.
        output_id: The identifier that each chunk is tagged with.
        has_spike_codecs: Whether the chunks are spikes that are compressed along time.
        has_residuals: Whether each chunk is stored with the residuals of its frames.
        parts_per_shard: The number of parts that are merged into a shard.
        merged_items: Items that are known to be in their shards. For others, the part is tried first.
        extension_starts: For each extension, the index of the first item that earlier shards do not hold validly.
    """

    directory: Location
    series: Series
    items_per_chunk: int
    chunks_per_part: int | None
    output_id: str
    has_spike_codecs: bool = False
    has_residuals: bool = False
    parts_per_shard: int = 1
    merged_items: RangeSet = field(default_factory=RangeSet)
    extension_starts: tuple[int, ...] = ()

    @property
    def items_per_part(self) -> int:
        return self.items_per_chunk * (self.chunks_per_part or 1)

    @property
    def items_per_shard(self) -> int:
        return self.items_per_part * self.parts_per_shard

    def get_shard_items(self, shard_index: int) -> range:
        """Return the indices of the items in a shard."""
        return self._get_block_items(shard_index, self.items_per_shard)

    def write(self, start: int, items: np.ndarray, frames: RawFrames | None = None) -> None:
        """Write whole parts.

        Args:
            start: The index of the first item.
            items: Shape (item, *series.item_shape).
            frames: Raw frames that include the read-outs of `items`. They are needed only with `has_residuals`.
        """
        stop, items_per_part = start + len(items), self.items_per_part
        if start % items_per_part or (stop % items_per_part and stop != len(self.series)):
            raise ValueError(f"items {start} to {stop} are not whole files of {items_per_part} items")

        def encode_chunk_at(offset: int) -> EncodedChunk:
            chunk, encoded_residuals = items[offset : offset + self.items_per_chunk], b""
            if self.has_residuals:
                assert frames
                first_readout = self.series.readouts[start + offset]
                residuals = extract_residuals(frames.between(first_readout, first_readout + len(chunk) - 1))
                encoded_residuals = b"".join(encode_chunk(residuals, compress=True)) if residuals.size else b""
            if padding_count := self.items_per_chunk - len(chunk):
                padding = np.full((padding_count, *chunk.shape[1:]), self.series.kind.fill, chunk.dtype)
                chunk = np.concatenate([chunk, padding])
            if self.has_spike_codecs:
                return EncodedChunk(*encode_spikes(chunk), encoded_residuals)
            return EncodedChunk(*encode_chunk(chunk, compress=self.series.kind.compressed), encoded_residuals)

        # Only this thread writes, so no write outlives a failed run's lock.
        encoded = _get_thread_pool().map(encode_chunk_at, range(0, len(items), self.items_per_chunk))
        for part_index, chunks in enumerate(batched(encoded, self.chunks_per_part or 1), start // items_per_part):
            if self.chunks_per_part:
                self._get_part(part_index).write(chunks)
            else:
                self._get_part(part_index).file.write(chunks[0].payload, chunks[0].checksum)

    def write_shard(self, shard_index: int) -> None:
        """Write a shard from its parts, without decoding them. Where a part is gone, the shard keeps its chunks."""
        sources = [
            (*self._locate_items(items), get_chunk_indices(items, self.items_per_chunk))
            for items in _split_items(self.get_shard_items(shard_index), self.items_per_part)
        ]
        shard = self._get_shard(shard_index)
        if any(source != shard for source, _, _ in sources):  # an interrupted run may have merged it already
            shard.write_copies(sources, generation=len(self.extension_starts))

    def remove_parts(self, shard_index: int) -> None:
        """Delete the parts of a shard that `write_shard` has written."""
        part_indices = get_chunk_indices(self.get_shard_items(shard_index), self.items_per_part)
        remove_files([self._get_part(part_index).file for part_index in part_indices])

    def read(self, items: range) -> np.ndarray:
        """Return the consecutive `items`, with shape (item, *series.item_shape).

        Raises:
            CorruptStoreError: A chunk is missing, fails its checksum, or belongs elsewhere.
        """
        return _retry_read(lambda: self._read_items(items, parallel=len(_split_items(items, self.items_per_chunk)) > 1))

    def read_residuals(self, chunk_index: int) -> np.ndarray:
        """Return the residuals of the frames of one chunk, concatenated: uint8 (byte,)."""
        first_item = self._get_block_items(chunk_index, self.items_per_chunk)[:1]  # later ones may be uncommitted
        return _retry_read(lambda: Shard.read_residuals(*self._locate_items(first_item), chunk_index))

    def find_corrupt_files(self, items: RangeSet) -> Iterator[tuple[range, CorruptStoreError]]:
        """Read every part that holds any of `items`, and yield the item range and the error of each corrupt one."""

        def check_part(part_index: int) -> tuple[range, CorruptStoreError] | None:
            part_items = self._get_block_items(part_index, self.items_per_part)
            stored_items = (items & RangeSet.from_ranges([part_items])).bounding_range
            try:
                for chunk_items in _split_items(stored_items, self.items_per_chunk):
                    self.read(chunk_items)
                    if self.has_residuals:
                        self.read_residuals(chunk_items.start // self.items_per_chunk)
            except CorruptStoreError as error:
                return part_items, error
            return None

        for part_indices in batched(items.get_chunk_indices(self.items_per_part), 8 * THREAD_COUNT):
            yield from filter(None, _get_thread_pool().map(check_part, part_indices))

    def _read_items(self, items: range, *, parallel: bool) -> np.ndarray:
        series, map_function = self.series, _get_thread_pool().map if parallel else map
        compress, chunk_bytes = series.kind.compressed, self.items_per_chunk * series.item_bytes
        values = np.empty((len(items), *series.item_shape), series.kind.dtype)
        part_items = _split_items(items, self.items_per_part) if self.chunks_per_part else []
        files = list(map_function(self._locate_items, part_items))

        def read_chunk(chunk_items: range) -> None:
            chunk_index, first = divmod(chunk_items.start, self.items_per_chunk)
            target = values[chunk_items.start - items.start : chunk_items.stop - items.start]
            if self.chunks_per_part:
                shard, index = files[chunk_items.start // self.items_per_part - items.start // self.items_per_part]
                encoded = shard.read_chunk(index, chunk_index)
                if self.has_spike_codecs:
                    decode_spikes(encoded, shard.file, self.items_per_chunk, first, target)
                    return
                data = decode_chunk(encoded, shard.file, compress=compress, expected_byte_count=chunk_bytes)
            else:
                file = self._get_part(chunk_index).file
                data = read_with_checksum(file, compress=compress, expected_byte_count=chunk_bytes)
            target[...] = data.view(series.kind.dtype).reshape(-1, *series.item_shape)[first : first + len(target)]

        list(map_function(read_chunk, _split_items(items, self.items_per_chunk)))
        return values

    def _locate_items(self, items: range) -> tuple[Shard, np.ndarray]:
        """Return the file that holds `items`, which are within one part, and that file's shard index."""
        part = self._get_part(items.start // self.items_per_part)
        if self.parts_per_shard == 1:
            try:
                return part, part.read_index()
            except MissingFileError:  # an extension may have begun to merge the output since it was opened
                record = read_record(self.directory.parent)
                if not record or record.output_id != self.output_id or record.parts_per_shard == 1:
                    raise
            return replace(self, parts_per_shard=record.parts_per_shard)._locate_items(items)
        shard = self._get_shard(items.start // self.items_per_shard)
        if not RangeSet.from_ranges([range(items.start, min(items.stop, len(self.series)))]) - self.merged_items:
            return shard, shard.read_index()
        with suppress(MissingFileError):
            return part, part.read_index()
        try:  # a merge writes the shard before it deletes the part
            index = shard.read_index()
        except MissingFileError:
            raise CorruptStoreError(f"{part.file} is missing, and so is its shard {shard.file.name}") from None
        generations = [generation for generation, start in enumerate(self.extension_starts, 1) if start < items.stop]
        if generations and shard.read_generation(index) < generations[-1]:
            raise CorruptStoreError(f"{part.file} is missing, and its shard {shard.file.name} predates an extension")
        return shard, index

    def _get_block_items(self, block_index: int, block_length: int) -> range:
        return range(len(self.series))[block_index * block_length : (block_index + 1) * block_length]

    def _get_part(self, part_index: int) -> Shard:
        return self._get_data_file("c.", part_index, self.chunks_per_part or 1)

    def _get_shard(self, shard_index: int) -> Shard:
        """Merged shards have the keys of Zarr's `v2` encoding, so that they share a directory with the parts."""
        return self._get_data_file("", shard_index, self.items_per_shard // self.items_per_chunk)

    def _get_data_file(self, prefix: str, index: int, chunk_count: int) -> Shard:
        file = self.directory / f"{prefix}{index}{'.0' * len(self.series.item_shape)}"
        return Shard(file, self.output_id, range(index * chunk_count, (index + 1) * chunk_count))


def _split_items(items: range, block_length: int) -> list[range]:
    """Divide `items` at the multiples of `block_length`."""
    return [
        range(max(items.start, index * block_length), min(items.stop, (index + 1) * block_length))
        for index in get_chunk_indices(items, block_length)
    ]


def _retry_read(read: Callable[[], np.ndarray]) -> np.ndarray:
    for _ in range(READ_ATTEMPTS - 1):
        with suppress(CorruptStoreError):
            return read()
    return read()
