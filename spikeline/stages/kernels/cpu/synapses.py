"""The kernel of the TFSTP stage.

Each pixel drives a synapse with a resource R and a release probability u. They are stored as their deviations from
the resting state, `depletion` = 1 - R and `excess` = u - U. After a long interval R itself would round to 1, and the
rate could not be recovered from it.

Every pixel takes a step at every read-out, with or without a spike, so that the inner loops are vector operations.
"""

from __future__ import annotations

import numpy as np

from spikeline.core.series import CLIP_STRIDE, MAX_STORED_INTERVAL
from spikeline.stages.kernels.cpu.simd import jit_inline, jit_kernel

ZERO, ONE = np.float32(0), np.float32(1)
RESTING_RELEASE = FACILITATION = np.float32(0.15)  # U and f in the paper
RECOVERY_TIME, RELAXATION_TIME = np.float32(1), np.float32(10)  # D and F in the paper, in read-outs
# The decay factors of `depletion` and `excess` over an interval, of shape (interval, 2). The minimum has no effect on
# a sum in float32, and avoids subnormal numbers, which are slow.
DECAY_TABLE = np.exp(-np.arange(MAX_STORED_INTERVAL + 1)[:, None] / (RECOVERY_TIME, RELAXATION_TIME))
DECAY_TABLE = DECAY_TABLE.clip(1e-20).astype(np.float32)
RESOURCE_STEP, RELEASE_STEP = DECAY_TABLE[1]
# Each bit of a byte as one byte of a word.
UNPACK_TABLE = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view(np.uint64)
TILE_WIDTH = 528  # pixels; a multiple of 8, and no power of 2, so that the planes use different cache sets
# The offsets of the planes in a tile's scratch array. Constant offsets let LLVM prove that they do not overlap.
DEPLETION, EXCESS, RESOURCE_DECAY, RELEASE_DECAY, AGE, SCRATCH_SIZE = (TILE_WIDTH * index for index in range(6))


def compute_steady_states() -> np.ndarray:
    """Return (depletion, excess) immediately before a spike of a regular train, of shape (interval, 2)."""
    resource_decay, release_decay = DECAY_TABLE.T
    excess = FACILITATION * (1 - RESTING_RELEASE) * release_decay / (1 - (1 - FACILITATION) * release_decay)
    u = RESTING_RELEASE + excess
    return np.stack([u * resource_decay / (1 - (1 - u) * resource_decay), excess], axis=1)


@jit_kernel
def simulate_synapses(
    packed: np.ndarray,
    intervals: np.ndarray,
    synapses: np.ndarray,
    ages: np.ndarray,
    rates: np.ndarray,
    start_row: int,
    stop_row: int,
) -> None:
    """Advance the synapses of the rows from `start_row` to `stop_row`, and write their rates.

    Args:
        packed: uint8 spikes of shape (read-out, y, byte), with `CLIP_STRIDE` read-outs before each image.
        intervals: The unclipped interval at each image, uint16 of shape (image, y, x).
        synapses: (depletion, excess) immediately before each pixel's last spike, or before its first if it has not
            fired yet. float32 of shape (y, x, 2), with x padded to whole bytes. Updated in place.
        ages: The read-outs from the last spike to `packed[0]`, up to `MAX_STORED_INTERVAL`, or 0 if there is none.
            uint8 of shape (y, x), padded in the same way. Updated in place.
        rates: The output, float32 of shape (image, y, x), in spikes per read-out.
        start_row: The first row to process.
        stop_row: The row to stop before.
    """
    scratch, words = np.empty(SCRATCH_SIZE, np.float32), np.empty((CLIP_STRIDE, TILE_WIDTH // 8), np.uint64)
    spikes = words.view(np.uint8)
    for y in range(start_row, stop_row):
        for left in range(0, ages.shape[1], TILE_WIDTH):
            right = left + TILE_WIDTH
            tile_synapses, tile_ages = synapses[y, left:right], ages[y, left:right]
            width = len(tile_ages)
            for x in range(width):
                scratch[DEPLETION + x], scratch[EXCESS + x] = tile_synapses[x, 0], tile_synapses[x, 1]
            for image in range(len(rates)):
                for t in range(CLIP_STRIDE):
                    row = packed[image * CLIP_STRIDE + t, y, left // 8 :]
                    for index in range(width // 8):
                        words[t, index] = UNPACK_TABLE[row[index]]
                # The decay factors restart from the table at each image, so they do not depend on the chunk size.
                _look_up_decays(tile_ages, scratch)
                for x in range(width):
                    scratch[AGE + x] = tile_ages[x]
                for t in range(CLIP_STRIDE):
                    _advance_readout(spikes[t, :width], scratch)
                for x in range(width):
                    tile_ages[x] = np.int32(min(scratch[AGE + x], np.float32(MAX_STORED_INTERVAL)))
                _look_up_decays(intervals[image, y, left:right], scratch)
                _infer_rates(intervals[image, y, left:right], scratch, rates[image, y, left:right])
            for x in range(width):
                tile_synapses[x, 0], tile_synapses[x, 1] = scratch[DEPLETION + x], scratch[EXCESS + x]


@jit_inline
def _apply_spike(depletion: np.float32, excess: np.float32) -> tuple[np.float32, np.float32]:
    """Return (depletion, excess) immediately after a spike, from the values immediately before it."""
    remainder = (ONE - RESTING_RELEASE) - excess  # 1 - u
    return ONE - (ONE - depletion) * remainder, excess + FACILITATION * remainder


@jit_inline
def _look_up_decays(lengths: np.ndarray, scratch: np.ndarray) -> None:
    for x in range(len(lengths)):
        length = np.uintp(min(lengths[x], np.uint8(MAX_STORED_INTERVAL)))
        scratch[RESOURCE_DECAY + x], scratch[RELEASE_DECAY + x] = DECAY_TABLE[length, 0], DECAY_TABLE[length, 1]


@jit_inline
def _advance_readout(spikes: np.ndarray, scratch: np.ndarray) -> None:
    """Advance the state in `scratch` by one read-out of `spikes`, uint8 (x,). Factors of 0 and 1 replace branches."""
    for x in range(len(spikes)):
        depletion, excess, age = scratch[DEPLETION + x], scratch[EXCESS + x], scratch[AGE + x]
        resource_decay, release_decay = scratch[RESOURCE_DECAY + x], scratch[RELEASE_DECAY + x]
        spike, has_fired = np.float32(np.int32(spikes[x])), age if age < ONE else ONE
        is_updated = spike * has_fired  # the initial state is already that of the first spike
        is_kept, is_silent = ONE - is_updated, ONE - spike
        peak_depletion, peak_excess = _apply_spike(depletion, excess)
        scratch[DEPLETION + x] = is_updated * resource_decay * peak_depletion + is_kept * depletion
        scratch[EXCESS + x] = is_updated * release_decay * peak_excess + is_kept * excess
        scratch[RESOURCE_DECAY + x] = (is_silent * resource_decay + spike) * RESOURCE_STEP
        scratch[RELEASE_DECAY + x] = (is_silent * release_decay + spike) * RELEASE_STEP
        scratch[AGE + x] = is_silent * (age + has_fired) + spike


@jit_inline
def _infer_rates(intervals: np.ndarray, scratch: np.ndarray, rates: np.ndarray) -> None:
    """Write the mean of the two rates that the state at the end of `intervals` implies, each limited to 1.

    A variable decays from its peak p to p exp(-interval / T), and the next spike raises it to q. The steady interval
    with that decay factor is interval + T ln(q / p), which cannot underflow.
    """
    for x in range(len(intervals)):
        depletion, excess = _apply_spike(scratch[DEPLETION + x], scratch[EXCESS + x])
        next_depletion, next_excess = _apply_spike(
            depletion * scratch[RESOURCE_DECAY + x], excess * scratch[RELEASE_DECAY + x]
        )
        interval = np.float32(np.int32(intervals[x]))
        by_resource = max(ONE, interval + RECOVERY_TIME * _compute_log_ratio(next_depletion, depletion))
        by_release = max(ONE, interval + RELAXATION_TIME * _compute_log_ratio(next_excess, excess))
        rates[x] = np.float32(0.5) * (by_resource + by_release) / (by_resource * by_release)


@jit_inline
def _compute_log_ratio(numerator: np.float32, denominator: np.float32) -> np.float32:
    """Return the logarithm of a ratio from 1/7 to 7 to within 3e-6, by a series, because `log` is not vectorized."""
    geometric_mean = np.sqrt(numerator * denominator)
    z = (numerator - denominator) / (numerator + denominator + geometric_mean + geometric_mean)  # tanh(result / 4)
    total = ZERO
    for power in (13, 11, 9, 7, 5, 3, 1):
        total = total * (z * z) + np.float32(4 / power)
    return total * z
