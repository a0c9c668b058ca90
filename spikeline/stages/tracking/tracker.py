"""Associates the moving segments of consecutive images into tracks. Times are in read-outs, and distances in pixels.

The constants were tuned on simulated scenes.
"""

from __future__ import annotations

import math
from dataclasses import fields

import numpy as np

from spikeline.core.series import CLIP_STRIDE
from spikeline.core.tracks import MAX_TRACKS, TRACK_COLUMNS
from spikeline.stages.base import State
from spikeline.stages.tracking.boxes import OUTWARD, compute_area, compute_coverage, intersect_boxes
from spikeline.stages.tracking.segment import Segment
from spikeline.stages.tracking.tracked_object import TrackedObject

# Association.
GATE_GROWTH, MAX_GATE = 0.004, 2.0  # of the velocity distance, for each read-out since an object was seen
BOX_MARGIN, MARGIN_GROWTH = 4.0, 0.1  # around a box; the second is a fraction of the distance since it was seen
MIN_COVERAGE = 0.15  # of the object's box or the segment's, by the other
SHARED_COVERAGE = 0.6  # of a further object by a segment, from which the segment measures that object too

# A new object. It is confirmed at once if its evidence is strong and it is apart from the others.
MIN_EVIDENCE, STRONG_EVIDENCE, MIN_MATCH = 50.0, 100.0, 0.45
# With a lower precision it may be one straight edge of another object, and it is one if it is also thinner.
MIN_PRECISION, MIN_SIDE = 0.007, 14
CONFIRMATION_AGE = 2 * CLIP_STRIDE
# Changing light on a smooth surface looks like slow motion, but only briefly. So a slow object must first travel.
SLOW_SPEED, MIN_SLOW_DISTANCE = 0.05, 2.5
APART_COVERAGE = 0.5
PART_COVERAGE = 0.6  # by another object, from which it counts as a part of that object, such as a wheel
DUPLICATE_VELOCITY_DISTANCE, DUPLICATE_COVERAGE = 0.5, 0.4
MAX_FRAGMENT_AGE = 4 * CLIP_STRIDE  # up to which an object is a duplicate even if it is smaller than the other

# An object that is not seen.
LIFETIME_PER_AGE = 2  # so that a false detection is soon removed
MAX_UNCOVERED_TIME = 8 * CLIP_STRIDE  # for which it is reported even if no visible object covers it
OCCLUDED_COVERAGE = 0.3


class Tracker:
    """The objects of one recording."""

    def __init__(self, state: State, shape: tuple[int, int], max_occlusion: int) -> None:
        """Restore the tracker.

        Args:
            state: The result of `save_state`, or empty at the start of a recording.
            shape: The frame's height and width.
            max_occlusion: The longest time for which an object that is not seen keeps its identity.
        """
        self._frame, self._max_occlusion = np.array([0.0, 0, shape[1], shape[0]]), max_occlusion
        self._readout, self._track_count = int(state.get("readout", 0)), int(state.get("track_count", 0))
        columns = [state.get(f"objects.{field.name}", ()) for field in fields(TrackedObject)]
        self._objects = [
            TrackedObject(*(value.copy() if value.ndim else value.item() for value in values))
            for values in zip(*columns, strict=True)
        ]

    def save_state(self, state: State) -> None:
        """Write everything that later images depend on to `state`."""
        state.update(readout=self._readout, track_count=self._track_count)
        for field in fields(TrackedObject):
            state[f"objects.{field.name}"] = np.array([getattr(tracked, field.name) for tracked in self._objects])

    def update_tracks(self, readout: int, segments: list[Segment]) -> np.ndarray:
        """Advance to the image at `readout`, whose `segments` are in descending order of evidence.

        Returns:
            Its rows of `TRACKS` in ascending order of identity, without a speed.
        """
        for tracked in self._objects:
            tracked.move_box(tracked.velocity * (readout - self._readout))
        self._readout = readout
        assignments, shared_objects = self._assign_segments(segments)
        boxes = {tracked: tracked.box for tracked in assignments if tracked.track_id}
        self._objects = []
        for tracked, parts in assignments.items():
            if parts:
                other_boxes = [box for other, box in boxes.items() if other is not tracked]
                tracked.correct_estimate(readout, parts, self._frame, other_boxes, tracked in shared_objects)
            if self._is_alive(tracked) and not any(_is_duplicate(tracked, older) for older in self._objects):
                self._objects.append(tracked)
        for tracked in self._objects:
            if not tracked.track_id and self._can_confirm(tracked):
                tracked.track_id = self._track_count = self._track_count + 1
        rows = sorted(self._build_row(tracked) for tracked in self._objects if self._is_reported(tracked))
        return np.array(rows).reshape(-1, len(TRACK_COLUMNS))

    def _assign_segments(
        self, segments: list[Segment]
    ) -> tuple[dict[TrackedObject, list[Segment]], set[TrackedObject]]:
        """Return the segments of each old or new object, oldest object first, and the objects that share a segment."""
        assignments: dict[TrackedObject, list[Segment]] = {tracked: [] for tracked in self._objects}
        shared_objects: set[TrackedObject] = set()
        objects_by_group: dict[float, TrackedObject] = {}
        for segment in segments:
            costs = {tracked: self._compute_cost(tracked, segment) for tracked in assignments}
            if candidates := sorted((tracked for tracked in costs if costs[tracked] < math.inf), key=costs.__getitem__):
                owners = candidates[:1] + [other for other in candidates[1:] if self._is_contained(other, segment)]
            elif segment.group in objects_by_group:  # a part with another velocity, such as a limb or a reflection
                owners = [objects_by_group[segment.group]]
            elif segment.evidence >= MIN_EVIDENCE and segment.match >= MIN_MATCH:
                owners = [TrackedObject.from_segment(segment, self._readout)]
            else:
                continue
            objects_by_group.setdefault(segment.group, owners[0])
            for owner in owners:
                assignments.setdefault(owner, []).append(segment)
            if len(owners) > 1:
                shared_objects.update(owners)
        return assignments, shared_objects

    def _compute_cost(self, tracked: TrackedObject, segment: Segment) -> float:
        """Return how badly `segment` fits `tracked`, or infinity if it cannot belong to it."""
        elapsed = self._readout - tracked.seen_readout
        distance = tracked.compute_velocity_distance(segment.velocity) / min(1 + GATE_GROWTH * elapsed, MAX_GATE)
        if distance > 1:
            return math.inf
        box = tracked.box + (BOX_MARGIN + MARGIN_GROWTH * tracked.relative_speed * elapsed) * OUTWARD
        coverage = compute_coverage(segment.box, box)
        if max(coverage, compute_coverage(box, segment.box)) < MIN_COVERAGE:
            return math.inf
        return distance + 1 - coverage + (not tracked.track_id)

    def _is_contained(self, tracked: TrackedObject, segment: Segment) -> bool:
        coverage = compute_coverage(intersect_boxes(tracked.box, self._frame), segment.box)
        return bool(tracked.track_id) and coverage > SHARED_COVERAGE

    def _is_alive(self, tracked: TrackedObject) -> bool:
        lifetime = min(self._max_occlusion, CONFIRMATION_AGE + LIFETIME_PER_AGE * tracked.age)
        is_recent = self._readout - tracked.seen_readout <= (lifetime if tracked.track_id else CLIP_STRIDE)
        return is_recent and compute_area(intersect_boxes(tracked.box, self._frame)) > 0

    def _can_confirm(self, tracked: TrackedObject) -> bool:
        boxes = [other.box + BOX_MARGIN * OUTWARD for other in self._objects if other.track_id]
        coverage = max((compute_coverage(tracked.box, box) for box in boxes), default=0)
        if tracked.seen_readout < self._readout or len(boxes) >= MAX_TRACKS or coverage > PART_COVERAGE:
            return False
        if tracked.relative_speed < SLOW_SPEED and tracked.relative_speed * tracked.age < MIN_SLOW_DISTANCE:
            return False
        if tracked.precision < MIN_PRECISION:
            return tracked.age >= CONFIRMATION_AGE and min(tracked.box[2:] - tracked.box[:2]) >= MIN_SIDE
        return tracked.age >= CONFIRMATION_AGE or (tracked.evidence >= STRONG_EVIDENCE and coverage < APART_COVERAGE)

    def _is_reported(self, tracked: TrackedObject) -> bool:
        if not tracked.track_id:
            return False
        if self._readout - tracked.seen_readout <= min(MAX_UNCOVERED_TIME, tracked.age):
            return True
        visible_boxes = (other.box for other in self._objects if other.seen_readout == self._readout)
        return sum(compute_coverage(tracked.box, box) for box in visible_boxes) > OCCLUDED_COVERAGE

    def _build_row(self, tracked: TrackedObject) -> list[float]:
        if elapsed := self._readout - tracked.seen_readout:
            confidence = 0.5 * (1 - elapsed / (self._max_occlusion + 1))
        else:
            confidence = 0.5 + 0.5 * tracked.match * tracked.evidence / (tracked.evidence + STRONG_EVIDENCE)
        start, end = intersect_boxes(tracked.box, self._frame).reshape(2, 2) + 0.0  # the sum turns -0.0 into 0.0
        return [tracked.track_id, *start, *(end - start), *((start + end) / 2), *tracked.velocity, math.nan, confidence]


def _is_duplicate(tracked: TrackedObject, older: TrackedObject) -> bool:
    if not older.track_id or older.compute_velocity_distance(tracked.velocity) > DUPLICATE_VELOCITY_DISTANCE:
        return False
    return compute_coverage(tracked.box, older.box) > DUPLICATE_COVERAGE and (
        tracked.age <= MAX_FRAGMENT_AGE or compute_coverage(older.box, tracked.box) > DUPLICATE_COVERAGE
    )
