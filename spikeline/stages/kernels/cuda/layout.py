"""Space-to-depth of the networks' inputs, by Triton kernels that transpose one tile at a time.

They have run only in Triton's interpreter, never on a GPU.
"""

# mypy: disable-error-code="no-untyped-def"
from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from spikeline.stages.kernels.dispatch import LAUNCH_OPTIONS, check_shape

BLOCK_PIXELS = 128


def concat_space_to_depth(*tensors: Tensor) -> Tensor:
    """Concatenate and rearrange `tensors`. See `cpu.layout.concat_space_to_depth` for the shapes."""
    return _launch_space_to_depth(None, torch.cat(tensors, 1))


def compute_subclip_features(spikes: Tensor, rates: Tensor, gains: Tensor) -> Tensor:
    """Compute the features of `spikes` and `rates`. See `cpu.layout.compute_subclip_features` for the shapes."""
    check_shape(spikes, *rates.shape)
    check_shape(gains, len(rates), 1, *rates.shape[2:])
    return _launch_space_to_depth(_make_items_contiguous(spikes), rates, gains.contiguous())


def _make_items_contiguous(x: Tensor) -> Tensor:
    """Return `x` with each batch item contiguous. Overlapping windows of one tensor are not copied."""
    return x if x[0].is_contiguous() else x.contiguous()


def _launch_space_to_depth(spikes: Tensor | None, planes: Tensor, gains: Tensor | None = None) -> Tensor:
    planes = _make_items_contiguous(planes)
    batch, channels, height, width = planes.shape
    out = planes.new_empty(batch, height // 2, width // 2, channels * (4 if spikes is None else 8))
    check_shape(planes[:, 0], batch, 2 * out.shape[1], 2 * out.shape[2])
    _space_to_depth_kernel[triton.cdiv(height * width, BLOCK_PIXELS), batch](
        *(spikes, 0 if spikes is None else spikes.stride(0), planes, planes.stride(0), gains, out, height, width),
        *(channels, triton.next_power_of_2(channels), BLOCK_PIXELS),
        **LAUNCH_OPTIONS,
    )
    return out.permute(0, 3, 1, 2)


@triton.jit
def _space_to_depth_kernel(
    spikes, spikes_stride, planes, planes_stride, gains, out, height, width,
    channels: tl.constexpr, padded_channels: tl.constexpr, block_size: tl.constexpr,
):  # fmt: skip
    pixel, area = (tl.program_id(0) * block_size + tl.arange(0, block_size))[:, None], height * width
    channel, batch_index = tl.arange(0, padded_channels)[None, :], tl.program_id(1).to(tl.int64)
    y, x, in_bounds = pixel // width, pixel % width, (pixel < area) & (channel < channels)
    packed_index = batch_index * area + y // 2 * 2 * width + x // 2 * 4 + y % 2 * 2 + x % 2
    values = tl.load(planes + batch_index * planes_stride + channel * area + pixel, in_bounds)
    if spikes is None:
        tl.store(out + packed_index * channels + channel, values, in_bounds)
    else:
        fired = tl.load(spikes + batch_index * spikes_stride + channel * area + pixel, in_bounds).to(tl.float32)
        tl.store(out + packed_index * 2 * channels + channel, fired - values, in_bounds)
        gain = tl.load(gains + batch_index * area + pixel, pixel < area)
        tl.store(out + packed_index * 2 * channels + channels + channel, values * gain * 4 - 1, in_bounds)
