"""Several files, read as one contiguous range of bytes."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from spikeline.core.hashing import hash_json
from spikeline.storage.filesystem.location import FileInfo, Location

SAMPLE_COUNT, SAMPLE_BYTES = 8, 4096


def split_range(starts: Sequence[int], span: range) -> Iterator[tuple[int, range]]:
    """Yield the index of each part that overlaps `span`, and the overlap relative to the start of that part.

    Args:
        starts: The start of each part in ascending order, followed by the end of the last part.
        span: A non-empty range within the parts.
    """
    for index in range(bisect_right(starts, span[0]) - 1, bisect_right(starts, span[-1])):
        first, stop = starts[index : index + 2]
        yield index, range(max(span.start, first) - first, min(span.stop, stop) - first)


@dataclass(frozen=True)
class ConcatenatedFiles:
    """Files in order, addressed by byte offset from the start of the first."""

    locations: tuple[Location, ...]
    offsets: tuple[int, ...]  # each file's first byte, then the total size
    version: str

    @staticmethod
    def from_locations(locations: Sequence[Location], file_infos: Sequence[FileInfo]) -> ConcatenatedFiles:
        """Concatenate the files at `locations`, whose sizes and versions are in `file_infos`."""
        versions = [file_info.version for file_info in file_infos]
        starts = (0, *accumulate(file_info.size for file_info in file_infos))
        return ConcatenatedFiles(tuple(locations), starts, versions[0] if len(versions) == 1 else hash_json(versions))

    def __str__(self) -> str:
        return str(self.locations[0] if len(self.locations) == 1 else self.locations[0].parent)

    @property
    def size(self) -> int:
        return self.offsets[-1]

    def read(self, start: int, byte_count: int) -> np.ndarray:
        """Return `byte_count` bytes from offset `start` as uint8, or fewer at the end of the last file."""
        spans = split_range(self.offsets, range(start, min(start + byte_count, self.size)))
        blocks = [self.locations[index].read_range(span.start, span.stop) for index, span in spans]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def compute_identity(self) -> dict[str, Any]:
        """Return the total size, a hash of sampled bytes, and the modification times or ETags."""
        samples = hashlib.sha256()
        for offset in sorted(
            {max(0, self.size - SAMPLE_BYTES) * step // (SAMPLE_COUNT - 1) for step in range(SAMPLE_COUNT)}
        ):
            samples.update(self.read(offset, SAMPLE_BYTES).data)
        return {"bytes": self.size, "content": samples.hexdigest()[:32], "modified": self.version}
