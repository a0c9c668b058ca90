"""Images with no salient object, made from the backgrounds of image and mask pairs."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.learning.datasets.image_mask_pairs import ImageMaskPair
from spikeline.learning.simulator.sampler import RandomSampler

BOX_ASPECTS = (0.6, 1, 1.6)  # width divided by height
BOX_FRACTIONS = (0.7, 0.6, 0.5, 0.42, 0.35, 0.28)  # a box's geometric mean side, divided by the image's
WALL_PROBABILITY, BAND_PROBABILITY = 0.25, 0.5
MAX_BAND_FRACTION = 0.75  # of the image's height or width


def make_empty_pair(pair: ImageMaskPair, sampler: RandomSampler) -> ImageMaskPair:
    """Return an image with a zero mask: a crop of the background of `pair`, a wall, or `pair` behind a band of wall."""
    crop = crop_background(pair, sampler)
    wall = render_wall(torch.zeros_like(pair.image) if crop is None else crop, sampler)
    image = cover_objects(pair, wall) if sampler.sample_bernoulli(BAND_PROBABILITY) else None
    if image is None:
        image = wall if crop is None or sampler.sample_bernoulli(WALL_PROBABILITY) else crop
    return ImageMaskPair(image, torch.zeros_like(image))


def render_wall(texture: Tensor, sampler: RandomSampler) -> Tensor:
    """Return a smoothly shaded gray level, 0 to 1, with a faint copy of `texture`, (y, x)."""
    nodes = texture.new_tensor([sampler.sample_uniform(-1, 1) for _ in range(9)]).view(1, 1, 3, 3)
    shading = F.interpolate(nodes, texture.shape, mode="bicubic", align_corners=True)[0, 0]
    variation = sampler.sample_log_uniform(0.01, 0.4) * shading
    variation += sampler.sample_log_uniform(0.05, 1) * (texture - texture.mean())
    return (sampler.sample_uniform(0.1, 0.8) * (1 + variation)).clamp(0, 1)


def cover_objects(pair: ImageMaskPair, wall: Tensor) -> Tensor | None:
    """Return the image with `wall` over all rows, or else all columns, of its objects; None if too little is left.

    A network that never saw such a band marks it, because it is uniform and differs from its surroundings.
    """
    for axis in (0, 1):
        indices = pair.mask.any(1 - axis).nonzero()[:, 0].tolist()
        if indices and (length := indices[-1] + 1 - indices[0]) <= MAX_BAND_FRACTION * pair.mask.shape[axis]:
            image = pair.image.clone()
            band = image.narrow(axis, indices[0], length)
            band.copy_(F.interpolate(wall[None, None], band.shape, mode="bilinear")[0, 0])
            return image
    return None


def crop_background(pair: ImageMaskPair, sampler: RandomSampler) -> Tensor | None:
    """Return a random box of the largest listed size that holds no salient pixel, or None if no size fits."""
    counts = F.pad(pair.mask.cumsum(0).cumsum(1), (1, 0, 1, 0))
    for fraction in BOX_FRACTIONS:
        side, first_index = fraction * pair.mask.numel() ** 0.5, sampler.sample_index(len(BOX_ASPECTS))
        for aspect in BOX_ASPECTS[first_index:] + BOX_ASPECTS[:first_index]:
            height, width = max(1, round(side / aspect**0.5)), max(1, round(side * aspect**0.5))
            row_counts = counts[height:] - counts[:-height]
            corners = (row_counts[:, width:] == row_counts[:, :-width]).nonzero()
            if len(corners):
                top, left = corners[sampler.sample_index(len(corners))].tolist()
                return pair.image[top : top + height, left : left + width]
    return None
