"""The data files of format 2: Zarr shards in which a tag ties each chunk to its output and its index.

A file holds the shard index, and then the residuals, a tag and the encoded chunk for each chunk. The index points past
the residuals and the tags, so other Zarr readers skip them, as the sharding specification allows. A part has this form
too, so merging parts only concatenates them under a new index. A shard that is merged after an extension ends with its
*generation*: the number of extensions before that merge.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spikeline.errors import CorruptStoreError
from spikeline.storage.filesystem.location import ByteRange, Location, PathNotFoundError, ShortReadError
from spikeline.storage.store.codecs import CHECKSUM_BYTES, decode_chunk, encode_chunk

TAG_BYTES = 8
INDEX_ENTRY_BYTES = 16  # an offset and a length
GENERATION_BYTES = 8
ABSENT = 2**64 - 1  # the offset and the length of a chunk that is not stored


class MissingFileError(CorruptStoreError):
    """A data file does not exist."""


class EncodedChunk(NamedTuple):
    """A chunk's payload and its CRC-32C, and its encoded residuals if it has any."""

    payload: memoryview
    checksum: bytes
    residuals: bytes = b""


@dataclass(frozen=True)
class Shard:
    """One data file: a shard, or a part of one.

    Attributes:
        file: Its location.
        output_id: The identifier of the output that it must belong to.
        chunk_indices: The chunks that it has room for, counted from the start of the array.
    """

    file: Location
    output_id: str
    chunk_indices: range

    def write(self, chunks: Sequence[EncodedChunk]) -> None:
        """Write the file. Only the last file of an array may have fewer `chunks` than it has room for."""
        index, offset = self._create_index(), self._index_bytes
        pieces: list[bytes | memoryview] = []
        for position, (payload, checksum, residuals) in enumerate(chunks):
            offset += len(residuals) + TAG_BYTES
            index[position] = offset, len(payload) + CHECKSUM_BYTES
            pieces += [residuals, self._compute_tag(self.chunk_indices[position], checksum), payload, checksum]
            offset += len(payload) + CHECKSUM_BYTES
        self.file.write(*encode_chunk(index, compress=False), *pieces)

    def write_copies(self, sources: Sequence[tuple[Shard, np.ndarray, range]], generation: int) -> None:
        """Write the file from the encoded chunks of other files, or of its own previous version.

        Args:
            sources: In the order of the chunks: a file, the result of its `read_index`, and the chunks to copy.
            generation: The result of `read_generation`. If it is 0, it is not stored.
        """
        index, offset, byte_ranges = self._create_index(), self._index_bytes, []
        for source, source_index, chunk_indices in sources:
            entries = np.array([source._get_entry(source_index, chunk_index) for chunk_index in chunk_indices])
            start, stop = source._get_residuals_offset(source_index, chunk_indices[0]), int(entries[-1].sum())
            entries[:, 0] += offset - start
            index[self.chunk_indices.index(chunk_indices[0]) :][: len(entries)] = entries
            byte_ranges.append(ByteRange(source.file, start, stop))
            offset += stop - start
        trailer = b"".join(encode_chunk(np.array([generation], "<u8"), compress=False)) if generation else b""
        try:
            self.file.write_concatenation(b"".join(encode_chunk(index, compress=False)), byte_ranges, trailer)
        except ShortReadError as error:
            raise CorruptStoreError(str(error)) from None

    def read_index(self) -> np.ndarray:
        """Return the offset and the length in bytes of each chunk: uint64, (chunk, 2)."""
        index = decode_chunk(self._read_range(0, self._index_bytes), self.file, compress=False)
        return index.view("<u8").reshape(-1, 2)

    def read_generation(self, index: np.ndarray) -> int:
        """Return the number of extensions before this shard's merge. `index` is the result of `read_index`."""
        start = int(index[index[:, 0] != ABSENT][-1].sum())
        if (info := self.file.stat()) and info.size == start:
            return 0
        trailer = self._read_range(start, start + GENERATION_BYTES + CHECKSUM_BYTES)
        return int(decode_chunk(trailer, self.file, compress=False).view("<u8")[0])

    def read_chunk(self, index: np.ndarray, chunk_index: int) -> np.ndarray:
        """Return one encoded chunk as uint8, after checking its tag. `index` is the result of `read_index`."""
        offset, length = self._get_entry(index, chunk_index)
        data = self._read_range(offset - TAG_BYTES, offset + length)
        if data[:TAG_BYTES].tobytes() != self._compute_tag(chunk_index, data[-CHECKSUM_BYTES:].tobytes()):
            raise self._make_absent_error(chunk_index)
        return data[TAG_BYTES:]

    def read_residuals(self, index: np.ndarray, chunk_index: int) -> np.ndarray:
        """Return the decoded residuals of one chunk as uint8 (byte,), which is empty if it has none."""
        stop = self._get_entry(index, chunk_index)[0] - TAG_BYTES
        if (start := self._get_residuals_offset(index, chunk_index)) == stop:
            return np.empty(0, np.uint8)
        return decode_chunk(self._read_range(start, stop), self.file, compress=True)

    def _create_index(self) -> np.ndarray:
        return np.full((len(self.chunk_indices), 2), ABSENT, "<u8")

    def _get_entry(self, index: np.ndarray, chunk_index: int) -> tuple[int, int]:
        offset, length = map(int, index[self.chunk_indices.index(chunk_index)])
        if offset == ABSENT:
            raise self._make_absent_error(chunk_index)
        return offset, length

    def _get_residuals_offset(self, index: np.ndarray, chunk_index: int) -> int:
        """A chunk's residuals begin where the previous chunk ends."""
        is_first = chunk_index == self.chunk_indices.start
        return self._index_bytes if is_first else sum(self._get_entry(index, chunk_index - 1))

    def _make_absent_error(self, chunk_index: int) -> CorruptStoreError:
        return CorruptStoreError(f"{self.file} does not hold chunk {chunk_index} of this output")

    @property
    def _index_bytes(self) -> int:
        return INDEX_ENTRY_BYTES * len(self.chunk_indices) + CHECKSUM_BYTES

    def _compute_tag(self, chunk_index: int, checksum: bytes) -> bytes:
        return hashlib.sha256(f"{self.output_id} {chunk_index} ".encode() + checksum).digest()[:TAG_BYTES]

    def _read_range(self, start: int, stop: int) -> np.ndarray:
        try:
            return self.file.read_range(start, stop)
        except PathNotFoundError:
            raise MissingFileError(f"{self.file} is missing") from None
        except ShortReadError:
            raise CorruptStoreError(f"{self.file} is truncated") from None
