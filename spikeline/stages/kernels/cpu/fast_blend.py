"""Fused CPU kernels of `networks/fast/blend_net.py`, which has their references. Each uses one thread."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from spikeline.stages.kernels.cpu.simd import get_pointer, jit_kernel, load_vector, reduce_sum, store_vector
from spikeline.stages.kernels.dispatch import check_shape, to_nchw_array, to_nhwc_array

PLANE_COUNT = 16  # input channels for each pixel
FILTER_OUTPUT_COUNT = 6  # for each pixel: four coefficients and two residuals


def blend_planes(
    weights: Tensor, inputs: Tensor, base: Tensor, scales: Tensor, selection: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the products of `weights` and `inputs`, and the blended image."""
    batch, _, half_height, half_width = inputs.shape
    for planes in (weights, inputs):
        check_shape(planes, batch, 4 * PLANE_COUNT, half_height, half_width)
    for planes, plane_count in ((base, 1), (scales, 2)):
        check_shape(planes, batch, plane_count, 2 * half_height, 2 * half_width)
    check_shape(selection, 2, PLANE_COUNT)
    products, image = torch.empty(batch, half_height, half_width, 4 * PLANE_COUNT), torch.empty(base.shape)
    arrays = *map(to_nhwc_array, (weights, inputs)), *map(to_nchw_array, (base, scales, selection))
    _blend_kernel(*arrays, products.numpy(), image.numpy())
    return products.permute(0, 3, 1, 2), image


def apply_predicted_filter(outputs: Tensor, image: Tensor, scales: Tensor, sharpening: Tensor) -> Tensor:
    """Return `image` with the predicted second differences and residuals added."""
    batch, _, half_height, half_width = outputs.shape
    check_shape(outputs, batch, 4 * FILTER_OUTPUT_COUNT, half_height, half_width)
    for planes, plane_count in ((image, 1), (scales, 2), (sharpening, 1)):
        check_shape(planes, batch, plane_count, 2 * half_height, 2 * half_width)
    out = torch.empty(image.shape)
    _filter_kernel(to_nhwc_array(outputs), *map(to_nchw_array, (image, scales, sharpening)), out.numpy())
    return out


@jit_kernel
def _blend_kernel(
    weights: np.ndarray,
    inputs: np.ndarray,
    base: np.ndarray,
    scales: np.ndarray,
    selection: np.ndarray,
    products: np.ndarray,
    image: np.ndarray,
) -> None:
    batch, _, height, width = base.shape
    temporal_mask = load_vector(get_pointer(selection, 0), 0, PLANE_COUNT)
    spatial_mask = load_vector(get_pointer(selection, 0), PLANE_COUNT, PLANE_COUNT)
    weight_data, input_data, product_data = get_pointer(weights, 0), get_pointer(inputs, 0), get_pointer(products, 0)
    for item in range(batch):
        for y in range(height):
            row_start = (item * height + y - y % 2) * width + y % 2 * 2
            for x in range(width):
                offset = (row_start + 2 * x - (x & 1)) * PLANE_COUNT
                product = load_vector(weight_data, offset, PLANE_COUNT) * load_vector(input_data, offset, PLANE_COUNT)
                store_vector(product_data, offset, product)
                factors = temporal_mask * scales[item, 0, y, x] + spatial_mask * scales[item, 1, y, x]
                image[item, 0, y, x] = base[item, 0, y, x] + reduce_sum(product * factors)


@jit_kernel
def _filter_kernel(
    outputs: np.ndarray, image: np.ndarray, scales: np.ndarray, sharpening: np.ndarray, out: np.ndarray
) -> None:
    batch, _, height, width = image.shape
    for item in range(batch):
        for y in range(height):
            above, row, below = (
                get_pointer(image, (item * height + max(y - 1, 0)) * width),
                get_pointer(image, (item * height + y) * width),
                get_pointer(image, (item * height + min(y + 1, height - 1)) * width),
            )
            row_start = (item * height + y - y % 2) * width + y % 2 * 2
            for x in range(width):
                values = get_pointer(outputs, (row_start + 2 * x - (x & 1)) * FILTER_OUTPUT_COUNT)
                left, right, doubled = max(x - 1, 0), min(x + 1, width - 1), row[x] + row[x]
                correction = (
                    values[0] * (row[right] + row[left] - doubled)
                    + values[1] * (below[x] + above[x] - doubled)
                    + values[2] * (below[right] + above[left] - doubled)
                    + values[3] * (below[left] + above[right] - doubled)
                    + values[5] * scales[item, 1, y, x]
                )
                out[item, 0, y, x] = row[x] + sharpening[item, 0, y, x] * correction + values[4] * scales[item, 0, y, x]
