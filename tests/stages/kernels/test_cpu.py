"""Compares each Numba kernel with its reference implementation, which is what runs outside inference mode."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from spikeline.stages.data.spikes import INTERVAL_TABLE, Intervals
from spikeline.stages.kernels.cpu import layout as cpu_layout
from spikeline.stages.kernels.cpu import packed_bits, sampling
from spikeline.stages.networks import clip_features, layers, warping
from spikeline.stages.networks.raft import correlation
from spikeline.stages.runtime import conv_fusion
from tests.support.network_stages import pack_spikes

SIZES = [(1, 1), (1, 9), (7, 1), (13, 22)]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_conv_with_random_statistics(*sizes, **options):
    conv = layers.Conv(*sizes, **options).eval().requires_grad_(False)
    for name, tensor in conv.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if "var" in name else tensor.normal_()
    return conv


@pytest.mark.parametrize(
    ("sizes", "options", "expected_class"),
    [
        ((64, 64), {"bias": False}, conv_fusion.WinogradConv),
        ((16, 96), {"relu": True, "dilation": 2}, conv_fusion.WinogradConv),
        ((96, 4), {"norm": True, "dilation": 3}, conv_fusion.WinogradConv),
        ((40, 48), {"relu": True}, conv_fusion.OneDnnConv),
        ((16, 16), {"groups": 16, "norm": True}, conv_fusion.OneDnnConv),
        ((24, 8, 1), {"norm": True, "relu": True}, conv_fusion.OneDnnConv),
    ],
)
def test_fused_convolution_matches_unfused(sizes, options, expected_class):
    conv = make_conv_with_random_statistics(*sizes, **options)
    selected = conv_fusion.fuse_convolutions(nn.Sequential(conv), torch.float32, "cpu")[0]
    assert isinstance(selected, expected_class)
    for size in [*SIZES, (33, 70)]:
        x, shortcut = torch.randn(3, sizes[0], *size), torch.randn(3, sizes[1], *size)
        for fused in (selected, conv_fusion.FusedConv(conv, torch.float32)):
            assert_close(fused(x), conv(x), atol=2e-4, rtol=0)
            assert_close(fused(x, shortcut), conv(x, shortcut), atol=2e-4, rtol=0)


def test_winograd_rejects_mismatched_shapes():
    fused = conv_fusion.WinogradConv(make_conv_with_random_statistics(32, 16), torch.float32)
    with pytest.raises(ValueError, match="does not fit"):
        fused(torch.zeros(1, 16, 4, 4))
    with pytest.raises(ValueError, match="does not fit"):
        fused(torch.zeros(1, 32, 4, 4), torch.zeros(1, 16, 1, 1))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("flow_std", [0.5, 30])
def test_warps_match_reference(size, flow_std):
    image, flow = torch.randn(2, 3, *size), torch.randn(2, 2, *size) * flow_std
    for mode in ("bilinear", "bicubic"):
        assert_close(sampling.warp_image(image, flow, mode), warping.warp_image(image, flow, mode), atol=1e-4, rtol=0)
    flow_scales = torch.tensor([-0.9, 0, 0.3])
    assert_close(
        sampling.warp_channels(image, flow, flow_scales),
        warping.warp_channels(image, flow, flow_scales),
        atol=1e-4,
        rtol=0,
    )
    full_size = 2 * size[0], 2 * size[1]
    packed_arguments = (
        torch.randn(2, 4 * 19, *size),
        torch.randn(2, 2, *full_size) * flow_std,
        torch.rand(2, 1, *full_size),
    )
    assert_close(
        sampling.warp_packed_features(*packed_arguments),
        warping.warp_packed_features(*packed_arguments),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("extreme_value", [torch.nan, torch.inf, -1e30])
def test_extreme_flow_reads_within_bounds(extreme_value):
    image, flow = torch.ones(1, 4, 6, 6), torch.full((1, 2, 6, 6), extreme_value)
    for mode in ("bilinear", "bicubic"):
        assert_close(sampling.warp_image(image, flow, mode), image)
    assert_close(sampling.warp_packed_features(image[..., :3, :3], flow, image[:, :1]), image[..., :3, :3])
    assert not sampling.correlate_features(image, image, flow[:, 0], flow[:, 1], 3).any()


def look_up_all_pairs_volume(queries, keys, flow, radius):
    """Compute the correlations as RAFT does: build the all-pairs volume, pool it, then sample it."""
    volume = torch.einsum("bchw,bcyx->bhwyx", queries, keys).flatten(0, 2)[:, None]
    steps = torch.arange(-radius, radius + 1)
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    centers = torch.stack(warping.compute_target_coordinates(flow), -1).view(-1, 1, 1, 2) + 0.5
    windows = []
    for scale in (1, 2):
        level = F.avg_pool2d(volume, scale)
        grid = (centers / scale + offsets) * 2 / torch.tensor(level.shape[:1:-1]) - 1
        windows.append(F.grid_sample(level, grid, align_corners=False).view(*flow[:, 0].shape, -1))
    return torch.cat(windows, 3).permute(0, 3, 1, 2)


@pytest.mark.parametrize(("channels", "size"), [(35, (9, 12)), (2, (21, 18))], ids=["all pairs", "gathered"])
@pytest.mark.parametrize("use_kernel", [False, True])
def test_correlations_match_all_pairs_volume(channels, size, use_kernel):
    (queries, keys), flow = torch.randn(2, 2, channels, *size), torch.randn(2, 2, *size) * 5
    with torch.inference_mode(use_kernel):
        actual = correlation.look_up_correlations(queries, correlation.build_pyramid(keys, 2), flow, 3)
    assert_close(actual, look_up_all_pairs_volume(queries, keys, flow, 3), atol=2e-4, rtol=0)


@pytest.mark.parametrize("size", [(2, 2), (4, 22), (6, 300)])
def test_space_to_depth_matches_reference(size):
    spikes, rates = torch.randint(2, (2, 21, *size), dtype=torch.uint8), torch.rand(2, 21, *size)
    inputs = spikes, rates, torch.rand(2, 1, *size)
    assert_close(cpu_layout.compute_subclip_features(*inputs), clip_features.compute_subclip_features(*inputs))
    for tensors in ([rates[:, :2]], [rates, rates[:, 3:4]]):
        assert torch.equal(cpu_layout.concat_space_to_depth(*tensors), layers.concat_space_to_depth(*tensors))
    assert torch.equal(layers.depth_to_space(layers.space_to_depth(rates)), rates)


@pytest.mark.parametrize("size", [(1, 1), (8, 16), (5, 16), (11, 21)])
def test_padding_packed_spikes_replicates_edges(size):
    fired = np.random.default_rng(0).random((30, *size)) < 0.3
    spikes, margins = pack_spikes(fired), ((0, 0), (0, -size[0] % 8), (0, -size[1] % 8))
    assert np.array_equal(spikes.padded().tensor("cpu"), np.pad(fired, margins, "edge"))
    intervals = Intervals(spikes.readouts, spikes)
    assert np.allclose(1 / intervals.padded().rates("cpu"), np.pad(intervals.numpy(), margins, "edge"))


@pytest.mark.parametrize("rate", [0.01, 0.3, 1])
def test_intervals_of_a_subrange_match_the_full_range(rate):
    packed = pack_spikes(np.random.default_rng(0).random((900, 3, 16)) < rate).packed
    all_intervals = packed_bits.compute_intervals(packed, range(900), INTERVAL_TABLE)
    for indices in (range(1), range(440, 461, 5), range(899, 900)):
        assert np.array_equal(packed_bits.compute_intervals(packed, indices, INTERVAL_TABLE), all_intervals[indices])
