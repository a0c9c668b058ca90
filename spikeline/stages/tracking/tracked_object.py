"""The estimate of one object's box and velocity. Times are in read-outs, and distances in pixels.

The box moves with the measured velocity. So each edge is constant relative to the object, and its estimate is a
quantile of its recent measurements, without those in which something hid the edge. The constants were tuned on
simulated scenes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from spikeline.core.series import CLIP_STRIDE
from spikeline.stages.tracking.boxes import OUTWARD, compute_coverage, enclose_boxes
from spikeline.stages.tracking.segment import Segment

HISTORY_LENGTH = 18  # measurements of each edge, at least `CLIP_STRIDE` apart
EDGE_QUANTILE = 0.67  # above the median, because a static occluder makes a measured box too small
EDGE_TOLERANCE = 2.5  # the uncertainty of a measured edge
HIDDEN_COVERAGE = 0.5  # the fraction of an edge that other objects cover if it is hidden
POSITION_GAIN = 0.5  # the fraction of an offset of two opposite edges that moves the box

# The difference in velocity up to which a segment can belong to the object, in pixels per read-out.
VELOCITY_GATE, RELATIVE_VELOCITY_GATE = 0.02, 0.17  # the second is a fraction of the speed against the background
FULL_GAIN_PRECISION = 0.4  # the fraction of the recent peak precision from which a velocity replaces the estimate
SHARED_GAIN = 0.15  # the factor of the velocity's gain, for a segment that contains other objects too
PEAK_DECAY = 0.95  # of the peak evidence and precision, in `CLIP_STRIDE` read-outs


@dataclass(eq=False)
class TrackedObject:
    """One object. Every field is a number or an array of a fixed shape, so that a checkpoint can hold it.

    Attributes:
        box: Left, top, right and bottom. It includes hidden parts, and may extend beyond the frame.
        edge_history: (4, `HISTORY_LENGTH`): the measurements of each edge, moved with the object, the newest first.
            Unused entries are NaN.
        velocity: Along x and y, in pixels per read-out.
        relative_speed: The speed against the background.
        evidence: The recent peak of `Segment.evidence`.
        precision: The recent peak of `Segment.precision`.
        match: The last `Segment.match`.
        first_readout: When it was first seen.
        seen_readout: When it was last seen.
        history_readout: When `edge_history` was last extended.
        track_id: Its identity, or 0 until it is confirmed.
    """

    box: np.ndarray
    edge_history: np.ndarray
    velocity: np.ndarray
    relative_speed: float
    evidence: float
    precision: float
    match: float
    first_readout: int
    seen_readout: int
    history_readout: int
    track_id: int = 0

    @classmethod
    def from_segment(cls, segment: Segment, readout: int) -> Self:
        """Return an unconfirmed object at `segment`. `correct_estimate` must follow."""
        return cls(
            box=segment.box.copy(),
            edge_history=np.full((4, HISTORY_LENGTH), np.nan),
            velocity=segment.velocity,
            relative_speed=segment.relative_speed,
            evidence=segment.evidence,
            precision=segment.precision,
            match=segment.match,
            first_readout=readout,
            seen_readout=readout,
            history_readout=readout,
        )

    @property
    def age(self) -> int:
        """The time from its first to its last measurement."""
        return self.seen_readout - self.first_readout

    def compute_velocity_distance(self, velocity: np.ndarray) -> float:
        """Return the difference from `velocity`, where 1 is the most that is plausible in consecutive images."""
        return math.dist(self.velocity, velocity) / (VELOCITY_GATE + RELATIVE_VELOCITY_GATE * self.relative_speed)

    def move_box(self, displacement: np.ndarray) -> None:
        """Add `displacement`, along x and y, to the box and to its measurements."""
        shift = np.concatenate([displacement, displacement])
        self.box, self.edge_history = self.box + shift, self.edge_history + shift[:, None]

    def correct_estimate(
        self, readout: int, segments: list[Segment], frame: np.ndarray, other_boxes: list[np.ndarray], is_shared: bool
    ) -> None:
        """Update the object, which has been moved to `readout`, with its measurement there.

        Args:
            readout: The time of the measurement.
            segments: Its visible parts. The first gives the velocity.
            frame: The box of the whole frame.
            other_boxes: The objects that may hide it.
            is_shared: Whether `segments` contain another object too.
        """
        self._correct_velocity(segments[0], readout - self.seen_readout, is_shared)
        self._correct_box(readout, enclose_boxes([part.box for part in segments]), frame, other_boxes, is_shared)
        self.seen_readout = readout

    def _correct_velocity(self, segment: Segment, elapsed: int, is_shared: bool) -> None:
        full_precision = FULL_GAIN_PRECISION * self.precision
        gain = 1 if segment.precision >= full_precision else segment.precision / full_precision
        gain *= SHARED_GAIN if is_shared else 1
        change = gain * (segment.velocity - self.velocity)
        self.velocity = self.velocity + change
        self.move_box(change * elapsed / 2)  # as if the acceleration had been constant
        self.relative_speed += gain * (segment.relative_speed - self.relative_speed)
        decay = PEAK_DECAY ** (elapsed / CLIP_STRIDE)
        self.evidence = max(segment.evidence, decay * self.evidence)
        self.precision = max(segment.precision, decay * self.precision)
        self.match = segment.match

    def _correct_box(
        self, readout: int, measured: np.ndarray, frame: np.ndarray, other_boxes: list[np.ndarray], is_shared: bool
    ) -> None:
        offsets = measured - self.box
        is_larger = offsets * OUTWARD > 0
        is_at_border = (measured - frame) * OUTWARD > -EDGE_TOLERANCE
        is_hidden = is_at_border | ((self.box - frame) * OUTWARD > 0) | self._find_covered_edges(measured, other_boxes)
        is_translated = ~is_hidden[:2] & ~is_hidden[2:] & (np.abs(offsets[:2] - offsets[2:]) < 2 * EDGE_TOLERANCE)
        self.move_box(is_translated * POSITION_GAIN * (offsets[:2] + offsets[2:]) / 2)

        # A hidden edge still shows the least extent of the object.
        is_recorded = ~is_hidden | (is_larger & (not is_shared))
        if readout - self.history_readout < CLIP_STRIDE:
            is_recorded[:] = False
        else:
            self.history_readout = readout
        self.edge_history[is_at_border & is_larger] = np.nan  # the object is entering the frame
        for edge, history in enumerate(self.edge_history):
            if is_recorded[edge] or np.isnan(history[0]):
                history[:] = measured[edge], *history[:-1]
            extents = np.sort(history[~np.isnan(history)] * OUTWARD[edge])
            self.box[edge] = extents[int(EDGE_QUANTILE * len(extents))] * OUTWARD[edge]

    def _find_covered_edges(self, measured: np.ndarray, other_boxes: list[np.ndarray]) -> np.ndarray:
        """Return for each edge whether `other_boxes` cover the strip from its estimate out to its measurement."""
        outer = enclose_boxes([self.box, measured]) + EDGE_TOLERANCE * OUTWARD
        inner = self.box - EDGE_TOLERANCE * OUTWARD
        is_covered = np.zeros(4, bool)
        for edge in range(4):
            strip = self.box.copy()
            strip[edge], strip[(edge + 2) % 4] = outer[edge], inner[edge]
            is_covered[edge] = sum(compute_coverage(strip, box) for box in other_boxes) > HIDDEN_COVERAGE
        return is_covered
