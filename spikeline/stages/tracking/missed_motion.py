"""Recovers small or faint objects to which the flow gives the background's motion. Distances are in cells."""

from __future__ import annotations

import numpy as np

from spikeline.stages.kernels.cpu.region_growing import find_regions
from spikeline.stages.tracking.image_match import ImageMatch, compute_evidence, compute_local_mean, dilate_mask

OCCLUSION_RADIUS = 3  # around a known object, where the background's mismatch needs no explanation
WINDOW_SIDE, MIN_MISMATCH = 5, 0.3  # the local mean cost of the background's flow in a region
MIN_AREA, MAX_REGION_COUNT = 25, 6
MIN_EVIDENCE = 0.12  # the mean over a region, for its translation
PATCH_RADIUS, MIN_PATCH_EVIDENCE = 7, 0.03  # the cells around a region that get its translation


def recover_missed_motion(
    flow: np.ndarray, match: ImageMatch, is_moving: np.ndarray, background_costs: np.ndarray
) -> np.ndarray:
    """Search a translation for each region that the background's flow does not explain.

    Args:
        flow: float32 (2, y, x). It is not modified.
        match: The images.
        is_moving: bool (y, x): where `flow` differs from the background's.
        background_costs: The result of `match.compute_costs` for the background's flow.

    Returns:
        A copy of `flow` with the translations that explain their regions, or `flow` itself if there are none.
    """
    mismatch = np.nan_to_num(background_costs.mean(0))
    is_apart = ~dilate_mask(is_moving, OCCLUSION_RADIUS)
    mask = is_apart & (compute_local_mean(mismatch * is_apart, WINDOW_SIDE) > MIN_MISMATCH)
    regions = find_regions(flow, mask, np.flatnonzero(mask), np.full(mask.shape, np.inf, np.float32), MIN_AREA)
    for y, x in sorted(regions, key=lambda region: -len(region[0]))[:MAX_REGION_COUNT]:
        translation, _ = match.fit_translation(y, x, mismatch[y, x], match.search_translation(y, x))
        candidate = np.full(flow.shape, translation[:, None, None], np.float32)
        evidence = compute_evidence(match.compute_costs(candidate), background_costs)
        if evidence[y, x].mean() > MIN_EVIDENCE:
            is_in_region = np.zeros_like(mask)
            is_in_region[y, x] = True
            is_better = compute_local_mean(evidence, WINDOW_SIDE) > MIN_PATCH_EVIDENCE
            flow = np.where(dilate_mask(is_in_region, PATCH_RADIUS) & is_better & ~is_moving, candidate, flow)
    return flow
