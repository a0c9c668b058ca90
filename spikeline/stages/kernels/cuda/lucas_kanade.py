"""The flow head's Lucas-Kanade step in two Triton kernels, in place of seventy torch kernels.

They have run only in Triton's interpreter, never on a GPU.
"""

# mypy: disable-error-code="no-untyped-def"
from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from spikeline.stages.kernels.dispatch import LAUNCH_OPTIONS, check_shape
from spikeline.stages.networks.ssmt.flow_head import CELL_SIZE, MAX_STEP_PIXELS

BLOCK_CELLS = 32


def compute_moments(image: Tensor, warped: Tensor) -> Tensor:
    """Return each cell's mean products of the gradients x and y and the error e.

    Args:
        image: (batch, 1, y, x).
        warped: The previous image, warped onto `image`, with the same shape.

    Returns:
        float32 (batch, 6, y // CELL_SIZE, x // CELL_SIZE). The channels are xx, xy, yy, xe, ye and ee.
    """
    batch, _, height, width = image.shape
    for tensor in (image, warped):
        check_shape(tensor, batch, 1, height, width)
    out = image.new_empty(batch, 6, height // CELL_SIZE, width // CELL_SIZE, dtype=torch.float32)
    grid = triton.cdiv(out[0, 0].numel(), BLOCK_CELLS), batch
    _moments_kernel[grid](
        image.float().contiguous(),
        warped.float().contiguous(),
        out,
        height,
        width,
        CELL_SIZE,
        BLOCK_CELLS,
        **LAUNCH_OPTIONS,
    )
    return out


def solve_lucas_kanade(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the damped least-squares system of each cell.

    Args:
        moments: (batch, 6, y, x), with the channels of `compute_moments`.

    Returns:
        The step in pixels, x first, and the scaled logarithms of the gradient energy and of the squared error. Both
        are float32 (batch, 2, y, x).
    """
    batch, _, height, width = moments.shape
    check_shape(moments, batch, 6, height, width)
    out, cell_count = moments.new_empty(batch, 4, height, width, dtype=torch.float32), height * width
    _solve_kernel[triton.cdiv(cell_count, 4 * BLOCK_CELLS), batch](
        moments.float().contiguous(), out, cell_count, MAX_STEP_PIXELS, 4 * BLOCK_CELLS, **LAUNCH_OPTIONS
    )
    return out[:, :2], out[:, 2:]


@triton.jit
def _load_mean(image, warped, y, x, height, width):
    offset = tl.minimum(tl.maximum(y, 0), height - 1) * width + tl.minimum(tl.maximum(x, 0), width - 1)
    return (tl.load(image + offset) + tl.load(warped + offset)) / 2


@triton.jit
def _moments_kernel(image, warped, out, height, width, cell_size: tl.constexpr, block_size: tl.constexpr):
    cell, batch_index = tl.program_id(0) * block_size + tl.arange(0, block_size), tl.program_id(1).to(tl.int64)
    cell_count, cell_pixel = (height // cell_size) * (width // cell_size), tl.arange(0, cell_size * cell_size)[None, :]
    in_bounds, image, warped = (
        cell < cell_count,
        image + batch_index * height * width,
        warped + batch_index * height * width,
    )
    row = (cell // (width // cell_size) * cell_size)[:, None] + cell_pixel // cell_size
    column = (cell % (width // cell_size) * cell_size)[:, None] + cell_pixel % cell_size
    dx = (
        _load_mean(image, warped, row, column + 1, height, width)
        - _load_mean(image, warped, row, column - 1, height, width)
    ) / 2
    dy = (
        _load_mean(image, warped, row + 1, column, height, width)
        - _load_mean(image, warped, row - 1, column, height, width)
    ) / 2
    offset = row * width + column
    error = tl.load(image + offset, in_bounds[:, None], 0) - tl.load(warped + offset, in_bounds[:, None], 0)
    products = dx * dx, dx * dy, dy * dy, dx * error, dy * error, error * error
    for k in tl.static_range(6):
        tl.store(
            out + (6 * batch_index + k) * cell_count + cell, tl.sum(products[k], 1) / (cell_size * cell_size), in_bounds
        )


@triton.jit
def _solve_kernel(moments, out, cell_count, max_step: tl.constexpr, block_size: tl.constexpr):
    cell, batch_index = tl.program_id(0) * block_size + tl.arange(0, block_size), tl.program_id(1).to(tl.int64)
    in_bounds, source, out = (
        cell < cell_count,
        moments + 6 * batch_index * cell_count + cell,
        out + 4 * batch_index * cell_count + cell,
    )
    xx, xy, yy = (
        tl.load(source, in_bounds, 0),
        tl.load(source + cell_count, in_bounds, 0),
        tl.load(source + 2 * cell_count, in_bounds, 0),
    )
    xe, ye = tl.load(source + 3 * cell_count, in_bounds, 0), tl.load(source + 4 * cell_count, in_bounds, 0)
    ee = tl.load(source + 5 * cell_count, in_bounds, 0)
    damping = 1e-6 + 0.1 * ee + 0.01 * (xx + yy)
    xx, yy = xx + damping, yy + damping
    numerators = yy * xe - xy * ye, xx * ye - xy * xe
    for k in tl.static_range(2):
        step = tl.clamp(numerators[k] / (xx * yy - xy * xy), -1.0 * max_step, 1.0 * max_step, tl.PropagateNan.ALL)
        tl.store(out + k * cell_count, step, in_bounds)
    tl.store(out + 2 * cell_count, tl.log(xx + yy) / 4 + 2, in_bounds)
    tl.store(out + 3 * cell_count, tl.log(ee + 1e-6) / 4 + 2, in_bounds)
