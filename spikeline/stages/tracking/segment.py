"""The table of moving segments, which passes from the stage `moving_segments` to the stage `track`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from spikeline.core.series import table

MAX_SEGMENTS = 128  # at one read-out
SEGMENTS = table(
    *("left", "top", "right", "bottom", "velocity_x", "velocity_y"),
    *("relative_speed", "evidence", "match", "precision", "group"),
    max_rows=MAX_SEGMENTS,
)


@dataclass(frozen=True)
class Segment:
    """A connected region with one velocity. It is an object, a part of one, or several objects that move alike.

    Attributes:
        box: Left, top, right and bottom, in pixels.
        velocity: Along x and y, in pixels per read-out.
        relative_speed: The speed against the background, in pixels per read-out.
        evidence: The number of textured pixels that the segment's flow explains, and the background's does not.
        match: The fraction of its textured pixels that its flow explains.
        precision: Proportional to the inverse variance of `velocity` in its least certain direction.
        group: Equal for the segments of one image that no jump in the flow separates.
    """

    box: np.ndarray
    velocity: np.ndarray
    relative_speed: float
    evidence: float
    match: float
    precision: float
    group: float

    @classmethod
    def from_row(cls, row: np.ndarray) -> Self:
        """Return the segment in a `row` of `SEGMENTS`."""
        return cls(row[:4], row[4:6], *row[6:].tolist())

    def to_row(self) -> list[float]:
        """Return the segment as a row of `SEGMENTS`."""
        return [*self.box, *self.velocity, self.relative_speed, self.evidence, self.match, self.precision, self.group]
