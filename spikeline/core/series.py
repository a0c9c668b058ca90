"""The data model: each graph edge and each stored output is a series of items of one kind, indexed by read-out."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace

import numpy as np

from spikeline.core.bayer import COMPONENTS, ColorMode
from spikeline.core.range_set import ceil_div
from spikeline.core.region import Region

CLIP_LENGTH = 41  # read-outs from which one image is reconstructed
CLIP_STRIDE = 20  # read-outs from one image to the next, unless a run sets another stride
MAX_STORED_INTERVAL = 255  # read-outs
FULL_SCALE = 65534  # the stored code of 1.0; 65535 is reserved as the fill value


@dataclass(frozen=True)
class Kind:
    """The type of the items on an edge, and how a store encodes them.

    Attributes:
        name: The name of the kind, and of its array in a store.
        dtype: The stored dtype.
        fill: The value that Zarr readers return for a missing chunk. It is excluded from comparison, as it may be NaN.
        units: The unit of the decoded values.
        packed: Whether eight pixels along x are packed into a byte, least significant bit first.
        components: The labels of the last axis, if there is one: vector components, or the columns of a table.
        full_scale: If set, values from 0 to 1 are stored as integers from 0 to `full_scale`.
        max_rows: For a table, the maximum number of rows at each read-out; otherwise 0.
    """

    name: str
    dtype: str
    fill: float = field(compare=False)
    units: str
    packed: bool = False
    components: tuple[str, ...] = ()
    full_scale: int | None = None
    max_rows: int = 0

    @property
    def compressed(self) -> bool:
        """Whether chunks are compressed with zstd, which saves too little on packed spikes."""
        return not self.packed

    def __str__(self) -> str:
        if self.max_rows:
            return f"table({', '.join(self.components)}, max_rows={self.max_rows})"
        return f"RGB {self.name}" if self == COLOR_IMAGE else self.name


RECORDING = Kind("recording", "uint8", 0, "1", packed=True)
SPIKES = Kind("spikes", "uint8", 255, "1", packed=True)  # with fill 0, a missing chunk would look like a dark scene
INTERVALS = Kind("intervals", "uint8", 0, "read-outs")
IMAGE = Kind("image", "uint16", FULL_SCALE + 1, "spikes per read-out", full_scale=FULL_SCALE)
COLOR_IMAGE = replace(IMAGE, components=COMPONENTS)
FLOW = Kind("flow", "float16", math.nan, "pixels", components=("x", "y"))
SALIENCY = Kind("saliency", "uint16", FULL_SCALE + 1, "1", full_scale=FULL_SCALE)
KINDS = {kind.name: kind for kind in (SPIKES, INTERVALS, IMAGE, FLOW, SALIENCY)}


def table(*columns: str, max_rows: int = 1) -> Kind:
    """Return the kind of an output that has rows of numbers at each read-out, such as detections or statistics.

    The output is a float64 array of shape (read-out, `max_rows`, column). Unused rows hold NaN.

    Args:
        *columns: The names of the columns.
        max_rows: The maximum number of rows at each read-out.

    Raises:
        ValueError: There is no column, or `max_rows` is less than 1.
    """
    if not columns or max_rows < 1:
        raise ValueError(f"a table needs at least one column and one row, but has {columns=} and {max_rows=}")
    return Kind("table", "float64", math.nan, "1", components=columns, max_rows=max_rows)


@dataclass(frozen=True)
class Series:
    """The description of an edge or an output. It holds no data.

    Attributes:
        kind: The type of the items.
        readouts: The read-out of each item, counted from the start of the recording.
        height: The frame height in pixels.
        width: The frame width in pixels.
        offset: For the output of a run with a crop, the column and row of its first pixel in the sensor's frame.
        color_mode: For the items that a stage computes from a color recording, how the stage is called.
    """

    kind: Kind
    readouts: range
    height: int
    width: int
    offset: tuple[int, int] | None = None
    color_mode: ColorMode | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.readouts)

    @property
    def item_shape(self) -> tuple[int, ...]:
        """The shape of one stored item."""
        if self.kind.max_rows:
            return self.kind.max_rows, len(self.kind.components)
        columns = ceil_div(self.width, 8) if self.kind.packed else self.width
        return (self.height, columns, len(self.kind.components)) if self.kind.components else (self.height, columns)

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of one item after its bits are unpacked."""
        return (self.height, self.width) if self.kind.packed else self.item_shape

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the axes of the stored array."""
        names = ("readout", "row", "column") if self.kind.max_rows else ("readout", "y", "x", "component")
        return names[: 1 + len(self.item_shape)]

    @property
    def item_bytes(self) -> int:
        """The size of one stored item in bytes, before compression."""
        return math.prod(self.item_shape) * np.dtype(self.kind.dtype).itemsize

    @property
    def region(self) -> Region:
        """The pixels of the items, in the sensor's frame if the series has an `offset`."""
        return Region(*self.offset or (0, 0), self.width, self.height)

    @property
    def pixel_coordinates(self) -> dict[str, range]:
        """The sensor's rows `y` and columns `x` of the pixels. It is empty without an `offset`, and for a table."""
        if not self.offset or self.kind.max_rows:
            return {}
        return {"y": range(self.region.top, self.region.bottom), "x": range(self.region.left, self.region.right)}

    def crop(self, region: Region) -> Series:
        """Return the series of `region`, which is in the sensor's frame."""
        return replace(self, height=region.height, width=region.width, offset=(region.left, region.top))

    def clips(self) -> Series:
        """Return the series that has one item at the center of each complete clip of `readouts`."""
        radius = CLIP_LENGTH // 2
        return replace(self, readouts=range(self.readouts.start + radius, self.readouts.stop - radius, CLIP_STRIDE))


def find_index_slice(readouts: range, first: int, last: int) -> slice:
    """Return the slice of `readouts` whose values are from `first` to `last` inclusive."""
    return slice(bisect_left(readouts, first), bisect_left(readouts, last + 1))
