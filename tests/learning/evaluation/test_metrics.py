import numpy as np
import pytest
import torch
from scipy.spatial.distance import euclidean
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from spikeline.learning.evaluation.metrics import image as image_metrics
from spikeline.learning.evaluation.metrics.saliency import SaliencyScores, compute_s_measure
from tests.learning.evaluation.saliency_cases import PYSODMETRICS_SCORES, make_saliency_cases


@pytest.mark.parametrize(
    ("metric", "reference_metric"),
    [(image_metrics.compute_psnr, peak_signal_noise_ratio), (image_metrics.compute_ssim, structural_similarity)],
)
def test_image_metrics_match_scikit_image(metric, reference_metric):
    rng = np.random.default_rng(0)
    target = rng.random((3, 23, 31)).cumsum(2) / 31
    images = (target + rng.normal(size=target.shape) * np.array([0.003, 0.05, 0.5])[:, None, None]).clip(0, 1)
    expected = [reference_metric(a, b, data_range=1) for a, b in zip(target, images, strict=True)]
    assert metric(torch.from_numpy(images), torch.from_numpy(target)).tolist() == pytest.approx(expected, abs=1e-9)


def test_psnr_of_identical_images_is_finite():
    assert image_metrics.compute_psnr(torch.ones(8, 8), torch.ones(8, 8)) == pytest.approx(image_metrics.MAX_PSNR)


def test_end_point_error_matches_scipy():
    flow, target = np.random.default_rng(0).normal(size=(2, 3, 9, 11, 2))
    actual = image_metrics.compute_end_point_error(
        *(torch.from_numpy(field).movedim(-1, 1) for field in (flow, target))
    )
    assert actual.tolist() == pytest.approx(np.vectorize(euclidean, signature="(n),(n)->()")(flow, target).mean((1, 2)))


@pytest.mark.parametrize("case", make_saliency_cases())
def test_saliency_metrics_match_pysodmetrics(case):
    assert tuple(SaliencyScores().add_maps(*make_saliency_cases()[case]).get_means().values()) == pytest.approx(
        PYSODMETRICS_SCORES[case], abs=1e-8
    )


def test_s_measure_handles_empty_quadrants():
    mask = np.zeros((8, 8), bool)
    mask[-1, -1] = True
    assert compute_s_measure(mask.astype(float), mask) == pytest.approx(1)
