"""Caches the tiles of a non-seekable array in a temporary file, so that the array is read only once."""

from __future__ import annotations

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from spikeline.errors import InputError, ResourceError
from spikeline.storage.readers.arrays.base import Shape
from spikeline.storage.readers.arrays.packing import Tile

MAX_SPILL_BYTES = 4 * 10**9  # of packed spikes
MIN_CACHED_SPILLS, MAX_CACHED_SPILLS = 4, 64  # per process; between these, as many as fit in `MAX_SPILL_BYTES`


class SpillFile:
    """Tiles in an unlinked temporary file, which a crash cannot leave behind. It is filled on demand.

    Attributes:
        failure: The message of the error that stopped the filling, or None.
        byte_count: The size of the file.
    """

    def __init__(self, tiles: Iterator[Tile], display_name: str, *, in_time_order: bool) -> None:
        self._tiles, self._display_name, self._in_time_order = tiles, display_name, in_time_order
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._index: list[tuple[Shape, Shape, int]] = []  # each tile's origin, shape and offset
        self._lock = threading.Lock()
        self.failure: str | None = None
        self.byte_count = 0

    def iter_tiles(self, readouts: range) -> Iterator[Tile]:
        """Yield the parts of the tiles that lie within `readouts`. Several threads may call this at once."""
        with self._lock:
            self._write_until(readouts.stop)
            index = self._index.copy()
        for (first, row, byte), (length, *frame_shape), offset in index:
            if part := range(max(first, readouts.start), min(first + length, readouts.stop)):
                frame_bytes = math.prod(frame_shape)
                data = os.pread(
                    self._file.fileno(), len(part) * frame_bytes, offset + (part.start - first) * frame_bytes
                )
                yield (part.start, row, byte), np.frombuffer(data, np.uint8).reshape(-1, *frame_shape)

    def _write_until(self, stop: int) -> None:
        if self.failure:
            raise InputError(self.failure)
        try:
            with ThreadPoolExecutor(1, "spill") as writer:  # a tile is written while the next is packed
                pending_write = writer.submit(self._file.flush)
                while not (self._in_time_order and self._index and self._index[-1][0][0] >= stop):
                    if not (tile := next(self._tiles, None)):
                        break
                    origin, values = tile
                    pending_write.result()
                    pending_write = writer.submit(self._write_tile, values)
                    self._index.append((origin, values.shape, self.byte_count))
                    self.byte_count += values.size
                pending_write.result()
        except OSError as error:
            self.failure = (
                f"cannot unpack {self._display_name} in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
            )
            raise ResourceError(self.failure) from None
        except BaseException as error:  # recorded, because a generator that has raised appears to be exhausted
            self.failure = str(error) or f"unpacking {self._display_name} was interrupted"
            raise

    def _write_tile(self, tile: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(tile).data)
        self._file.flush()


_spills: dict[Hashable, SpillFile] = {}  # the most recently used is last
_spills_lock = threading.Lock()


def get_spill_file(key: Hashable, tiles: Iterator[Tile], display_name: str, *, in_time_order: bool) -> SpillFile:
    """Return this process's spill file for `key`, and create it if there is none or if it has failed.

    Args:
        key: Identifies the array and the version of its file.
        tiles: All tiles of the array. They are consumed only by a new spill file.
        display_name: The array's name in messages.
        in_time_order: Whether `tiles` ascend in time, so that a read need not consume all of them.
    """
    with _spills_lock:
        spill = _spills.pop(key, None)
        if not spill or spill.failure:
            spill = SpillFile(tiles, display_name, in_time_order=in_time_order)
        _spills[key] = spill
        while _exceeds_cache_limit():
            del _spills[next(iter(_spills))]
        return spill


def _exceeds_cache_limit() -> bool:
    total_bytes = sum(spill.byte_count for spill in _spills.values())
    return len(_spills) > (MAX_CACHED_SPILLS if total_bytes < MAX_SPILL_BYTES else MIN_CACHED_SPILLS)


def _reset_cache() -> None:
    """Give a forked process its own cache: it would share the position of each temporary file with its parent."""
    global _spills, _spills_lock
    _spills, _spills_lock = {}, threading.Lock()


os.register_at_fork(after_in_child=_reset_cache)
