"""Spike intervals in plain torch, for any device: the reference and the fallback for the Triton kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from spikeline.stages.kernels.cpu.interval_estimation import INTERVAL_CONTEXT, MAX_INTERVAL
from spikeline.stages.kernels.dispatch import register_kernels

MAX_TEMPORARY_BYTES = 160 * 2**20  # rows are processed in bands whose temporary tensors fit in this


@register_kernels(gpu="intervals")
def compute_intervals(bits: Tensor, indices: range, table: Tensor) -> Tensor:
    """Look up each pixel's interval in `table`, as `cpu.packed_bits.compute_intervals` does.

    Args:
        bits: Packed spikes, uint8 (read-out, y, byte), least significant bit first.
        indices: Indices into the first axis of `bits`.
        table: `MAX_INTERVAL + 1` values, one for each interval length, on the device of `bits`.

    Returns:
        Values of `table`, (len(indices), y, 8 * byte).
    """
    readout_count, height, row_bytes = bits.shape
    out = table.new_empty(len(indices), height, 8 * row_bytes)
    # A pixel's temporaries take 10 bytes for each input read-out, and 48 for each output.
    band_height = max(1, MAX_TEMPORARY_BYTES // (8 * row_bytes * (10 * readout_count + 48 * len(indices))))
    for source, target in zip(bits.split(band_height, dim=1), out.split(band_height, dim=1), strict=True):
        target.copy_(table[_estimate_intervals(source, indices)].permute(2, 0, 1))
    return out


def _estimate_intervals(bits: Tensor, indices: range) -> Tensor:
    """Return `estimate_interval` for every pixel: int32 (y, x, len(indices))."""
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    fired = (bits[..., None] >> shifts & 1).flatten(2).permute(1, 2, 0).contiguous()
    counts = fired.cumsum(2, dtype=torch.int32)
    selection = slice(indices.start, indices.stop, indices.step)
    earlier_count = counts[..., selection] - fired[..., selection]

    def find_spike(ordinal: Tensor) -> Tensor:
        """Return the index of each pixel's `ordinal`-th spike, counting from 1; -1 or `len(bits)` if there is none."""
        return torch.searchsorted(counts, ordinal.contiguous(), out_int32=True).masked_fill(ordinal < 1, -1)

    second_before, before, after, second_after = (find_spike(earlier_count + offset) for offset in range(-1, 3))
    readouts = torch.arange(indices.start, indices.stop, indices.step, dtype=torch.int32, device=bits.device)
    start, stop = (readouts - INTERVAL_CONTEXT).clamp(min=0), (readouts + INTERVAL_CONTEXT).clamp(max=len(bits))
    observed, window_length = after.minimum(stop) - before.maximum(start - 1), stop - start + 1
    length = 2 * observed.maximum(window_length - observed).square() // window_length
    length = torch.where(second_after < stop, observed.maximum(second_after - after), length)
    length = torch.where(second_before >= start, observed.maximum(before - second_before), length)
    length = torch.where((before < start) & (after >= stop), MAX_INTERVAL, length)
    return torch.where((before >= start) & (after < stop), observed, length)
