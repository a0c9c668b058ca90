"""The bytes of a camera's file that are not spikes. With them, stored spikes give that file back exactly.

A frame's *residual* is its header, followed by the bytes that hold its row padding or PCIe tags, with the pixels' bits
cleared. The *file ends* are the bytes before the first frame and after the last.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from spikeline.core.frame_layout import FrameLayout, RawFrames
from spikeline.core.range_set import ceil_div
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.codecs import read_with_checksum, write_with_checksum

MAX_END_BYTES = 2**24  # of the file ends together; larger ones are not stored
LENGTH_BYTES = 8


@dataclass(frozen=True)
class FileEnds:
    """The bytes of a camera's file before its first frame and after its last."""

    leading: bytes = b""
    trailing: bytes = b""

    @staticmethod
    def read(file: Location) -> FileEnds:
        """Read `file`, or raise `CorruptStoreError`."""
        data = read_with_checksum(file, compress=False).tobytes()
        boundary = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
        return FileEnds(data[LENGTH_BYTES:boundary], data[boundary:])

    def write(self, file: Location) -> None:
        data = len(self.leading).to_bytes(LENGTH_BYTES, "little") + self.leading + self.trailing
        write_with_checksum(file, np.frombuffer(data, np.uint8), compress=False)


def extract_residuals(frames: RawFrames) -> np.ndarray:
    """Return the residual of each of `frames`: uint8 (read-out, byte). A plain layout has no such bytes."""
    columns, masks = _find_unused_bits(frames.layout)
    unused_bits = frames.data.take(columns, axis=1) & masks
    return unused_bits if frames.headers is None else np.hstack([frames.headers, unused_bits])


def count_residual_bytes(layout: FrameLayout, header_bytes: int) -> int:
    """Return the size of one frame's residual."""
    return header_bytes + len(_find_unused_bits(layout)[0])


def restore_frames(spikes: np.ndarray, residuals: np.ndarray, layout: FrameLayout) -> np.ndarray:
    """Return the frames as the camera wrote them, with their headers: uint8 (read-out, byte).

    Args:
        spikes: Packed spikes, uint8 (read-out, y, byte).
        residuals: The result of `extract_residuals`.
        layout: The layout of the camera's frames.
    """
    columns, frames = _find_unused_bits(layout)[0], _encode_frames(spikes, layout)
    header_bytes = residuals.shape[1] - len(columns)
    frames[:, columns] |= residuals[:, header_bytes:]
    return np.hstack([residuals[:, :header_bytes], frames]) if header_bytes else frames


@cache
def _find_unused_bits(layout: FrameLayout) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a raw frame's bytes that have bits without a pixel, and a mask of those bits for each."""
    (pixel_bits,) = _encode_frames(np.full((1, layout.height, ceil_div(layout.width, 8)), 255, np.uint8), layout)
    columns = np.flatnonzero(pixel_bits != 255)
    return columns, ~pixel_bits[columns]


def _encode_frames(spikes: np.ndarray, layout: FrameLayout) -> np.ndarray:
    """Convert packed `spikes` to raw frames, uint8 (read-out, byte), whose unused bits are 0."""
    frames = np.empty((len(spikes), layout.frame_bytes), np.uint8)
    records = np.zeros((layout.height * layout.records, layout.row_bits // layout.records), np.uint8)
    for frame, rows in zip(frames, spikes[:, ::-1] if layout.bottom_up else spikes, strict=True):  # within the cache
        pixels = np.unpackbits(rows, axis=1, count=layout.width, bitorder="little")
        records[:, : layout.width // layout.records] = pixels.reshape(len(records), -1)
        frame[:] = np.packbits(records, bitorder="big" if layout.msb_first else "little")
    return frames
