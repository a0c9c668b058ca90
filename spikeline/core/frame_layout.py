"""The bit layout of a camera's raw frames."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spikeline.core.range_set import ceil_div
from spikeline.core.series import find_index_slice


@dataclass(frozen=True)
class FrameLayout:
    """How a frame is packed into bytes. Rows are consecutive runs of bits, and need not start on a byte boundary.

    Attributes:
        width: Pixels in a row.
        height: Number of rows.
        row_bits: Bits from the start of one row to the start of the next; at least `width`.
        bottom_up: Whether the bottom row of the image is stored first.
        msb_first: Whether the first pixel of each byte is its most significant bit.
        records: Number of equal parts of a row. Each holds `width / records` pixels, followed by bits to discard.
    """

    width: int
    height: int
    row_bits: int
    bottom_up: bool
    msb_first: bool = False
    records: int = 1

    def __str__(self) -> str:
        size = f"{self.width}x{self.height}"
        if self.records > 1:
            return f"{size} PCIe records"
        return f"{size} in {self.row_bits}-bit rows" if self.row_bits >= self.width + 8 else size

    @property
    def row_order(self) -> str:
        """The row order, as text for messages."""
        return "stored bottom-up" if self.bottom_up else "stored upright"

    @property
    def frame_bytes(self) -> int:
        """The size of one frame in bytes."""
        return ceil_div(self.height * self.row_bits, 8)


def make_plain_layout(width: int, height: int) -> FrameLayout:
    """Return the layout of `width` by `height` pixels with bottom-up rows and no padding."""
    return FrameLayout(width, height, width, bottom_up=True)


DEFAULT_LAYOUT = make_plain_layout(400, 250)
PADDED_LAYOUT = FrameLayout(400, 250, 416, bottom_up=True)
PCIE_LAYOUT = FrameLayout(1000, 1000, 1024, bottom_up=True, records=2)
# The layouts that are detected from spike statistics. `PCIE_LAYOUT` is detected from its tags instead.
KNOWN_LAYOUTS = (DEFAULT_LAYOUT, PADDED_LAYOUT, make_plain_layout(1000, 1000), make_plain_layout(854, 480))


@dataclass(frozen=True)
class RawFrames:
    """Consecutive frames of a recording, before decoding.

    Attributes:
        readouts: The read-out of each frame.
        data: uint8 array of shape (read-out, byte).
        layout: The layout of each frame in `data`.
        headers: The bytes before each frame, uint8 (read-out, byte), if the file has any.
    """

    readouts: range
    data: np.ndarray
    layout: FrameLayout
    headers: np.ndarray | None = None

    def between(self, first: int, last: int) -> RawFrames:
        """Return the frames from read-out `first` to `last` inclusive, without a copy."""
        indices = find_index_slice(self.readouts, first, last)
        headers = None if self.headers is None else self.headers[indices]
        return RawFrames(self.readouts[indices], self.data[indices], self.layout, headers)
