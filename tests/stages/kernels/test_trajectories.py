"""The CPU kernels of the `fast` stage agree with their references in torch."""

import numpy as np
import pytest
import torch

from spikeline.stages.kernels.cpu.planes import downsample_planes
from spikeline.stages.networks.fast import blend_net, motion
from spikeline.stages.networks.fast.trajectories import average_along_trajectories, blur, downsample


def assert_kernel_matches_reference(function, *arguments):
    with torch.inference_mode():
        actual = function(*arguments)
    torch.testing.assert_close(actual, function(*arguments), atol=1e-4, rtol=1e-4)


def make_trajectory_inputs(height, width):
    torch.manual_seed(0)
    weights = torch.rand(3, 10) * (torch.rand(3, 10) < 0.6)
    weights[:, 5] = 1  # time 0, so that every window has some coverage
    return tuple(torch.rand(5, 2, height, width)), torch.arange(-5.0, 5), weights


@pytest.mark.parametrize("shape", [(2, 2), (5, 9), (12, 40)])
@pytest.mark.parametrize("speed_deviation", [0, 0.02, 3])  # consecutive pixels, a mixture, and gathers
def test_trajectory_means_match_reference(shape, speed_deviation):
    inputs = make_trajectory_inputs(*shape)
    velocity = torch.tensor([0.5, -0.3])[:, None, None] + speed_deviation * torch.randn(2, *shape)
    assert_kernel_matches_reference(average_along_trajectories, velocity, *inputs)


@pytest.mark.parametrize("speed", [torch.nan, torch.inf, -1e30])
def test_invalid_velocity_has_no_coverage(speed):
    blocks, times, weights = make_trajectory_inputs(4, 11)
    with torch.inference_mode():
        _, coverage = average_along_trajectories(torch.full((2, 4, 11), speed), blocks, times + 0.5, weights)
    assert not coverage.any()


def test_blocks_of_another_size_are_rejected():
    with torch.inference_mode(), pytest.raises(ValueError, match="shape"):
        average_along_trajectories(torch.zeros(2, 4, 12), *make_trajectory_inputs(4, 11))


@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 3, 6, 30), (2, 4, 70)])
def test_blur_and_downsampling_match_reference(shape):
    planes = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    assert_kernel_matches_reference(blur, planes, 1.75)
    assert_kernel_matches_reference(downsample, planes)


def test_downsampling_repeats_the_last_pixel_of_an_odd_side():
    planes = np.arange(9, dtype=np.float32).reshape(1, 3, 3)
    np.testing.assert_array_equal(downsample_planes(planes), [[[2, 3.5], [6.5, 8]]])


def test_motion_kernels_match_reference():
    torch.manual_seed(0)
    (means, coverage), velocity = torch.rand(2, 3, 5, 19) * 0.9 + 0.1, torch.randn(2, 5, 19)
    arguments = means, coverage, velocity, 6, 0.3, 0.05
    assert_kernel_matches_reference(motion.compute_normal_terms, *arguments)
    sums = blur(motion.compute_normal_terms(*arguments), 1.0)
    assert_kernel_matches_reference(motion.solve_normal_equations, sums, velocity, 3e-3)
    assert_kernel_matches_reference(motion.compute_relative_change, means, coverage, 0.02, 0.05)


def test_blend_kernels_match_reference():
    torch.manual_seed(0)
    (weights, inputs), (image, sharpening) = torch.randn(2, 2, 64, 3, 5), torch.rand(2, 2, 1, 6, 10)
    scales, selection = torch.rand(2, 2, 6, 10), torch.tensor(blend_net.SELECTION).float()
    assert_kernel_matches_reference(blend_net.blend_planes, weights, inputs, image, scales, selection)
    assert_kernel_matches_reference(blend_net.apply_predicted_filter, weights[:, :24], image, scales, sharpening)
