"""One level of the image pyramid, with the steps that improve a motion field on it.

`kernels.cpu.flow_variational` defines the layout of a motion field. Distances are in pixels of the level, and
brightness is a fraction of the current image's mean. The constants were tuned on simulated scenes.
"""

from __future__ import annotations

import math

import numpy as np

from spikeline.stages.kernels.cpu import flow_matching, flow_variational
from spikeline.stages.kernels.cpu.flow_variational import EPSILON, OUTSIDE, compute_residuals
from spikeline.stages.kernels.cpu.planes import filter_planes

# A pair is the value at full resolution, and its factor for each coarser level.
BLUR_SIGMA = (0.75, 1.24)
PATTERN_BLUR_SIGMA, PATTERN_NOISE = 1.9, 0.038  # the largest additional blur, and the pixel noise that reaches it
MIN_NOISE = 0.011  # added in quadrature to the estimated noise
MEDIAN_TO_SIGMA = 1.48  # the standard deviation of Gaussian noise whose median magnitude is 1
SAMPLE_COUNT = 1500  # approximately how many pixels the frame's statistics are computed from
MIN_GAIN_BRIGHTNESS, MAX_GAIN = 0.1, 2  # the darkest pixel that measures flicker, and the largest correction per level

# The discrete steps. A brightness error has a cost of 0.5 at the tolerance, and of at most 1.
NOISE_TOLERANCE = 0.85  # in standard deviations of the noise
SHIFT_TOLERANCE = (0.45, 0.81)  # the misalignment whose error is added to the tolerance
BOUNDARY_COST = (6.0, 1.53)  # for each pixel of a boundary between two motions, in a smooth region
BOUNDARY_EDGE = 0.024  # the image difference that halves that cost
MIN_BOUNDARY_FRACTION = 0.062  # the fraction of that cost that remains at the strongest edge
# `flow_matching.SelectionSettings` describes these.
MERGE_DISTANCE = (0.65, 0.259)
OUTSIDE_COST, CHANGE_COST = 0.44, 0.032
PRIOR_COST, PRIOR_RADIUS = (0.054, 1.58), (2.9, 0.72)
ROW_BOUNDARY_SCALE = 14.0

# The variational step.
NOISE_OUTLIER = 10.0  # the brightness error that halves a pixel's weight, in standard deviations of the noise
SHIFT_OUTLIER = 0.11  # the misalignment whose error is added to that
SMOOTHNESS = (4.5, 0.263)
OFFSET_SMOOTHNESS = (26.0, 4.71)  # relative to the smoothness of the velocity
LINEAR_JUMP, BREAKING_JUMP, LINK_EDGE = 0.024, 2.6, 0.49  # see `flow_variational.compute_link_weights`
RELAXATION = 1.7

# The dominant motion.
DOMINANT_RADII = (0.5, 0.35, 0.18)  # the inlier radius in each iteration of the fit
# These limit the weight of a strong edge more than in the variational step, so that one object cannot tilt the fit.
DOMINANT_NOISE_OUTLIER, DOMINANT_SHIFT_OUTLIER = 1.5, 0.3
DOMINANT_FLOW_WEIGHT = 0.034  # see `flow_variational.sum_affine_equations`
DOMINANT_BONUS = 0.043  # subtracted from its cost
DOMINANT_DISTANCE_COST, DOMINANT_DISTANCE = 0.047, 2.0  # added far from the local motion, and half at this distance
DOMINANT_BOUNDARY_SCALE = 2.2  # the factor of `BOUNDARY_COST`


class PyramidLevel:
    """The current image and its one or two neighbors in time, at one resolution."""

    def __init__(self, images: np.ndarray, index: int, pattern_noise: float) -> None:
        """Prepare the images and their derivatives.

        Args:
            images: float32 (image, y, x): the current, the previous and optionally the next image.
            index: 0 at full resolution; it increases by 1 when the resolution halves.
            pattern_noise: The standard deviation of the noise of single pixels at full resolution.
        """
        self._index = index
        self.shape = height, width = images.shape[1:]
        # A fixed pattern matches best with zero flow, so it must be blurred until the scene dominates.
        pattern_sigma = min(PATTERN_BLUR_SIGMA * pattern_noise / PATTERN_NOISE, PATTERN_BLUR_SIGMA) / 2**index
        sigma = math.hypot(self._scale(BLUR_SIGMA), pattern_sigma)
        radius = int(2.5 * sigma) + 1
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1, dtype=np.float32) / sigma) ** 2)
        self._images = filter_planes(images, taps / taps.sum())
        stride = max(1, math.isqrt(height * width // SAMPLE_COUNT))
        rows, columns = (slice(min(stride, side) // 2, None, stride) for side in self.shape)
        self._samples = ..., rows, columns
        padded = np.pad(self._images[0], 1, "edge")
        following = np.stack([padded[1:-1, 2:], padded[2:, 1:-1]])
        self._gradient = (following - np.stack([padded[1:-1, :-2], padded[:-2, 1:-1]])) / 2
        self._squared_gradient = self._gradient[0] ** 2 + self._gradient[1] ** 2
        edges = (following - self._images[0]) ** 2 + BOUNDARY_EDGE**2
        self._penalties = self._scale(BOUNDARY_COST) * (MIN_BOUNDARY_FRACTION + BOUNDARY_EDGE**2 / edges)

    def measure_gains(self, motion: np.ndarray) -> np.ndarray:
        """Return the brightness of each image relative to the current one, as float32 (image, 1, 1)."""
        gains = np.ones((len(self._images), 1, 1), np.float32)
        image = self._images[0][self._samples]
        for index, residuals in enumerate(compute_residuals(self._images, motion)[self._samples], 1):
            if (is_valid := (residuals < OUTSIDE) & (image > MIN_GAIN_BRIGHTNESS)).any():
                gains[index] = 1 + np.median(residuals[is_valid] / image[is_valid])
        return gains.clip(1 / MAX_GAIN, MAX_GAIN)

    def select_motions(self, motion: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Return `motion` with each pixel's best motion among those nearby and the velocity in `prior`, (2, y, x)."""
        residuals = compute_residuals(self._images, motion)
        tolerance = self._compute_tolerance(residuals)
        settings = flow_matching.SelectionSettings(
            has_prior_label=self._index > 0,  # the first estimate is too coarse for full resolution
            merge_distance=np.float32(self._scale(MERGE_DISTANCE)),
            outside_cost=np.float32(OUTSIDE_COST),
            change_cost=np.float32(CHANGE_COST),
            prior_cost=np.float32(self._scale(PRIOR_COST)),
            prior_radius=np.float32(self._scale(PRIOR_RADIUS)),
            row_scale=np.float32(ROW_BOUNDARY_SCALE),
        )
        costs = _compute_costs(residuals, tolerance, np.float32(OUTSIDE_COST))
        return flow_matching.select_motions(self._images, tolerance, self._penalties, motion, costs, prior, settings)

    def solve_variational(self, motion: np.ndarray, iteration_count: int, *, solve_offset: bool) -> np.ndarray:
        """Return `motion` after one linearized step of a robust brightness and smoothness energy."""
        residuals = compute_residuals(self._images, motion)
        noise_variance = self._estimate_noise_variance(residuals)
        weights = _compute_data_weights(
            residuals, NOISE_OUTLIER**2 * noise_variance + SHIFT_OUTLIER**2 * self._squared_gradient
        )
        weights /= self._scale(SMOOTHNESS)
        scales = np.array([LINEAR_JUMP, BREAKING_JUMP, LINK_EDGE], np.float32) ** -2
        image, flat_motion = self._images[0].reshape(-1), motion.reshape(4, -1)
        links = np.stack(
            [flow_variational.compute_link_weights(image, flat_motion, step, scales) for step in (1, self.shape[1])]
        ).reshape(2, *self.shape)
        links[0, :, -1] = 0

        def solve_field(field: np.ndarray, residual: np.ndarray, weight: np.ndarray) -> np.ndarray:
            return flow_variational.solve_field(
                field, self._gradient, residual, weight, links, iteration_count, np.float32(RELAXATION)
            )

        velocity, offset = motion[:2], motion[2:]
        if len(residuals) == 1:
            return np.concatenate([solve_field(velocity, residuals[0], weights[0]), offset])
        total_weight = weights[0] + weights[1] + EPSILON
        if solve_offset:  # the velocity cancels in the sum of the two residuals
            weight = weights[0] * weights[1] / total_weight * (4 / self._scale(OFFSET_SMOOTHNESS))
            offset = solve_field(offset, (residuals[0] + residuals[1]) / 2, weight)
            residuals += (self._gradient * (offset - motion[2:])).sum(0)
        residual = (weights[0] * residuals[0] - weights[1] * residuals[1]) / total_weight
        return np.concatenate([solve_field(velocity, residual, total_weight), offset])

    def apply_dominant_motion(self, motion: np.ndarray) -> np.ndarray:
        """Fit one affine motion to the frame, and use it in the regions where it matches about as well as `motion`.

        It is usually the background's motion, and is more precise than a local estimate where there is little texture.
        """
        residuals = compute_residuals(self._images, motion)
        dominant = self._fit_affine_motion(motion, residuals)
        tolerance = self._compute_tolerance(residuals)
        costs = _compute_costs(residuals, tolerance, np.float32(OUTSIDE_COST))
        differences = _compute_costs(compute_residuals(self._images, dominant), tolerance, costs) - costs
        # Without the distance term, the dominant motion would replace that of every object that has no texture.
        distances = (dominant[0] - motion[0]) ** 2 + (dominant[1] - motion[1]) ** 2
        differences += DOMINANT_DISTANCE_COST * distances / (distances + DOMINANT_DISTANCE**2) - DOMINANT_BONUS
        totals = flow_matching.aggregate_differences(
            differences / DOMINANT_BOUNDARY_SCALE, self._penalties, np.float32(ROW_BOUNDARY_SCALE)
        )
        return np.where(np.ascontiguousarray(totals < 0), dominant, motion)

    def _fit_affine_motion(self, motion: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return the motion field of a robust affine fit, with the brightness error linearized at `motion`."""
        y, x = (np.linspace(-1, 1, side, dtype=np.float32) for side in self.shape)
        noise_variance = self._estimate_noise_variance(residuals)
        coordinates, motion, residuals, gradient, squared_gradient = (
            values[self._samples]
            for values in (np.stack(np.meshgrid(x, y)), motion, residuals, self._gradient, self._squared_gradient)
        )
        weights = _compute_data_weights(
            residuals, DOMINANT_NOISE_OUTLIER**2 * noise_variance + DOMINANT_SHIFT_OUTLIER**2 * squared_gradient
        )
        fits = []
        for residual, weight, sign in zip(residuals, weights, (1, -1), strict=False):
            flow = motion[2:] + sign * motion[:2]
            samples = np.stack([*coordinates, *flow, *gradient, residual, weight], -1).reshape(-1, 8)
            affine = np.zeros((2, 3))
            affine[:, 2] = np.median(flow, (1, 2))
            for radius in DOMINANT_RADII:
                equations = flow_variational.sum_affine_equations(samples, affine, radius, DOMINANT_FLOW_WEIGHT)
                affine = np.linalg.lstsq(equations[:, :6], equations[:, 6])[0].reshape(2, 3)
            fits.append(affine)
        previous, following = fits if len(fits) == 2 else (fits[0], -fits[0])
        coefficients = (np.concatenate([previous - following, previous + following]) / 2).astype(np.float32)
        x_factor, y_factor, constant = coefficients.T[:, :, None, None]
        return x_factor * x + (y_factor * y[:, None] + constant)

    def _estimate_noise_variance(self, residuals: np.ndarray) -> float:
        errors = np.abs(residuals[self._samples])
        errors = errors[errors < OUTSIDE]
        return (MEDIAN_TO_SIGMA * float(np.median(errors)) if errors.size else 0) ** 2 + MIN_NOISE**2

    def _compute_tolerance(self, residuals: np.ndarray) -> np.ndarray:
        noise_variance = self._estimate_noise_variance(residuals)
        return NOISE_TOLERANCE**2 * noise_variance + self._scale(SHIFT_TOLERANCE) ** 2 * self._squared_gradient

    def _scale(self, constant: tuple[float, float]) -> float:
        return constant[0] * constant[1] ** self._index


def estimate_pixel_noise(image: np.ndarray) -> float:
    """Return the standard deviation of the independent noise in `image`, (y, x), or 0 if a side is under 3 pixels.

    The product of the second differences along x and y removes edges and smooth texture (Immerkær 1996).
    """
    if min(image.shape) < 3:
        return 0
    rows = image[:-2:4] - 2 * image[1:-1:4] + image[2::4]
    return MEDIAN_TO_SIGMA * float(np.median(np.abs(rows[:, :-2:4] - 2 * rows[:, 1:-1:4] + rows[:, 2::4]))) / 6


def repeat_pixels(planes: np.ndarray, factor: int, shape: tuple[int, ...]) -> np.ndarray:
    """Enlarge `planes`, (plane, y, x), by `factor` without interpolation, and crop the result to `shape`."""
    return np.ascontiguousarray(planes.repeat(factor, 2).repeat(factor, 1)[:, : shape[0], : shape[1]])


def _compute_costs(residuals: np.ndarray, tolerance: np.ndarray, outside_cost: np.float32 | np.ndarray) -> np.ndarray:
    """Return each pixel's lower cost of the two neighbors, or `outside_cost` if neither flow ends inside the frame."""
    errors = (residuals**2).min(0)
    return np.where(errors >= OUTSIDE**2, outside_cost, errors / (errors + tolerance))


def _compute_data_weights(residuals: np.ndarray, squared_scale: np.ndarray) -> np.ndarray:
    """Return Cauchy weights. That of the worse neighbor is lowered further, because it is probably occluded."""
    weights = 1 / (residuals**2 + squared_scale)
    weights *= residuals < OUTSIDE
    return weights * weights / (weights.max(0) + EPSILON)
