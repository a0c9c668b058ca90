"""All time steps of a layer of leaky integrate-and-fire neurons, in one Triton kernel.

It has run only in Triton's interpreter, never on a GPU.
"""

# mypy: disable-error-code="no-untyped-def"
from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from spikeline.stages.kernels.dispatch import LAUNCH_OPTIONS
from spikeline.stages.networks.layers import to_channels_last
from spikeline.stages.networks.sota.neurons import FIRING_THRESHOLD

BLOCK_NEURONS = 1024


def generate_spikes(currents: Tensor, step_count: int, decay: float) -> Tensor:
    """Integrate `currents` over time. A neuron fires and resets when its potential exceeds `FIRING_THRESHOLD`.

    Args:
        currents: (step_count * batch, channel, y, x), with the time step as the outer index.
        step_count: Number of time steps.
        decay: Fraction of the potential that remains after a step without a spike.

    Returns:
        0 or 1, channels-last, with the shape and dtype of `currents`.
    """
    currents, neuron_count = to_channels_last(currents), currents.numel() // step_count
    spikes = torch.empty_like(currents)
    _spikes_kernel[(triton.cdiv(neuron_count, BLOCK_NEURONS),)](
        currents, spikes, neuron_count, decay, FIRING_THRESHOLD, step_count, BLOCK_NEURONS, **LAUNCH_OPTIONS
    )
    return spikes


@triton.jit
def _spikes_kernel(
    currents, spikes, neuron_count, decay, threshold: tl.constexpr, step_count: tl.constexpr, block_size: tl.constexpr
):
    offset = tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)
    in_bounds, retained_potential = offset < neuron_count, tl.zeros([block_size], tl.float32)
    for _ in tl.static_range(step_count):
        potential = retained_potential + tl.load(currents + offset, in_bounds, 0).to(tl.float32)
        tl.store(spikes + offset, tl.where(potential > threshold, 1.0, 0.0), in_bounds)
        retained_potential = tl.where(potential > threshold, 0.0, decay * potential)
        offset += neuron_count
