"""The flow kernels agree with direct solutions of their problems."""

from itertools import product

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from spikeline.stages.kernels.cpu import flow_matching, flow_variational
from spikeline.stages.kernels.cpu.flow_variational import OUTSIDE


def make_random_array(seed, *shape):
    return np.random.default_rng(seed).random(shape, np.float32)


def sample_plane(plane, flow):
    """Return the bilinear samples, and whether each is within half a pixel of the frame."""
    targets = np.indices(plane.shape) + flow[::-1]
    clamped = targets.clip(0, np.array(plane.shape)[:, None, None] - 1)
    return map_coordinates(plane, clamped, order=1), np.abs(targets - clamped).sum(0) < 0.5


@pytest.mark.parametrize("shape", [(9, 21), (1, 5), (5, 1)])
def test_residuals_match_bilinear_sampling(shape):
    images, motion = make_random_array(0, 3, *shape), 2 * make_random_array(1, 4, *shape) - 1
    for residual, image, sign in zip(
        flow_variational.compute_residuals(images, motion), images[1:], (1, -1), strict=True
    ):
        samples, is_inside = sample_plane(image, motion[2:] + sign * motion[:2])
        np.testing.assert_allclose(residual, np.where(is_inside, samples - images[0], OUTSIDE), atol=1e-5)


def test_average_along_flow_omits_samples_outside_the_frame():
    planes, flow = make_random_array(0, 3, 9, 21), 8 * make_random_array(1, 2, 9, 21) - 4
    scales, weights = np.float32([-0.5, 0, 1]), np.float32([1, 3, 2])
    samples, masks = np.stack(
        [sample_plane(*pair) for pair in zip(planes, scales[:, None, None, None] * flow, strict=True)], 1
    )
    expected = np.average(samples, 0, masks * weights[:, None, None])
    np.testing.assert_allclose(flow_variational.average_along_flow(planes, flow, scales, weights), expected, atol=1e-5)


def test_solver_converges_to_the_least_squares_solution():
    height, width = 4, 5
    field, gradient, links = (make_random_array(seed, 2, height, width) for seed in range(3))
    gradient -= 0.5
    links[0, :, -1] = links[1, -1] = 0
    residual, weight = make_random_array(3, height, width), 20 * make_random_array(4, height, width)
    basis = np.eye(field.size).reshape(-1, *field.shape)
    data_rows = np.sqrt(weight) * (gradient * basis).sum(1)
    link_rows = [np.sqrt(links[index]) * (np.roll(basis, -1, axis) - basis) for index, axis in enumerate((3, 2))]
    matrix = np.hstack([rows.reshape(field.size, -1) for rows in (data_rows, *link_rows)]).T
    targets = np.zeros(len(matrix))
    targets[: residual.size] = (np.sqrt(weight) * ((gradient * field).sum(0) - residual)).ravel()
    actual = flow_variational.solve_field(field, gradient, residual, weight, links, 300, np.float32(1.7))
    np.testing.assert_allclose(actual.ravel(), np.linalg.lstsq(matrix, targets)[0], atol=1e-3)


@pytest.mark.parametrize("is_row", [False, True])
def test_two_label_aggregation_is_exact_on_a_chain(is_row):
    differences, penalties = 2 * make_random_array(0, 8) - 1, make_random_array(1, 8)
    labelings = np.array(list(product((0, 1), repeat=8)))
    energies = labelings @ differences + np.abs(np.diff(labelings)) @ penalties[:-1]
    expected = [energies[labels == 1].min() - energies[labels == 0].min() for labels in labelings.T]
    shape = (1, 8) if is_row else (8, 1)
    actual = flow_matching.aggregate_differences(
        differences.reshape(shape), np.stack([penalties.reshape(shape)] * 2), np.float32(1)
    )
    np.testing.assert_allclose(actual.ravel(), expected, atol=1e-5)
