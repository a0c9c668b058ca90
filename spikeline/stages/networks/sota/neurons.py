"""Leaky integrate-and-fire neurons. Their input has shape (step * batch, ...), with the time steps outermost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spikeline.stages.kernels.dispatch import register_kernels

FIRING_THRESHOLD = 0.5
MOVING_AVERAGE_DECAY = 0.5  # the weight of the previous average
SURROGATE_SHARPNESS = 4.0


class Threshold(torch.autograd.Function):
    """A step function at `FIRING_THRESHOLD`. Its true gradient is zero, so it has a bell-shaped surrogate gradient."""

    @staticmethod
    def forward(ctx: Any, potential: Tensor) -> Tensor:
        ctx.save_for_backward(potential)
        return (potential > FIRING_THRESHOLD).to(potential.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (potential,) = ctx.saved_tensors
        return gradient / (1 + SURROGATE_SHARPNESS * (potential - FIRING_THRESHOLD).square())


@dataclass(eq=False)  # not frozen, because torch 2.11 cannot compile a call to a frozen dataclass
class LIFNeurons:
    """Neurons whose potential starts at zero, and is reset to zero when they fire (SOTA's eq. 3 to 6)."""

    steps: int  # the number of time steps in the input
    decay: float  # the fraction of the potential that remains after one step

    def __call__(self, currents: Tensor) -> Tensor:
        return generate_spikes(currents, self.steps, self.decay)


@register_kernels(gpu="neurons")
def generate_spikes(currents: Tensor, step_count: int, decay: float) -> Tensor:
    """Integrate `currents` over `step_count` steps with `decay`. Return 0 or 1, in the shape and dtype of the input."""
    potential, *later_currents = currents.chunk(step_count)
    spikes = [Threshold.apply(potential)]
    for current in later_currents:
        potential = current.addcmul(potential, 1 - spikes[-1].detach(), value=decay)
        spikes.append(Threshold.apply(potential))
    return torch.cat(spikes)


def compute_moving_average(sequence: Tensor) -> Tensor:
    """Return the causal exponential moving average of `sequence` along its first dimension."""
    averages = [sequence[0]]
    for item in sequence[1:]:
        averages.append(item.lerp(averages[-1], MOVING_AVERAGE_DECAY))
    return torch.stack(averages)
