"""The stages that demosaic, and their kernels."""

import numpy as np
import pytest
import torch

import spikeline
from spikeline.core.bayer import BAYER_PATTERNS, get_red_position, sample_mosaic
from spikeline.core.series import FULL_SCALE
from spikeline.stages.kernels.cpu.mosaic import interpolate_mosaic
from spikeline.stages.networks.demosaic.demosaic_net import compute_differences, interpolate_cells
from spikeline.stages.networks.demosaic.features import merge_cells, pad_mosaic, split_cells, sum_along_trajectories
from tests.support.mosaics import render_color_light
from tests.support.recordings import integrate_and_fire

BOTH_METHODS_GRAPH = {
    "extends": "reconstruct-fast",
    "stages": {"linear": {"type": "linear_demosaic", "inputs": {"image": "image"}}},
    "save": ["image", "linear"],
}


@pytest.mark.parametrize("pattern", BAYER_PATTERNS)
def test_linear_kernel_equals_the_filters_of_the_network(pattern):
    codes = np.random.default_rng(0).integers(FULL_SCALE, size=(2, 11, 14), dtype=np.uint16)
    cells = split_cells(pad_mosaic(torch.from_numpy(codes.astype(np.float32)), pattern)[..., None])[..., 0]
    top, left = get_red_position(pattern)
    expected = merge_cells(interpolate_cells(cells)[..., :12].unflatten(3, (4, 3)))[:, top : top + 11, left : left + 14]
    actual = interpolate_mosaic(codes, top, left)
    np.testing.assert_allclose(actual[:, 2:-2, 2:-2], expected.clamp(0, FULL_SCALE)[:, 2:-2, 2:-2], atol=0.6)
    np.testing.assert_array_equal(sample_mosaic(actual, pattern), codes)


def test_kernels_equal_their_references():
    torch.manual_seed(0)
    blocks, velocity = tuple(torch.rand(2, 3, 10, 12)), torch.randn(2, 5, 6) * torch.tensor([0, 0.3, 1, 1, 1, 9])
    for function, arguments in (
        (sum_along_trajectories, (velocity, blocks, torch.arange(-3.0, 3), torch.rand(2, 6).round(decimals=0))),
        (compute_differences, (torch.rand(2, 3, 5, 3, 4, 4), torch.rand(2, 3, 5, 3, 4), torch.rand(2, 3, 5, 32), 0.1)),
    ):
        expected = function(*arguments)
        with torch.inference_mode():
            torch.testing.assert_close(function(*arguments), expected)


def compute_errors(light, pattern):
    """Return the RMS errors of the network and of the linear filters at read-out 60, without a border of 4 pixels."""
    spikes = integrate_and_fire(sample_mosaic(light, pattern))
    outputs = spikeline.compute(BOTH_METHODS_GRAPH, spikes, bayer=pattern, executor="local")
    truth = (light[60] + light[61]) / 2  # read-out t holds the light of (t - 1, t]
    return [
        np.sqrt(np.mean((outputs[name].sel(readout=60).values - truth)[4:-4, 4:-4] ** 2))
        for name in ("image", "linear")
    ]


@pytest.mark.parametrize("pattern", ["BGGR", "GRBG"])
def test_motion_recovers_colored_detail_that_no_single_image_holds(pattern):
    light = render_color_light(121, (45, 39), period=4)
    t, _, x = np.ogrid[:121, :39, :45]
    light[..., 0] *= 1 + 0.3 * np.sin(1.9 * (x + 0.13 * t))  # above the Nyquist frequency of the red plane
    network_error, linear_error = compute_errors(light, pattern)
    assert network_error < 0.6 * linear_error


@pytest.mark.parametrize(("rates", "size"), [((0.5, 0.25, 0.125), (2, 2)), ((0.01, 0.02, 0.5), (19, 22))])
def test_uniform_color_keeps_its_rates(rates, size):
    spikes = integrate_and_fire(sample_mosaic(np.broadcast_to(rates, (241, *size, 3)), "GBRG"))
    options = {"bayer": "GBRG", "stride": 100, "layout": "thw", "executor": "local"}
    image = spikeline.compute("reconstruct-fast", spikes, **options)["image"].sel(readout=120)
    np.testing.assert_allclose(image, np.broadcast_to(rates, image.shape), atol=0.002)
