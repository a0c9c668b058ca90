"""Divides a mask into connected regions of similar flow."""

from __future__ import annotations

import numpy as np

from spikeline.core.compile_cache import compile_cached


def find_regions(
    flow: np.ndarray, mask: np.ndarray, seeds: np.ndarray, radii: np.ndarray, min_area: int, *, is_chained: bool = False
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Flood-fill from each seed that no earlier region contains, over the pixels whose flow is near the seed's.

    Args:
        flow: float32 (2, y, x).
        mask: bool (y, x): the pixels that a region may contain.
        seeds: Flat indices of pixels, in order of priority.
        radii: float32 (y, x): the largest difference in flow from a seed at that pixel.
        min_area: Regions with fewer pixels are omitted.
        is_chained: Whether each pixel is compared with its neighbor instead of the seed, so that a region ends only
            at a jump in the flow.

    Returns:
        The rows and columns of each region's pixels, of which the first is its seed.

    Raises:
        ValueError: The shapes differ, or a seed is outside `mask`.
    """
    if flow.shape != (2, *mask.shape) or radii.shape != mask.shape or not mask.ravel()[seeds].all():
        raise ValueError(f"flow {flow.shape} and radii {radii.shape} must match mask {mask.shape}, which holds seeds")
    pixels, offsets = _grow_regions(flow, mask, seeds, radii, is_chained)
    indices = np.flatnonzero(np.diff(offsets) >= min_area)
    return [np.divmod(pixels[offsets[index] : offsets[index + 1]], mask.shape[1]) for index in indices]


@compile_cached(nogil=True)
def _grow_regions(
    flow: np.ndarray, mask: np.ndarray, seeds: np.ndarray, radii: np.ndarray, is_chained: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of the pixels of all regions, and the offset of each region's start and of the end."""
    height, width = mask.shape
    is_unassigned = mask.copy()
    pixels, offsets = np.empty(height * width, np.int64), np.zeros(len(seeds) + 1, np.int64)
    region_count = pixel_count = 0
    for seed in seeds:
        reference_y, reference_x = divmod(seed, width)
        if not is_unassigned[reference_y, reference_x]:
            continue
        is_unassigned[reference_y, reference_x] = False
        pixels[pixel_count] = seed
        queue_start, pixel_count = pixel_count, pixel_count + 1
        while queue_start < pixel_count:
            row, column = divmod(pixels[queue_start], width)
            queue_start += 1
            if is_chained:
                reference_y, reference_x = row, column
            for y, x in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
                if 0 <= y < height and 0 <= x < width and is_unassigned[y, x]:
                    dx = flow[0, y, x] - flow[0, reference_y, reference_x]
                    dy = flow[1, y, x] - flow[1, reference_y, reference_x]
                    if dx * dx + dy * dy <= radii[reference_y, reference_x] ** 2:
                        is_unassigned[y, x] = False
                        pixels[pixel_count] = y * width + x
                        pixel_count += 1
        region_count += 1
        offsets[region_count] = pixel_count
    return pixels[:pixel_count], offsets[: region_count + 1]
