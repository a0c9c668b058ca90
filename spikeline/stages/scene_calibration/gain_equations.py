"""The linear system whose solution is each pixel's gain and dark rate.

To first order, a pixel deviates from the mean by log_gain + dark / rate. A match of the pixel p with the point p + flow
gives one equation: the deviation at p minus that at the point, interpolated bilinearly, is the log ratio of their
rates. A normal prior holds at zero whatever the equations do not determine.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spikeline.core.arrays import sort_neighbors
from spikeline.stages.data.calibration import HOT_PIXEL_EXCESS_RATE
from spikeline.stages.kernels.cpu.maf import blur_planes
from spikeline.stages.kernels.cpu.packed_bits import jit_kernel
from spikeline.stages.scene_calibration.matching import Matches
from spikeline.storage.readers.dat.continuity import CHI_SQUARED_MEDIAN

EQUATIONS_PER_PIXEL = 24  # those with the largest weights are kept, so memory is independent of a recording's length
MIN_EQUATION_COUNT = 3  # of a pixel whose gain is estimated
REDUNDANCY = 3  # equations that count as one, because exposures overlap and share their errors
OUTLINE_WIDTH = 2  # pixels of a still region that the matches of an adjacent moving one can include
RATE_BIN_COUNT = 8  # in which the pattern's variance is measured, to divide it between the gains and the dark rates
MAX_SAMPLE_COUNT = 200_000  # equations from which it is measured
VARIANCE_RATIO = 1.45  # of a log ratio to one pixel's deviation; the interpolation averages those at the other end
MIN_VARIANCES = np.array([0.003, 1e-5]) ** 2  # of the log gains, and of the dark rates in spikes per read-out
OUTLIER_SCORE = 2.0  # the residual, in standard deviations, that halves the weight of an equation
REWEIGHTING_COUNT, ITERATION_COUNT = 4, 25
SHADING_SIGMA = 4.0  # pixels; small errors of the equations add up to any smoother variation, so it is removed
MIN_HOT_PIXEL_SCORE = 4.0  # standard errors of a pixel's dark rate


class GainEstimate(NamedTuple):
    """The solution of `GainEquations`. Each array has shape (y, x).

    Attributes:
        gain: The relative sensitivity. It is 1 outside `is_estimated`.
        dark: The dark rate minus the mean of the pixels nearby, in spikes per read-out. It is 0 outside `is_estimated`.
        is_estimated: The mask of the pixels that the equations determine.
        is_hot: The mask of the estimated pixels that would fire in the dark.
    """

    gain: np.ndarray
    dark: np.ndarray
    is_estimated: np.ndarray
    is_hot: np.ndarray


class GainEquations:
    """The best `EQUATIONS_PER_PIXEL` equations of each pixel, in arrays of shape (y, x, slot)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._flows = np.zeros((*shape, EQUATIONS_PER_PIXEL, 2), np.float32)
        self._log_ratios, self._weights, self._reciprocal_rates = np.zeros((3, *shape, EQUATIONS_PER_PIXEL), np.float32)

    def add_matches(self, matches: Matches, rates: np.ndarray) -> None:
        """Add the equations of `matches`, whose pixels have `rates`, (y, x) in spikes per read-out."""
        y, x = np.nonzero(matches.weight)
        slots = self._weights[y, x].argmin(1)
        is_better = matches.weight[y, x] > self._weights[y, x, slots]
        y, x, slots = y[is_better], x[is_better], slots[is_better]
        self._flows[y, x, slots] = matches.flow[:, y, x].T
        self._log_ratios[y, x, slots] = matches.log_ratio[y, x]
        self._weights[y, x, slots] = matches.weight[y, x]
        self._reciprocal_rates[y, x, slots] = 1 / rates[y, x]

    def estimate_gains(self) -> GainEstimate:
        """Solve the equations by iteratively reweighted least squares."""
        has_equations = np.count_nonzero(self._weights, 2) >= MIN_EQUATION_COUNT
        is_still = ~_dilate_mask(has_equations, 1)  # excludes isolated pixels, such as dead ones
        is_estimated = has_equations & ~_dilate_mask(is_still, 1 + OUTLINE_WIDTH)
        unknowns = np.zeros((2, *is_estimated.shape))  # the log gains and the dark rates
        if not is_estimated.any():
            return GainEstimate(np.ones_like(unknowns[0]), unknowns[1], is_estimated, is_estimated)
        variances = self._estimate_prior_variances()
        for index in range(REWEIGHTING_COUNT):
            scores = self._compute_residuals(unknowns) ** 2 * self._weights
            if not index:  # the first residuals still contain the deviations of both ends
                scores /= 1 + 2 * self._weights * (variances[0] + variances[1] * self._reciprocal_rates**2)
            weights = self._weights / (REDUNDANCY + REDUNDANCY / OUTLIER_SCORE**2 * scores)
            unknowns = self._minimize_cost(weights, 1 / variances[:, None, None], unknowns)
        mean_reciprocal_rates = np.maximum(1, (weights * self._reciprocal_rates).sum(2) / (weights.sum(2) + 1e-6))
        # Unlike a thin line of the scene that moves along itself, a hot pixel is brighter than its neighbors.
        deviations = unknowns[0] + unknowns[1] * mean_reciprocal_rates
        is_brightest = deviations > sort_neighbors(deviations)[-2] + HOT_PIXEL_EXCESS_RATE
        is_hot = is_estimated & is_brightest & self._find_hot_pixels(unknowns, float(variances[0]))

        is_valid = is_estimated & ~is_hot
        sums = blur_planes(np.array([*unknowns * is_valid, is_valid], np.float32), SHADING_SIGMA)
        log_gains, dark = is_estimated * (unknowns - sums[:2] / np.maximum(sums[2], 1e-6))
        gain = np.exp(log_gains)
        gain[is_estimated] /= gain[is_valid].mean() if is_valid.any() else 1
        dark = -np.expm1(-dark * mean_reciprocal_rates) / mean_reciprocal_rates  # reverts the linearization
        return GainEstimate(gain, dark, is_estimated, is_hot)

    def _estimate_prior_variances(self) -> np.ndarray:
        """Return the variances of the log gains and of the dark rates.

        Two equations of a pixel share its deviation and not their errors, so their covariance is that of the pattern.
        Its dependence on the light divides it between the gains and the dark rates.
        """
        indices = np.flatnonzero(self._weights)
        pixels, slots = np.divmod(indices[:: len(indices) // MAX_SAMPLE_COUNT + 1], EQUATIONS_PER_PIXEL)
        counts = np.count_nonzero(self._weights, 2).flat[pixels]  # the slots are filled in order
        pairs = (EQUATIONS_PER_PIXEL * pixels + [slots, (slots + counts // 2) % counts])[:, counts > 1]
        log_ratios = self._log_ratios.flat[pairs]
        # This mean of the rates at both ends is uncorrelated with their ratio, so binning by it selects no gains.
        factors = (self._reciprocal_rates.flat[pairs] * np.exp(log_ratios / VARIANCE_RATIO)).prod(0)
        bins = np.array_split(factors.argsort(), min(RATE_BIN_COUNT, len(factors)))
        sums, differences, factors = (
            np.array([np.median(values[members]) for members in bins])
            for values in (log_ratios.sum(0) ** 2, (log_ratios[0] - log_ratios[1]) ** 2, factors)
        )
        scales = sums + differences + MIN_VARIANCES[0]
        design = np.stack([np.ones_like(factors), factors], 1) / scales[:, None]
        covariances = (sums - differences) / (4 * CHI_SQUARED_MEDIAN * scales)
        variances = np.linalg.lstsq(design, covariances)[0]
        if variances.min() < 0:  # fit the other one alone
            variances = (variances > 0) * (covariances @ design) / (design**2).sum(0)
        return np.maximum(variances, MIN_VARIANCES).astype(np.float32)

    def _compute_residuals(self, unknowns: np.ndarray) -> np.ndarray:
        return _compute_differences(self._flows, self._reciprocal_rates, unknowns) - self._log_ratios

    def _minimize_cost(self, weights: np.ndarray, precisions: np.ndarray, unknowns: np.ndarray) -> np.ndarray:
        """Take steps of the conjugate gradient method from `unknowns`, with a diagonal preconditioner."""

        def compute_gradient(values: np.ndarray, residuals: np.ndarray) -> np.ndarray:
            residuals *= weights
            return precisions * values + _scatter_terms(self._flows, self._reciprocal_rates, residuals)

        diagonal = precisions + 2 * np.array([weights.sum(2), (weights * self._reciprocal_rates**2).sum(2)])
        gradient = compute_gradient(unknowns, self._compute_residuals(unknowns))
        direction, previous_norm = np.zeros_like(unknowns), 1.0
        for _ in range(ITERATION_COUNT):
            if not (norm := (gradient**2 / diagonal).sum()):
                break
            direction = norm / previous_norm * direction - gradient / diagonal
            product = compute_gradient(direction, _compute_differences(self._flows, self._reciprocal_rates, direction))
            step = norm / (direction * product).sum()
            unknowns, gradient, previous_norm = unknowns + step * direction, gradient + step * product, norm
        return unknowns

    def _find_hot_pixels(self, unknowns: np.ndarray, gain_variance: float) -> np.ndarray:
        """Fit light / rate = (1 - dark / rate) / gain at each pixel, with the light from the matched points.

        This fit has no prior of the dark rate. That of the gain identifies it if a pixel always saw the same light.
        """
        weights, inputs = self._weights / REDUNDANCY, self._reciprocal_rates
        log_gains, dark = unknowns[..., None].astype(np.float32)
        ratios = np.exp((self._compute_residuals(unknowns) - log_gains - dark * inputs).clip(max=1))
        total_weight = weights.sum(2, np.float64) + 1 / gain_variance  # the prior is a ratio of 1 at an input of 0
        mean_input = (weights * inputs).sum(2, np.float64) / total_weight
        mean_ratio = ((weights * ratios).sum(2, np.float64) + 1 / gain_variance) / total_weight
        precision = np.maximum((weights * inputs**2).sum(2, np.float64) - total_weight * mean_input**2, 1e-6)
        slope = ((weights * inputs * ratios).sum(2, np.float64) - total_weight * mean_input * mean_ratio) / precision
        is_significant = -slope * np.sqrt(precision) > MIN_HOT_PIXEL_SCORE
        return is_significant & (-slope > HOT_PIXEL_EXCESS_RATE * (mean_ratio - slope * mean_input))


def _dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return whether any element of `mask`, bool (y, x), is set within `radius` pixels along each axis."""
    return sliding_window_view(np.pad(mask, radius), (2 * radius + 1, 2 * radius + 1)).any((2, 3))


@jit_kernel
def _locate_point(flows: np.ndarray, y: int, x: int, slot: int) -> tuple[int, int, float, float]:
    """Return the row and column of the pixel at the top left of a matched point, and the point's offsets from it."""
    height, width = flows.shape[:2]
    column, row = min(max(x + flows[y, x, slot, 0], 0), width - 1), min(max(y + flows[y, x, slot, 1], 0), height - 1)
    top, left = min(int(row), height - 2), min(int(column), width - 2)
    return top, left, row - top, column - left


@jit_kernel
def _compute_differences(flows: np.ndarray, reciprocal_rates: np.ndarray, unknowns: np.ndarray) -> np.ndarray:
    """Return the deviation of each pixel minus that of each of its matched points, float32 (y, x, slot)."""
    differences = np.zeros_like(reciprocal_rates)
    for y, x, slot in np.ndindex(differences.shape):
        if reciprocal_rates[y, x, slot] > 0:
            top, left, down, right = _locate_point(flows, y, x, slot)
            for i in range(2):
                upper = (1 - right) * unknowns[i, top, left] + right * unknowns[i, top, left + 1]
                lower = (1 - right) * unknowns[i, top + 1, left] + right * unknowns[i, top + 1, left + 1]
                factor = reciprocal_rates[y, x, slot] if i else 1
                differences[y, x, slot] += factor * (unknowns[i, y, x] - upper - down * (lower - upper))
    return differences


@jit_kernel
def _scatter_terms(flows: np.ndarray, reciprocal_rates: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Apply the transpose of `_compute_differences` to `terms`, (y, x, slot), and return float64 (2, y, x)."""
    sums = np.zeros((2, terms.shape[0], terms.shape[1]))
    for y, x, slot in np.ndindex(terms.shape):
        if reciprocal_rates[y, x, slot] > 0:
            top, left, down, right = _locate_point(flows, y, x, slot)
            for i in range(2):
                term = terms[y, x, slot] * (reciprocal_rates[y, x, slot] if i else 1)
                sums[i, y, x] += term
                sums[i, top, left] -= term * (1 - down) * (1 - right)
                sums[i, top, left + 1] -= term * (1 - down) * right
                sums[i, top + 1, left] -= term * down * (1 - right)
                sums[i, top + 1, left + 1] -= term * down * right
    return sums
