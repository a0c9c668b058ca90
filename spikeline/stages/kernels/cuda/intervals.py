"""Intervals from packed spikes, in one Triton kernel. It has run only in Triton's interpreter, never on a GPU."""

# mypy: disable-error-code="no-untyped-def"
from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from spikeline.stages.kernels.cpu.interval_estimation import INTERVAL_CONTEXT, MAX_INTERVAL
from spikeline.stages.kernels.dispatch import LAUNCH_OPTIONS, check_shape

BLOCK_PIXELS = 256
UNROLL = tl.constexpr(16)  # read-outs loaded between two tests of a search's exit condition
CONTEXT, MAX_LENGTH = tl.constexpr(INTERVAL_CONTEXT), tl.constexpr(MAX_INTERVAL)


def compute_intervals(bits: Tensor, indices: range, table: Tensor) -> Tensor:
    """Look up each pixel's interval in `table`. See `torch_intervals.compute_intervals` for the shapes."""
    readout_count, height, row_bytes = bits.shape
    pixel_count = height * row_bytes * 8
    check_shape(table, MAX_INTERVAL + 1)
    out = table.new_empty(len(indices), height, row_bytes * 8)
    ahead_distances = torch.empty_like(out, dtype=torch.int32)
    arguments = (
        bits.contiguous(),
        table,
        ahead_distances,
        out,
        pixel_count,
        readout_count,
        indices.start,
        indices.step,
        len(indices),
    )
    _intervals_kernel[(triton.cdiv(pixel_count, BLOCK_PIXELS),)](*arguments, BLOCK_PIXELS, **LAUNCH_OPTIONS)
    return out


@triton.jit
def _find_two_spikes(byte_pointer, bit, in_bounds, stride, origin, available_readouts, direction: tl.constexpr):
    """Return the distances from read-out `origin` to each pixel's two nearest spikes in `direction`, up to CONTEXT."""
    nearest = tl.zeros_like(bit) + CONTEXT
    second, distance, limit = nearest, origin * 0, tl.minimum(available_readouts, CONTEXT)
    pixel_limit = tl.where(in_bounds, limit, 0)
    while (distance < limit) & (tl.max(tl.where(in_bounds, second, 0)) == CONTEXT):
        for _ in tl.static_range(UNROLL):
            packed = tl.load(byte_pointer + (origin + direction * distance) * stride, distance < pixel_limit, 0)
            spike_distance = tl.where((packed.to(tl.int32) >> bit) & 1 == 1, distance, CONTEXT)
            second = tl.minimum(second, tl.maximum(nearest, spike_distance))
            nearest = tl.minimum(nearest, spike_distance)
            distance += 1
    return nearest, second


@triton.jit
def _advance_distances(packed, bit, nearest, second):
    """Return the distances to the two nearest spikes after moving the origin onto the read-out `packed`."""
    fired = (packed.to(tl.int32) >> bit) & 1 == 1
    second = tl.minimum(tl.where(fired, nearest, second) + 1, CONTEXT)
    return tl.where(fired, 0, tl.minimum(nearest + 1, CONTEXT)), second


@triton.jit
def _estimate_interval(behind, second_behind, behind_limit, ahead, second_ahead, ahead_limit):
    """Return `estimate_interval`, from the distances to the spikes before t - 1 and after t.

    A spike is inside the window if its distance is below the limit on that side.
    """
    observed = tl.minimum(behind, behind_limit) + tl.minimum(ahead, ahead_limit) + 1
    window_length = behind_limit + ahead_limit + 1
    longer_part = tl.maximum(observed, window_length - observed)
    length = 2 * longer_part * longer_part // window_length
    length = tl.where(second_ahead < ahead_limit, tl.maximum(observed, second_ahead - ahead), length)
    length = tl.where(second_behind < behind_limit, tl.maximum(observed, second_behind - behind), length)
    length = tl.where((behind >= behind_limit) & (ahead >= ahead_limit), MAX_LENGTH, length)
    return tl.where((behind < behind_limit) & (ahead < ahead_limit), observed, length)


# Triton would otherwise compile again whenever one of these arguments becomes 1 or a multiple of 16.
@triton.jit(do_not_specialize=["readout_count", "first", "step", "output_count"])
def _intervals_kernel(
    bits, table, ahead_distances, out, pixel_count, readout_count, first, step, output_count, block_size: tl.constexpr
):
    pixel = tl.program_id(0) * block_size + tl.arange(0, block_size)
    in_bounds = pixel < pixel_count
    byte_pointer, bit = bits + pixel // 8, pixel % 8
    plane_size = tl.cast(pixel_count, tl.int64)  # a long run of large frames has more than 2**31 pixels
    stride, last = plane_size // 8, first + (output_count - 1) * step

    # Both passes use `while`, because Triton 3.6's interpreter cannot read the bounds of a `for` with numpy 2.5.
    t = last + 1
    nearest, second = _find_two_spikes(byte_pointer, bit, in_bounds, stride, t, readout_count - t, 1)
    while t > first:
        t -= 1
        nearest, second = _advance_distances(tl.load(byte_pointer + t * stride, in_bounds, 0), bit, nearest, second)
        if (t - first) % step == 0:
            tl.store(ahead_distances + (t - first) // step * plane_size + pixel, nearest | (second << 16), in_bounds)
    tl.debug_barrier()

    nearest, second = _find_two_spikes(byte_pointer, bit, in_bounds, stride, first - 1, first, -1)
    while t <= last:
        if (t - first) % step == 0:
            offset = (t - first) // step * plane_size + pixel
            packed_distances = tl.load(ahead_distances + offset, in_bounds, 0)
            behind_limit, ahead_limit = tl.minimum(t, CONTEXT), tl.minimum(readout_count - t, CONTEXT)
            interval = _estimate_interval(
                nearest, second, behind_limit, packed_distances & 0xFFFF, packed_distances >> 16, ahead_limit
            )
            tl.store(out + offset, tl.load(table + interval), in_bounds)
        nearest, second = _advance_distances(tl.load(byte_pointer + t * stride, in_bounds, 0), bit, nearest, second)
        t += 1
