"""The `moving_segments` stage, which finds the parts of each image that move against the background.

Distances are in the cells of `image_match`. The constants were tuned on simulated scenes.
"""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from pydantic import Field

from spikeline.core.series import CLIP_STRIDE, FLOW, IMAGE, Kind, Series
from spikeline.errors import ConfigError
from spikeline.stages.base import Context, Stage
from spikeline.stages.data.frames import Frames
from spikeline.stages.kernels.cpu.region_growing import find_regions
from spikeline.stages.optical_flow.concurrency import MIN_CONCURRENT_COUNT, map_readouts
from spikeline.stages.tracking.background import estimate_background
from spikeline.stages.tracking.image_match import (
    CELL_SIDE,
    ImageMatch,
    compute_evidence,
    compute_local_mean,
    dilate_mask,
)
from spikeline.stages.tracking.missed_motion import recover_missed_motion
from spikeline.stages.tracking.segment import MAX_SEGMENTS, SEGMENTS, Segment

FLOW_TO_SPEED = CELL_SIDE / CLIP_STRIDE  # from cells per image to pixels per read-out
MIN_TEXTURE, TEXTURE_RADIUS = 0.4, 3  # farther from any texture, the flow is only a guess
SEED_WINDOW_SIDE, MIN_SEED_EVIDENCE = 5, 0.1  # the local mean evidence from which a segment grows
FLOW_RADIUS, RELATIVE_FLOW_RADIUS = 0.2, 0.15  # of a segment's flow; the second is a fraction of its relative speed
GROUP_FLOW_RADIUS = 0.2  # that fraction for adjacent cells of a group
MIN_EVIDENCE = 3  # the sum over the cells of a segment
MIN_EDGE_EVIDENCE, RELATIVE_EDGE_EVIDENCE = 0.6, 0.1  # of a box's outer row or column; the second relative to the peak


class MovingSegments(Stage):
    """Finds the connected regions whose flow differs from the background's, and explains the images better."""

    inputs: ClassVar[dict[str, Kind]] = {"flow": FLOW, "image": IMAGE}
    output = SEGMENTS
    seconds_per_pixel = 1e-7
    scratch_per_pixel = 50 * MIN_CONCURRENT_COUNT

    min_speed: float = Field(0.015, gt=0, description="the lowest speed against the background, in pixels a read-out")

    def series(self, inputs: dict[str, Series]) -> Series:
        if (step := inputs["image"].readouts.step) != CLIP_STRIDE:
            raise ConfigError(f"its images must be {CLIP_STRIDE} read-outs apart, but are {step}")
        return super().series(inputs)

    def context(self) -> dict[str, Context]:
        return {"image": (CLIP_STRIDE, CLIP_STRIDE)}

    def run(self, readouts: range, flow: Frames, image: Frames) -> list[list[list[float]]]:
        def compute_item(readout: int) -> list[list[float]]:
            if readout - CLIP_STRIDE not in image.readouts or min(image.shape) <= CELL_SIDE:
                return []
            previous, current, *following = image.between(readout - CLIP_STRIDE, readout + CLIP_STRIDE).numpy()
            (field,) = flow.between(readout, readout).stored()
            segments = find_segments(field, np.stack([current, previous, *following]), self.min_speed)
            return [segment.to_row() for segment in segments]

        return map_readouts(compute_item, readouts, image.shape)


def find_segments(flow: np.ndarray, images: np.ndarray, min_speed: float) -> list[Segment]:
    """Return the `MAX_SEGMENTS` segments of one image that have the most evidence, in descending order.

    Args:
        flow: (y, x, 2): the flow to the previous image, in pixels.
        images: float32 (image, y, x): the current, the previous and optionally the next image.
        min_speed: The lowest speed against the background, in pixels per read-out.
    """
    flow = np.ascontiguousarray(flow[::CELL_SIDE, ::CELL_SIDE].transpose(2, 0, 1), np.float32) / CELL_SIDE
    match, min_distance = ImageMatch(images, flow), min_speed / FLOW_TO_SPEED
    background, background_costs = estimate_background(flow, match)
    costs, distances = match.costs, np.linalg.norm(flow - background, axis=0)
    if (recovered := recover_missed_motion(flow, match, distances >= min_distance, background_costs)) is not flow:
        flow, costs = recovered, match.compute_costs(recovered)
        distances = np.linalg.norm(flow - background, axis=0)
    is_moving = (distances >= min_distance) & dilate_mask(match.texture > MIN_TEXTURE, TEXTURE_RADIUS)
    evidence = compute_evidence(costs, background_costs) * match.texture * is_moving

    priorities = compute_local_mean(evidence, SEED_WINDOW_SIDE).ravel()
    seeds = np.flatnonzero(is_moving.ravel() & (priorities > MIN_SEED_EVIDENCE))
    seeds = seeds[np.argsort(-priorities[seeds], kind="stable")]
    groups = np.zeros(is_moving.shape, np.int64)
    group_radii = FLOW_RADIUS + GROUP_FLOW_RADIUS * distances
    for group, cells in enumerate(find_regions(flow, is_moving, seeds, group_radii, 1, is_chained=True)):
        groups[cells] = group

    segments, frame_size = [], images.shape[:0:-1]
    for y, x in find_regions(flow, is_moving, seeds, FLOW_RADIUS + RELATIVE_FLOW_RADIUS * distances, MIN_EVIDENCE):
        values = evidence[y, x]
        if values.sum() < MIN_EVIDENCE or (box := _find_box(y, x, values)) is None:
            continue
        weights = np.maximum(values, 0)
        mean_flow = (flow[:, y, x] * weights).sum(1, np.float64) / weights.sum()
        translation, precision = match.fit_translation(y, x, weights, mean_flow)
        segment = Segment(
            box=np.minimum(CELL_SIDE * box, frame_size * 2),
            velocity=-translation * FLOW_TO_SPEED,
            relative_speed=np.average(distances[y, x], weights=weights) * FLOW_TO_SPEED,
            evidence=values.sum() * CELL_SIDE**2,
            match=1 - np.average(np.nan_to_num(np.fmin.reduce(costs[:, y, x])), weights=match.texture[y, x]),
            precision=precision,
            group=groups[y[0], x[0]],
        )
        segments.append(segment)
    return sorted(segments, key=lambda segment: -segment.evidence)[:MAX_SEGMENTS]


def _find_box(y: np.ndarray, x: np.ndarray, evidence: np.ndarray) -> np.ndarray | None:
    """Return the box around the rows and columns that have `evidence`, if any. A flow spreads beyond its object."""
    columns, rows = (
        np.flatnonzero(sums >= max(MIN_EDGE_EVIDENCE, RELATIVE_EDGE_EVIDENCE * sums.max()))
        for sums in (np.bincount(x, evidence), np.bincount(y, evidence))
    )
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], float) if len(columns) * len(rows) else None
