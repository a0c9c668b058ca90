"""The Zarr codecs `zstd` and `crc32c`, and files that hold one encoded chunk."""

from __future__ import annotations

import google_crc32c
import numpy as np

from spikeline.errors import CorruptStoreError
from spikeline.storage.filesystem.location import Location, PathNotFoundError

ZSTD_LEVEL = 1
CHECKSUM_BYTES = 4


def encode_chunk(data: np.ndarray, *, compress: bool) -> tuple[memoryview, bytes]:
    """Return the payload of `data` and its CRC-32C. The encoded chunk is their concatenation."""
    payload = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    if compress:
        from numcodecs import Zstd

        payload = np.frombuffer(Zstd(ZSTD_LEVEL).encode(payload), np.uint8)
    return payload.data, _compute_checksum(payload)


def decode_chunk(
    encoded: np.ndarray, file: Location, *, compress: bool, expected_byte_count: int | None = None
) -> np.ndarray:
    """Check and decompress a chunk.

    Args:
        encoded: The stored bytes, uint8.
        file: The file that they come from, for error messages.
        compress: Whether the payload is compressed.
        expected_byte_count: The expected number of decoded bytes, if known.

    Returns:
        The decoded bytes, uint8.
    """
    payload = encoded[:-CHECKSUM_BYTES]
    if _compute_checksum(payload) != encoded[-CHECKSUM_BYTES:].tobytes():
        raise CorruptStoreError(f"{file} fails its checksum")
    try:
        if compress:
            from numcodecs import Zstd

            payload = np.frombuffer(
                Zstd().decode(payload, np.empty(expected_byte_count, np.uint8) if expected_byte_count else None),
                np.uint8,
            )
        return payload.reshape(expected_byte_count or -1)
    except (RuntimeError, ValueError):
        raise CorruptStoreError(f"{file} does not decode to the expected {expected_byte_count} bytes") from None


def write_with_checksum(file: Location, data: np.ndarray, *, compress: bool) -> None:
    """Write `data` to `file` as one encoded chunk."""
    file.write(*encode_chunk(data, compress=compress))


def read_with_checksum(file: Location, *, compress: bool, expected_byte_count: int | None = None) -> np.ndarray:
    """Read and decode a file that holds one chunk. The parameters are those of `decode_chunk`."""
    try:
        encoded = np.frombuffer(file.read(), np.uint8)
    except PathNotFoundError:
        raise CorruptStoreError(f"{file} is missing") from None
    return decode_chunk(encoded, file, compress=compress, expected_byte_count=expected_byte_count)


def _compute_checksum(payload: np.ndarray) -> bytes:
    return google_crc32c.value(payload).to_bytes(CHECKSUM_BYTES, "little")
