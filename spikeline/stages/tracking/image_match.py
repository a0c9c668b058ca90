"""Measures how well a flow explains the change between consecutive images.

Positions and flows are in *cells* of 2x2 pixels. Brightness is a fraction of the current image's mean.
"""

from __future__ import annotations

import numpy as np

from spikeline.stages.kernels.cpu.flow_variational import OUTSIDE, compute_residuals
from spikeline.stages.kernels.cpu.planes import downsample_planes, filter_planes
from spikeline.stages.kernels.cpu.translation import search_translation, sum_translation_equations
from spikeline.stages.optical_flow.pyramid_level import MAX_GAIN, MEDIAN_TO_SIGMA, MIN_GAIN_BRIGHTNESS
from spikeline.stages.optical_flow.refinement import MIN_MEAN_RATE

CELL_SIDE = 2  # pixels
CELL_TAPS, PIXEL_TAPS = np.array([[0.15, 0.7, 0.15], [0.22, 0.56, 0.22]], np.float32)  # the blur at each resolution
SAMPLES = ..., slice(None, None, 3), slice(None, None, 3)  # the cells that the frame's statistics are computed from
MIN_NOISE = 0.004  # added in quadrature to the estimated noise
NOISE_TOLERANCE = 3.0  # the brightness error that has a cost of 0.5, in standard deviations of the noise
SHIFT_TOLERANCE = 0.12  # the misalignment whose error is added to that

SEARCH_RADIUS, SEARCH_SAMPLE_COUNT = 12, 150
FIT_STEP_COUNT, FIT_DAMPING = 4, 0.01
FIT_TOLERANCES = np.array([0.03, 0.5])  # see `sum_translation_equations`


class ImageMatch:
    """The current image and its one or two neighbors in time.

    Attributes:
        texture: float32 (y, x): from 0 where the current image's gradient is within the noise, to 1.
        costs: The result of `compute_costs` for the flow that the constructor received.
    """

    def __init__(self, images: np.ndarray, flow: np.ndarray) -> None:
        """Cancel flicker, and estimate the noise.

        Args:
            images: float32 (image, y, x) at full resolution: the current, the previous and optionally the next image.
            flow: float32 (2, y, x): the flow of each cell to the previous image.
        """
        scale = 1 / max(images[0].mean(), MIN_MEAN_RATE)
        self._cells = filter_planes(downsample_planes(images) * scale, CELL_TAPS)
        image, gains = self._cells[0][SAMPLES], np.ones((len(images), 1, 1), np.float32)
        for index, residuals in enumerate(self._compute_residuals(flow)[SAMPLES], 1):
            if (is_valid := (residuals < OUTSIDE) & (image > MIN_GAIN_BRIGHTNESS)).any():
                gains[index] = np.clip(1 + np.median(residuals[is_valid] / image[is_valid]), 1 / MAX_GAIN, MAX_GAIN)
        self._cells /= gains
        self._pixels = filter_planes(images * (scale / gains), PIXEL_TAPS)

        residuals = self._compute_residuals(flow)
        errors = np.abs(residuals[SAMPLES])
        errors = errors[errors < OUTSIDE]
        noise = np.hypot(MEDIAN_TO_SIGMA * np.median(errors) if errors.size else 0, MIN_NOISE)
        squared_noise = np.float32((NOISE_TOLERANCE * noise) ** 2) * np.maximum(self._cells[0], 1)
        y_gradient, x_gradient = np.gradient(self._cells[0])
        squared_gradient = x_gradient**2 + y_gradient**2
        self.texture = squared_gradient / (squared_gradient + squared_noise)
        self._squared_tolerance = squared_noise + SHIFT_TOLERANCE**2 * squared_gradient
        self.costs = self._convert_to_costs(residuals)

    def compute_costs(self, flow: np.ndarray) -> np.ndarray:
        """Return each cell's mismatch under `flow`: float32 (neighbor, y, x) from 0 to 1, NaN outside the frame."""
        return self._convert_to_costs(self._compute_residuals(flow))

    def search_translation(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the flow of whole cells, (2,), that best aligns the cells at `y` and `x` with the neighbors."""
        step = 1 + len(y) // SEARCH_SAMPLE_COUNT
        return search_translation(self._cells, y[::step].copy(), x[::step].copy(), SEARCH_RADIUS)

    def fit_translation(
        self, y: np.ndarray, x: np.ndarray, weights: np.ndarray, flow: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Refine `flow`, float64 (2,), which the cells at `y` and `x` share, on the images at full resolution.

        Returns:
            The flow, which is a central difference if there are two neighbors, and its `Segment.precision`.
        """
        y, x, flow = CELL_SIDE * y, CELL_SIDE * x, CELL_SIDE * flow
        for _ in range(FIT_STEP_COUNT):
            equations = sum_translation_equations(self._pixels, y, x, weights, flow, FIT_TOLERANCES)
            matrix = equations[:, :2]
            flow = flow + np.linalg.solve(matrix + (FIT_DAMPING * matrix.trace() + 1e-6) * np.eye(2), equations[:, 2])
        return flow / CELL_SIDE, max(np.linalg.eigvalsh(matrix)[0], 0)

    def _compute_residuals(self, flow: np.ndarray) -> np.ndarray:
        return compute_residuals(self._cells, np.concatenate([flow, np.zeros_like(flow)]))

    def _convert_to_costs(self, residuals: np.ndarray) -> np.ndarray:
        squares = residuals * residuals
        return np.where(residuals < OUTSIDE, squares / (squares + self._squared_tolerance), np.float32(np.nan))


def compute_evidence(costs: np.ndarray, other_costs: np.ndarray) -> np.ndarray:
    """Return how much lower `costs` is than `other_costs`: (y, x) from -1 to 1, a mean over the visible neighbors."""
    differences = other_costs - costs
    is_visible = ~np.isnan(differences)
    return np.where(is_visible, differences, 0).sum(0) / np.maximum(is_visible.sum(0, np.float32), 1)


def compute_local_mean(plane: np.ndarray, side: int) -> np.ndarray:
    """Return the mean of `plane`, (y, x), in a square with an odd `side` around each cell, as float32."""
    return filter_planes(plane[None], np.full(side, 1 / side, np.float32))[0]


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return the cells within `radius` of `mask`, bool (y, x), along both axes."""
    return compute_local_mean(mask, 2 * radius + 1) > 0
