"""Metrics of saliency maps, (y, x) from 0 to 1, against boolean masks. Maps are not min-max normalized."""

from __future__ import annotations

from itertools import product

import numpy as np

from spikeline.learning.evaluation.metrics.running_mean import RunningMeans

BETA_SQUARED = 0.3
THRESHOLD_COUNT = 255


class SaliencyScores(RunningMeans):
    """Running saliency metrics. Maximum and mean F are those of the mean curve, so all maps share a threshold."""

    def add_maps(self, maps: np.ndarray, masks: np.ndarray) -> SaliencyScores:
        """Add `maps`, float (item, y, x) from 0 to 1, with their bool `masks`, and return this object."""
        for values, mask in zip(maps, masks, strict=True):
            saliency = values.astype(np.float64)
            self.add_scores(
                mae=compute_mae(saliency, mask),
                curve=compute_f_curve(saliency, mask),
                s_measure=compute_s_measure(saliency, mask),
            )
        return self

    def get_means(self) -> dict[str, float]:
        means = super().get_means()
        curve = np.asarray(means["curve"])
        f_measures = {"max_f": float(curve.max()), "mean_f": float(curve.mean())}
        return {"mae": means["mae"], **f_measures, "s_measure": means["s_measure"]}


def compute_mae(saliency: np.ndarray, mask: np.ndarray) -> float:
    """Return the mean absolute error of `saliency` against `mask`."""
    return float(np.abs(saliency - mask).mean())


def compute_f_curve(saliency: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the F-measure of `saliency`, quantized to 8 bits, at each threshold from 255 down to 1."""
    levels = np.rint(saliency * THRESHOLD_COUNT).astype(np.uint8)
    true_positives = np.bincount(levels[mask], minlength=THRESHOLD_COUNT + 1)[:0:-1].cumsum()
    predicted_positives = np.bincount(levels.ravel(), minlength=THRESHOLD_COUNT + 1)[:0:-1].cumsum()
    return (1 + BETA_SQUARED) * true_positives / (BETA_SQUARED * mask.sum() + predicted_positives.clip(1))


def compute_s_measure(saliency: np.ndarray, mask: np.ndarray) -> float:
    """Return the structure measure (Fan et al. 2017): the mean of an object score and a region score."""
    if mask.all() or not mask.any():
        return 1 - compute_mae(saliency, mask)
    object_score = _compute_object_score(saliency[mask]) + _compute_object_score(1 - saliency[~mask])
    row, column = np.argwhere(mask).mean(0).round().astype(int) + 1
    quadrants = product((np.s_[:row], np.s_[row:]), (np.s_[:column], np.s_[column:]))
    region_score = sum(
        _compute_region_score(saliency[region], mask[region]) for region in quadrants if mask[region].size
    )
    return max(0.0, (object_score + region_score) / (2 * mask.size))


def _compute_object_score(values: np.ndarray) -> float:
    """Return how uniformly close to 1 `values` are, weighted by their count."""
    deviation = values.std(ddof=1) if values.size > 1 else 0
    return float(values.size * 2 * values.mean() / (values.mean() ** 2 + 1 + deviation))


def _compute_region_score(saliency: np.ndarray, mask: np.ndarray) -> float:
    """Return the SSIM of one region, without the stabilizing constants, weighted by the region's area."""
    x, y = saliency.mean(), mask.mean()
    numerator = 4 * x * y * ((saliency - x) * (mask - y)).mean()
    denominator = (x * x + y * y) * (saliency.var() + mask.var())
    return float(mask.size * (numerator / denominator if denominator else 1))
