"""Estimates the flow of the background, which is the camera's motion. Distances are in cells."""

from __future__ import annotations

import math

import numpy as np

from spikeline.stages.tracking.image_match import ImageMatch, compute_evidence

SAMPLE_COUNT = 600  # approximately how many cells the fit uses
HYPOTHESIS_COUNT, REFIT_COUNT = 48, 2
INLIER_RADIUS = 0.15
BORDER_FRACTION, INTERIOR_WEIGHT = 0.12, 0.25  # the background is more likely to be visible near the frame's border
STILL_DISTANCE = 0.15  # a fitted flow within this distance of zero needs no evidence
# The evidence for a camera motion is averaged in tiles, each of which votes for it, against it or not at all.
GRID_SIDE, MIN_TILE_EVIDENCE = 8, 0.005
MIN_VOTE_RATIO = 2  # of the votes for it to those against it
MIN_SPREAD = 0.6  # the fraction of the frame in the box around the tiles that vote for it


def estimate_background(flow: np.ndarray, match: ImageMatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the flow of the background, float32 (2, y, x), and its result of `match.compute_costs`.

    It is the affine flow that most cells of `flow` have. A large object, or one in front of a blank wall, can give
    most cells its flow. So the result is zero unless the images confirm the motion across the frame.
    """
    height, width = flow.shape[1:]
    y, x = ((np.arange(side, dtype=np.float32) + 0.5) / side - 0.5 for side in (height, width))
    is_border = np.maximum(np.abs(y)[:, None], np.abs(x)) > 0.5 - BORDER_FRACTION
    stride = max(1, math.isqrt(height * width // SAMPLE_COUNT))
    rows, columns = (slice(min(stride, side) // 2, None, stride) for side in (height, width))
    points = np.stack(np.broadcast_arrays(1.0, x[columns], y[rows, None]), -1, dtype=np.float64).reshape(-1, 3)
    weights = np.where(is_border[rows, columns], 1, INTERIOR_WEIGHT).ravel()
    offset, x_slope, y_slope = _fit_affine(points, flow[:, rows, columns].reshape(2, -1).T, weights)[..., None, None]
    fitted = (offset + x_slope * x + y_slope * y[:, None]).astype(np.float32)
    fitted_costs = match.compute_costs(fitted)
    if np.abs(fitted).max() < STILL_DISTANCE:
        return fitted, fitted_costs
    still = np.zeros_like(flow)
    still_costs = match.compute_costs(still)
    is_moving = _is_camera_motion(compute_evidence(fitted_costs, still_costs) * match.texture)
    return (fitted, fitted_costs) if is_moving else (still, still_costs)


def _is_camera_motion(evidence: np.ndarray) -> bool:
    """Return whether `evidence` for a motion, (y, x), is spread over the frame, and outweighs that against it."""
    rows, columns = (np.arange(side) * GRID_SIDE // side for side in evidence.shape)
    tiles = np.bincount((rows[:, None] * GRID_SIDE + columns).ravel(), evidence.ravel(), GRID_SIDE**2)
    tiles = tiles.reshape(GRID_SIDE, GRID_SIDE) * GRID_SIDE**2 / evidence.size
    votes = (tiles > MIN_TILE_EVIDENCE) - MIN_VOTE_RATIO * (tiles < -MIN_TILE_EVIDENCE)
    if votes.sum() - (1 - INTERIOR_WEIGHT) * votes[1:-1, 1:-1].sum() <= 0:
        return False
    y, x = np.nonzero(votes > 0)
    return int(np.ptp(y) + 1) * int(np.ptp(x) + 1) >= MIN_SPREAD * GRID_SIDE**2


def _fit_affine(points: np.ndarray, flows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (3, 2) matrix that maps the most `points`, (point, 3), to their `flows`, (point, 2), by RANSAC."""
    # The seed is constant, so that the result depends only on the frame.
    triples = np.random.default_rng(0).integers(len(points), size=(HYPOTHESIS_COUNT, 3))
    hypotheses = _solve_least_squares(points[triples], flows[triples])

    def compute_inlier_weights(matrices: np.ndarray) -> np.ndarray:
        errors = (points @ matrices - flows) ** 2
        return weights * np.maximum(1 - (errors[..., 0] + errors[..., 1]) / INLIER_RADIUS**2, 0)

    matrix = hypotheses[compute_inlier_weights(hypotheses).sum(1).argmax()]
    for _ in range(REFIT_COUNT):
        scales = compute_inlier_weights(matrix)[:, None]
        matrix = _solve_least_squares(points * scales, flows * scales)
    return matrix


def _solve_least_squares(points: np.ndarray, flows: np.ndarray) -> np.ndarray:
    """Solve the normal equations. They are damped, because the points may be collinear."""
    return np.linalg.solve(points.mT @ points + 1e-6 * np.eye(3), points.mT @ flows)
