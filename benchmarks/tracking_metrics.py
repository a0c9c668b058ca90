"""Scores a table of tracks against true boxes, with the MOTA and IDF1 of motmetrics."""

import motmetrics
import numpy as np

MIN_IOU = 0.5
MIN_INSIDE_FRACTION = 0.5  # an object with less of its box inside the frame is ignored, as are the boxes on it


def compute_ious(boxes, other_boxes):
    """Return the intersection over union of each pair of (left, top, width, height)."""
    return motmetrics.distances.boxiou(boxes[:, None], other_boxes[None])


def match_tracks(tracks, true_tracks, size):
    """Return a `MOTAccumulator` for one scene, and the relative speed error and the confidence of each match.

    Args:
        tracks: The table, (read-out, row, column).
        true_tracks: The result of `compute_true_tracks`. A hidden object counts with its whole box.
        size: The frame's width and height.
    """
    accumulator = motmetrics.MOTAccumulator()
    for index, (rows, truth) in enumerate(zip(tracks, true_tracks, strict=True)):
        rows = rows[~np.isnan(rows[:, 0])]
        boxes = truth[:, :4].clip(0, size * 2)
        boxes[:, 2:] -= boxes[:, :2]
        is_scored = boxes[:, 2:].prod(1) >= MIN_INSIDE_FRACTION * (truth[:, 2:4] - truth[:, :2]).prod(1)
        ious = compute_ious(boxes, rows[:, 1:5])
        is_kept = (ious[is_scored] >= MIN_IOU).any(0) | ~(ious[~is_scored] > 0).any(0)
        ious = ious[is_scored][:, is_kept]
        distances = np.where(ious >= MIN_IOU, 1 - ious, np.nan)
        accumulator.update(np.flatnonzero(is_scored), rows[is_kept, 0].astype(int), distances, index)
    matches = []
    for (index, _), event in accumulator.mot_events.query("Type in ('MATCH', 'SWITCH')").iterrows():
        (row,) = tracks[index][tracks[index][:, 0] == event.HId]
        true_velocity = true_tracks[index, int(event.OId), 4:]
        matches.append((abs(np.hypot(*row[7:9]) / np.hypot(*true_velocity) - 1), row[10]))
    return accumulator, np.reshape(matches, (-1, 2))


def summarize_matches(accumulators, names=("mota", "idf1", "num_switches")):
    """Return the metrics `names` over all `accumulators`."""
    return motmetrics.metrics.create().compute_many(accumulators, metrics=names, generate_overall=True).loc["OVERALL"]
