"""Conversion of spikes and rates to the inputs of the reconstruction networks.

A rate is 1 / interval, in spikes per read-out. A sequence has shape (batch, read-out, y, x) and covers whole clips.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE
from spikeline.stages.kernels.cpu import layout as cpu_layout
from spikeline.stages.kernels.dispatch import register_kernels
from spikeline.stages.networks.layers import space_to_depth

SUBCLIP_LENGTH = CLIP_STRIDE + 1  # read-outs; a clip has three subclips, half a stride apart
BIN_LENGTH = 3  # read-outs
BIN_COUNT = (CLIP_LENGTH - 2) // BIN_LENGTH


class SubclipFeatures(NamedTuple):
    """The encoding of a batch of subclips."""

    features: Tensor  # (subclip, channel, y / 2, x / 2) in `space_to_depth` layout, or (subclip, channel, y, x)
    guide: Tensor  # (subclip, 1, y, x): the rate at the center of each subclip, divided by `scale`
    scale: Tensor  # (subclip, 1, y, x): the divisor of the rates, from `compute_brightness_scale`


def extract_windows(sequence: Tensor, length: int) -> Tensor:
    """Return a window of `length` read-outs for each clip stride in `sequence`, as (batch * window, length, y, x)."""
    return sequence.unfold(1, length, CLIP_STRIDE).movedim(-1, 2).flatten(0, 1)


def center_rates(rates: Tensor) -> Tensor:
    """Map the typical range of `rates`, 0 to 0.5, to the range -1 to 1."""
    return rates * 4 - 1


@register_kernels(cpu_layout.compute_subclip_features, "layout")
def compute_subclip_features(spikes: Tensor, rates: Tensor, gains: Tensor) -> Tensor:
    """Concatenate `spikes - rates` and the centered `rates * gains`, and apply `space_to_depth`.

    `spikes` and `rates` have shape (subclip, read-out, y, x), and `gains` (subclip, 1, y, x). The result has shape
    (subclip, 8 * read-out, y / 2, x / 2).
    """
    return space_to_depth(torch.cat([spikes - rates, center_rates(rates * gains)], 1))


def bin_rates(rates: Tensor) -> Tensor:
    """Average a sequence of `rates` over bins of `BIN_LENGTH` read-outs, giving (batch * clip, BIN_COUNT, y, x).

    The first and last read-out of each clip are not used.
    """
    return extract_windows(rates, CLIP_LENGTH)[:, 1:-1].unflatten(1, (BIN_COUNT, BIN_LENGTH)).mean(2)
