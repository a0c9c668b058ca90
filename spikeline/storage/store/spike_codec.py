"""Compresses packed spikes with the Zarr codecs `transpose` and `blosc`.

With time as the last axis, Blosc's bit shuffle makes each pixel's spike train contiguous, and zstd finds its period.
Numba and Blosc are imported on first use, because readers of other outputs need neither.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from spikeline.errors import CorruptStoreError
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.codecs import CHECKSUM_BYTES, ZSTD_LEVEL, decode_chunk, encode_chunk

BLOCK_BYTES = 2**18  # that Blosc shuffles and compresses at a time; its default gives 3% larger files
SPIKE_CODECS: list[dict[str, Any]] = [
    {"name": "transpose", "configuration": {"order": [1, 2, 0]}},
    {"name": "bytes"},
    {
        "name": "blosc",
        "configuration": {
            "typesize": 1,
            "cname": "zstd",
            "clevel": ZSTD_LEVEL,
            "shuffle": "bitshuffle",
            "blocksize": BLOCK_BYTES,
        },
    },
]

# Chunks of which only some frames were requested. The next window or task usually needs others of their frames.
_recent_chunks: deque[tuple[object, np.ndarray]] = deque(maxlen=3)


def encode_spikes(spikes: np.ndarray) -> tuple[memoryview, bytes]:
    """Return the payload and the CRC-32C of the chunk `spikes`, uint8 (read-out, y, byte)."""
    from numcodecs import Blosc

    from spikeline.storage.store.byte_transposition import transpose_bytes

    frames = spikes.reshape(len(spikes), -1)
    trains = np.empty(frames.shape[::-1], np.uint8)
    transpose_bytes(frames, trains)
    payload = Blosc("zstd", ZSTD_LEVEL, Blosc.BITSHUFFLE, BLOCK_BYTES).encode(trains)
    return encode_chunk(np.frombuffer(payload, np.uint8), compress=False)


def decode_spikes(encoded: np.ndarray, file: Location, readout_count: int, first: int, target: np.ndarray) -> None:
    """Check and decompress a chunk, and copy some of its frames.

    Args:
        encoded: The stored bytes, uint8.
        file: The file that they come from, for error messages.
        readout_count: The number of frames in the chunk.
        first: The index in the chunk of the first frame to copy.
        target: Gets the frames: contiguous uint8 (read-out, y, byte).
    """
    from numcodecs import Blosc

    from spikeline.storage.store.byte_transposition import transpose_bytes

    frames, payload = target.reshape(len(target), -1), decode_chunk(encoded, file, compress=False)
    key = file, readout_count, len(payload), encoded[-CHECKSUM_BYTES:].tobytes()
    if (trains := dict(_recent_chunks.copy()).get(key)) is None:
        trains = np.empty((frames.shape[1], readout_count), np.uint8)
        try:
            Blosc().decode(payload, trains)
        except (RuntimeError, ValueError):
            raise CorruptStoreError(f"{file} does not decode to the expected {trains.size} bytes") from None
        if len(frames) < readout_count:
            _recent_chunks.append((key, trains))
    transpose_bytes(trains[:, first : first + len(frames)], frames)
