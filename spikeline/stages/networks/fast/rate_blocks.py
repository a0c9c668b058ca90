"""Firing rates around an image, binned in time and downsampled, in blocks that consecutive images share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.stages.data.spikes import Intervals
from spikeline.stages.networks.fast.settings import BIN_TIMES, BLOCK_LENGTH, RATE_DELAY
from spikeline.stages.networks.fast.trajectories import (
    Window,
    average_along_trajectories,
    downsample,
    get_window_weights,
)

LEVEL_COUNT = 4  # the frame's size, and 1/2, 1/4 and 1/8 of it
SIDE_MULTIPLE = 2 ** (LEVEL_COUNT - 1)
MIN_SIDE = 2 * SIDE_MULTIPLE  # bilinear sampling needs two pixels at the coarsest level
# A pixel is defective in a block if its mean rate is outside these bounds, relative to its eight neighbors. The
# margins, in spikes per read-out, exceed the rates whose estimates are noisy.
HOT_FACTOR, HOT_MARGIN = 1.25, 0.01  # times the brightest neighbor, plus the margin
DEAD_FACTOR, DEAD_MARGIN = 0.4, 0.001  # times the darkest neighbor, minus the margin


class RateBlock(NamedTuple):
    """The rates of `BLOCK_LENGTH` read-outs, in spikes per read-out.

    Attributes:
        levels: float32 (bin, y, x) for each level of the pyramid, with defective pixels replaced.
        defects: float32 (y, x): the mean rate that the replacement removed.
    """

    levels: list[Tensor]
    defects: Tensor


class RatePyramid(NamedTuple):
    """The blocks that cover `BIN_TIMES` around one image.

    Attributes:
        blocks: In time order.
        recorded_times: The times, relative to the image, that are inside the recording.
    """

    blocks: list[RateBlock]
    recorded_times: range

    def get_planes(self, level: int) -> tuple[Tensor, ...]:
        """Return the bins of each block at `level`."""
        return tuple(block.levels[level] for block in self.blocks)

    def get_weights(self, windows: tuple[Window, ...]) -> Tensor:
        """Return the weights of `windows`, (window, bin)."""
        return get_window_weights(windows, BIN_TIMES, self.recorded_times, str(self.blocks[0].defects.device))

    def average(self, level: int, velocity: Tensor, windows: tuple[Window, ...]) -> tuple[Tensor, Tensor]:
        """Average the rates at `level` along `velocity`, (2, y, x) in that level's pixels per read-out.

        Returns:
            The mean rates, and the fraction of each window that is inside the frame and the recording. Both are
            (window, y, x).
        """
        times = get_bin_times(velocity.device)
        return average_along_trajectories(velocity, self.get_planes(level), times, self.get_weights(windows))


@cache
def get_bin_times(device: torch.device) -> Tensor:
    """Return `BIN_TIMES` as float32 (bin,)."""
    return torch.tensor(BIN_TIMES, dtype=torch.float32, device=device)


def iterate_pyramids(
    intervals: Intervals,
    readouts: range,
    device: str,
    compute_block: Callable[[Intervals, int, str], RateBlock] | None = None,
) -> Iterator[RatePyramid]:
    """Yield the pyramid of the image at each of `readouts`, on `device`, reusing the blocks of the previous image.

    `intervals` covers `INTERVAL_SPAN` around each image, except at the ends of the recording. `compute_block`
    replaces `_compute_block`.
    """
    compute_block = compute_block or _compute_block
    blocks: dict[int, RateBlock] = {}
    for readout in readouts:
        starts = range(readout + BIN_TIMES.start, readout + BIN_TIMES.stop, BLOCK_LENGTH)
        blocks = {start: block for start, block in blocks.items() if start in starts}
        blocks |= {start: compute_block(intervals, start, device) for start in starts if start not in blocks}
        first, last = (intervals.readouts[index] - RATE_DELAY - readout for index in (0, -1))
        recorded_times = range(max(first, BIN_TIMES[0]), min(last, BIN_TIMES[-1]) + 1)
        yield RatePyramid([blocks[start] for start in starts], recorded_times)


def compute_bins(intervals: Intervals, start: int, device: str) -> Tensor:
    """Return the rates, float32 (bin, y, x), of the block whose first bin shows the instant `start`.

    Args:
        intervals: Their first and last read-out repeat beyond the ends.
        start: A read-out, which may be outside the recording.
        device: The device of the result.
    """
    first = start + RATE_DELAY - 1
    readouts = torch.arange(first, first + BLOCK_LENGTH + 1).clamp(intervals.readouts[0], intervals.readouts[-1])
    rates = intervals.between(int(readouts[0]), int(readouts[-1])).rates(device)
    if len(rates) < len(readouts):
        rates = rates[readouts - readouts[0]]
    return (rates[:-1:2] + rates[2::2]).add_(rates[1::2], alpha=2).mul_(0.25)  # the filter [1, 2, 1] / 4


def _compute_block(intervals: Intervals, start: int, device: str) -> RateBlock:
    """Return the block of `compute_bins`, padded to a size that the pyramid supports."""
    bins = compute_bins(intervals, start, device)
    defects = _replace_defective_pixels(bins)
    extra_rows, extra_columns = (max(-side % SIDE_MULTIPLE, MIN_SIDE - side) for side in intervals.shape)
    if extra_rows or extra_columns:
        padding = (0, extra_columns, 0, extra_rows)
        bins, defects = F.pad(bins, padding, "replicate"), F.pad(defects, padding)
    return RateBlock(build_levels(bins), defects)


def build_levels(bins: Tensor) -> list[Tensor]:
    """Return `bins`, (bin, y, x), at each level of the pyramid."""
    levels = [bins]
    for _ in range(LEVEL_COUNT - 1):
        levels.append(downsample(levels[-1]))
    return levels


def _replace_defective_pixels(bins: Tensor) -> Tensor:
    """Replace isolated hot and dead pixels of `bins` with the mean of four neighbors, and return the mean change."""
    mean = bins.mean(0)
    padded = F.pad(torch.stack([mean, -mean]), (1, 1, 1, 1), value=-torch.inf)
    beside = torch.maximum(padded[..., :-2], padded[..., 2:])
    rows = torch.maximum(beside, padded[..., 1:-1])
    brightest, negated_darkest = torch.maximum(torch.maximum(rows[:, :-2], rows[:, 2:]), beside[:, 1:-1])
    is_defective = (mean > HOT_FACTOR * brightest + HOT_MARGIN) | (mean < -DEAD_FACTOR * negated_darkest - DEAD_MARGIN)
    y, x = is_defective.nonzero().T
    height, width = mean.shape
    (above, below), (left, right) = _get_adjacent_indices(y, height), _get_adjacent_indices(x, width)
    replacements = (bins[:, above, x] + bins[:, below, x] + bins[:, y, left] + bins[:, y, right]) / 4
    bins[:, y, x] = replacements
    defects = torch.zeros_like(mean)
    defects[y, x] = mean[y, x] - replacements.mean(0)
    return defects


def _get_adjacent_indices(indices: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return `indices - 1` and `indices + 1`, reflected into `range(length)`."""
    last = length - 1
    return (indices - 1).abs().clamp(max=last), (last - (last - 1 - indices).abs()).clamp(min=0)
