"""Random changes of an example that keep its pattern, applied to its features so that those are computed only once."""

from __future__ import annotations

import torch
from torch import Tensor

from spikeline.learning.demosaic.examples import DemosaicExample
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.stages.networks.demosaic.demosaic_net import CELL_COMPONENTS
from spikeline.stages.networks.demosaic.features import MosaicFeatures

TRANSPOSED_PIXELS = [0, 2, 1, 3]  # also the parities
MIN_COLOR_GAIN, MAX_COLOR_GAIN = 0.5, 1.3  # of R and B; a sensor is usually most sensitive to G
COLOR_GAIN_FRACTION = 0.4


def augment_example(example: DemosaicExample, cell_count: int, sampler: RandomSampler) -> DemosaicExample:
    """Return a random square of `cell_count` cells of `example`, with a random symmetry and random color gains."""
    top, left = (sampler.sample_index(side - cell_count + 1) for side in example.image.shape[1:3])
    *features, image = (
        values[:, top : top + cell_count, left : left + cell_count] for values in (*example.features, example.image)
    )
    example = DemosaicExample(MosaicFeatures(*features), image, example.gain)
    if sampler.sample_bernoulli(0.5):
        example = transpose_example(example)
    if sampler.sample_bernoulli(0.5):
        example = rotate_example(example)
    if sampler.sample_bernoulli(COLOR_GAIN_FRACTION):
        red, blue = (sampler.sample_log_uniform(MIN_COLOR_GAIN, MAX_COLOR_GAIN) for _ in range(2))
        example = _scale_colors(example, torch.tensor([red, 1, blue]))
    return example


def transpose_example(example: DemosaicExample) -> DemosaicExample:
    """Return the example of the scene with x and y exchanged."""
    mosaic, sums, weights, velocity, image = (values.transpose(1, 2) for values in (*example.features, example.image))
    sums = sums.unflatten(5, (2, 2)).unflatten(4, (2, 2)).permute(0, 1, 2, 3, 5, 4, 7, 6).reshape(sums.shape)
    features = MosaicFeatures(mosaic[..., TRANSPOSED_PIXELS], sums, weights[..., TRANSPOSED_PIXELS], velocity.flip(3))
    return DemosaicExample(features, image[:, :, :, TRANSPOSED_PIXELS], example.gain)


def rotate_example(example: DemosaicExample) -> DemosaicExample:
    """Return the example of the scene rotated by 180 degrees, with R and B exchanged."""
    mosaic, sums, weights, velocity = example.features
    features = MosaicFeatures(mosaic.flip(1, 2, 3), sums.flip(1, 2, 5), weights.flip(1, 2), -velocity.flip(1, 2))
    return DemosaicExample(features, example.image.flip(1, 2, 3, 4), example.gain)


def _scale_colors(example: DemosaicExample, gains: Tensor) -> DemosaicExample:
    pixels, features = torch.arange(4), example.features
    pixel_gains = gains[list(CELL_COMPONENTS)]
    sums = features.sums * pixel_gains[pixels[:, None] ^ pixels]
    features = features._replace(mosaic=features.mosaic * pixel_gains, sums=sums)
    return DemosaicExample(features, example.image * gains, example.gain)
