"""Long averages of each pixel's rate, which are the best estimate wherever the scene is still.

The quantization error of a spike's time cancels between adjacent intervals, so the error of an average comes only from
the steps of its window. A window that tapers in small steps is therefore far more accurate than a box.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from spikeline.core.series import CLIP_STRIDE
from spikeline.stages.data.spikes import Intervals

if TYPE_CHECKING:
    from torch import Tensor

# The weight of each block of `CLIP_STRIDE` read-outs, from the image outward.
SHORT_WINDOW, LONG_WINDOW = (3, 1), (4, 3, 2, 1)
STATIC_CONTEXT = len(LONG_WINDOW) * CLIP_STRIDE  # read-outs on each side of an image


def compute_static_means(intervals: Intervals, readouts: range, device: str) -> Tensor:
    """Average the rates around each of `readouts`, without motion compensation.

    Args:
        intervals: They cover the clips of `readouts`. Blocks of the windows that they do not cover are omitted.
        readouts: The images' read-outs, `CLIP_STRIDE` apart.
        device: The device of the result.

    Returns:
        float32 (image, 3, y, x), in spikes per read-out: the mean of `SHORT_WINDOW`, that of `LONG_WINDOW`, and the
        absolute difference between the two halves of `LONG_WINDOW`.
    """
    import torch

    block_means = {
        start: intervals.at(range(start + 1, start + CLIP_STRIDE + 1)).rates(device).mean(0)
        for start in range(readouts[0] - STATIC_CONTEXT, readouts[-1] + STATIC_CONTEXT, CLIP_STRIDE)
        if start + 1 in intervals.readouts and start + CLIP_STRIDE in intervals.readouts
    }

    def average_blocks(readout: int, window: tuple[int, ...], *directions: int) -> Tensor:
        terms = [
            (weight, block_means[start])
            for index, weight in enumerate(window)
            for direction in directions
            if (start := readout + (index if direction > 0 else -1 - index) * CLIP_STRIDE) in block_means
        ]
        total_weight, mean = sum(weight for weight, _ in terms), torch.zeros_like(terms[0][1])
        for weight, block_mean in terms:
            mean.add_(block_mean, alpha=weight / total_weight)
        return mean

    planes = [
        plane
        for readout in readouts
        for plane in (
            average_blocks(readout, SHORT_WINDOW, -1, 1),
            average_blocks(readout, LONG_WINDOW, -1, 1),
            (average_blocks(readout, LONG_WINDOW, -1) - average_blocks(readout, LONG_WINDOW, 1)).abs(),
        )
    ]
    return torch.stack(planes).unflatten(0, (-1, 3))
