"""Compares each Triton kernel with its reference implementation, on any device that Triton runs on."""

import numpy as np
import torch
from torch.testing import assert_close

from spikeline.stages.data.spikes import RATE_TABLE
from spikeline.stages.kernels.cpu import packed_bits
from spikeline.stages.kernels.cuda import intervals as cuda_intervals
from spikeline.stages.kernels.cuda import layout as cuda_layout
from spikeline.stages.kernels.cuda import lucas_kanade as cuda_lucas_kanade
from spikeline.stages.kernels.cuda import neurons as cuda_neurons
from spikeline.stages.kernels.cuda import sampling as cuda_sampling
from spikeline.stages.kernels.cuda import trajectories as cuda_trajectories
from spikeline.stages.networks import clip_features, layers, warping
from spikeline.stages.networks.fast import trajectories
from spikeline.stages.networks.raft import correlation
from spikeline.stages.networks.sota import neurons
from spikeline.stages.networks.ssmt import flow_head
from tests.support.network_stages import pack_spikes


def assert_matches_reference(device, module, reference, *arguments, atol=1e-4):
    """Compare `reference` on the CPU with the function of the same name in `module`, on `device`."""

    def move_to_device(value):
        if isinstance(value, list | tuple):
            return [move_to_device(element) for element in value]
        return value.to(device) if torch.is_tensor(value) else value

    actual = getattr(module, reference.__name__)(*map(move_to_device, arguments))
    assert_close(actual, reference(*arguments), atol=atol, rtol=0, check_device=False)


def check_intervals(device):
    rates = np.resize([0, 1, 0.003, 0.02, 0.5], (11, 21))  # no spikes, constant spikes, and long intervals
    packed = pack_spikes(np.random.default_rng(0).random((300, 11, 21)) < rates).packed
    for length, indices in ((300, range(10, 300, 70)), (30, range(30)), (1, range(1))):
        actual = cuda_intervals.compute_intervals(
            torch.tensor(packed[:length]).to(device), indices, torch.tensor(RATE_TABLE).to(device)
        )
        assert_close(
            actual.cpu().numpy(), packed_bits.compute_intervals(packed[:length], indices, RATE_TABLE), atol=0, rtol=0
        )
    packed, indices = pack_spikes(np.random.default_rng(0).random((2200, 8, 32)) < 0.001).packed, range(1050, 1150, 33)
    actual = cuda_intervals.compute_intervals(
        torch.tensor(packed).to(device), indices, torch.tensor(RATE_TABLE).to(device)
    )
    assert_close(actual.cpu().numpy(), packed_bits.compute_intervals(packed, indices, RATE_TABLE), atol=0, rtol=0)


def check_warps(device):
    for size, flow_std in (((1, 1), 1), ((13, 22), 0.5), ((13, 22), 30)):
        image, flow = torch.randn(2, 3, *size), torch.randn(2, 2, *size) * flow_std
        for mode in ("bilinear", "bicubic"):
            assert_matches_reference(device, cuda_sampling, warping.warp_image, image, flow, mode)
        assert_matches_reference(
            device, cuda_sampling, warping.warp_channels, image, flow, torch.tensor([-0.9, 0, 0.3])
        )
        full_size = 2 * size[0], 2 * size[1]
        packed_arguments = (
            torch.randn(2, 4 * 19, *size),
            torch.randn(2, 2, *full_size) * flow_std,
            torch.rand(2, 1, *full_size),
        )
        assert_matches_reference(device, cuda_sampling, warping.warp_packed_features, *packed_arguments)
    for extreme_value in (torch.nan, torch.inf, -1e30):
        image, flow = torch.ones(1, 3, 13, 22, device=device), torch.full((1, 2, 13, 22), extreme_value, device=device)
        assert_close(cuda_sampling.warp_image(image, flow, "bicubic"), image)


def check_correlations(device):
    for size, radius in (((1, 2), 3), ((4, 5), 3), ((3, 4), 4)):
        (queries, keys), flow = torch.randn(2, 2, 35, *size), torch.randn(2, 2, *size) * 3
        assert_matches_reference(
            device,
            cuda_sampling,
            correlation.look_up_correlations,
            queries,
            correlation.build_pyramid(keys, 2),
            flow,
            radius,
        )


def check_layouts(device):
    spikes, rates = torch.randint(2, (1, 41, 6, 30), dtype=torch.uint8), torch.rand(1, 41, 6, 30)
    windows = [clip_features.extract_windows(sequence.to(device), 21) for sequence in (spikes, rates)]
    inputs = *windows, torch.rand(2, 1, 6, 30).to(device)
    assert_close(cuda_layout.compute_subclip_features(*inputs), clip_features.compute_subclip_features(*inputs))
    assert_matches_reference(
        device, cuda_layout, layers.concat_space_to_depth, torch.rand(2, 3, 6, 30), torch.rand(2, 2, 6, 30), atol=0
    )


def check_lucas_kanade(device):
    image, warped = torch.rand(2, 2, 1, 26, 31)
    assert_matches_reference(device, cuda_lucas_kanade, flow_head.compute_moments, image, warped, atol=1e-6)
    assert_matches_reference(
        device, cuda_lucas_kanade, flow_head.solve_lucas_kanade, flow_head.compute_moments(image, warped)
    )
    assert_matches_reference(
        device, cuda_lucas_kanade, flow_head.solve_lucas_kanade, torch.tensor([1, 0, 1, 9, -9, 0.0]).view(1, 6, 1, 1)
    )


def check_neurons(device):
    for steps in (1, 5):
        assert_matches_reference(
            device, cuda_neurons, neurons.generate_spikes, torch.randn(2 * steps, 16, 7, 9), steps, 0.5, atol=0
        )


def check_trajectories(device):
    weights = torch.rand(3, 4) + 0.1
    arguments = torch.randn(2, 9, 21), tuple(torch.rand(2, 2, 9, 21)), torch.tensor([-4.0, -1, 0, 2]), weights
    assert_matches_reference(device, cuda_trajectories, trajectories.average_along_trajectories, *arguments)


def check_all_kernels(device):
    torch.manual_seed(0)
    for check in (
        check_intervals,
        check_warps,
        check_correlations,
        check_layouts,
        check_lucas_kanade,
        check_neurons,
        check_trajectories,
    ):
        check(device)
