"""Random noise fields for procedural scenes."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def generate_smooth_noise(rng: np.random.Generator, shape: tuple[int, int], cells: tuple[int, int]) -> Tensor:
    """Return float32 noise of `shape` and about unit variance, with `cells` independent values along y and x."""
    coarse = torch.from_numpy(rng.standard_normal((1, 1, *cells), np.float32))
    return F.interpolate(coarse, shape, mode="bicubic")[0, 0]


def generate_fractal_noise(
    rng: np.random.Generator, shape: tuple[int, int], cells: tuple[int, int], octaves: int, decay: float = 0.55
) -> Tensor:
    """Return float32 noise of `shape`: the sum of `octaves` smooth fields.

    The first field has `cells` independent values along y and x. Each further field has twice as many along each axis,
    and `decay` times the amplitude.
    """
    fields = (
        generate_smooth_noise(rng, shape, (cells[0] << octave, cells[1] << octave)) * decay**octave
        for octave in range(octaves)
    )
    return torch.stack(list(fields)).sum(0)
