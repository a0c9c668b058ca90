"""The symmetries of a training example, applied to its features so that those are computed only once."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from spikeline.stages.networks.fast.features import CENTERED_WINDOWS, PAST_WINDOWS, Features

SYMMETRY_COUNT = 16  # two flips, a transposition and time reversal


class FastExample(NamedTuple):
    """Features, with the true image, float32 (batch, 1, y, x), and the firing rate of white, (batch, 1, 1, 1)."""

    features: Features
    image: Tensor
    gain: Tensor


def apply_symmetry(example: FastExample, symmetry: int) -> FastExample:
    """Return the example of the scene after one of `SYMMETRY_COUNT` transformations. Symmetry 0 is the identity."""
    flips_x, flips_y, transposes, reverses = (bool(symmetry >> bit & 1) for bit in range(4))

    def transform(planes: Tensor) -> Tensor:
        flipped = planes.flip([axis for axis, flips in ((3, flips_x), (2, flips_y)) if flips])
        return flipped.mT if transposes else flipped

    base, temporal, spatial, coverage, velocity = map(transform, example.features)
    velocity = (
        velocity * velocity.new_tensor([(-1) ** (flips + reverses) for flips in (flips_x, flips_y)])[:, None, None]
    )
    if transposes:
        velocity = velocity.flip(1)
    if reverses:
        centered, past, future = temporal.split([len(CENTERED_WINDOWS) - 1, len(PAST_WINDOWS), len(PAST_WINDOWS)], 1)
        temporal, coverage = torch.cat([centered, future, past], 1), coverage.flip(1)
    return FastExample(Features(base, temporal, spatial, coverage, velocity), transform(example.image), example.gain)
