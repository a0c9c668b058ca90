"""Simulated saliency scenes: an image and mask pair, optionally with another pair's object moving across it."""

from __future__ import annotations

import cmath
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.learning.datasets.image_mask_pairs import ImageMaskPair
from spikeline.learning.saliency.empty_scenes import make_empty_pair
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.layered import Layer, LayeredScene
from spikeline.learning.simulator.scenes.motion import Motion
from spikeline.learning.simulator.sensor import DEFAULT_GAIN, NO_NOISE, Noise
from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS as SSMT_CONDITIONS

# In frame widths per read-out, relative to the background.
MIN_OBJECT_SPEED, MAX_OBJECT_SPEED = 1 / 1000, 1 / 200
# Of the moving objects in training. Without them, the motion head marks the surroundings of a high-contrast object.
HIGH_CONTRAST_FRACTION = 0.5


@dataclass(frozen=True)
class SaliencySceneConditions:
    """A scene's motion and its sensor."""

    pan_speed: float = 0  # frame widths per read-out
    is_empty: bool = False  # the background has no salient object
    has_moving_object: bool = False  # a second object, with its own motion
    is_camouflaged: bool = False  # the second object has the background's texture
    gain: float = DEFAULT_GAIN
    noise: Noise = NO_NOISE
    resolution_scale: float = 1  # the sensor's side length divided by the network's
    augment: bool = False  # randomize the crop, flip and tone curve


VALIDATION_CONDITIONS = {
    "still": SaliencySceneConditions(),
    "panning": SaliencySceneConditions(pan_speed=1 / 800),
    "moving": SaliencySceneConditions(has_moving_object=True),
    "moving-panning": SaliencySceneConditions(pan_speed=1 / 1600, has_moving_object=True),
    "camouflaged": SaliencySceneConditions(has_moving_object=True, is_camouflaged=True),
    "dark": SaliencySceneConditions(pan_speed=1 / 3200, gain=SSMT_CONDITIONS["dark"].gain),
    "noisy": SaliencySceneConditions(pan_speed=1 / 3200, noise=SSMT_CONDITIONS["noisy"].noise),
    "fine": SaliencySceneConditions(pan_speed=1 / 3200, resolution_scale=2),
    "empty": SaliencySceneConditions(pan_speed=1 / 3200, is_empty=True, noise=SSMT_CONDITIONS["noisy"].noise),
}


def sample_conditions(
    sampler: RandomSampler, *, moving_fraction: float, empty_fraction: float
) -> SaliencySceneConditions:
    """Sample training conditions.

    Args:
        sampler: The source of all random choices.
        moving_fraction: The probability of a second, moving object.
        empty_fraction: The probability of a background with no salient object. The two are independent.
    """
    noise = Noise(
        photons=sampler.sample_log_uniform(300, 5000), fixed_pattern=sampler.sample_uniform(0, 0.05), hot_pixels=3e-4
    )
    return SaliencySceneConditions(
        pan_speed=sampler.sample_log_uniform(1 / 10000, 1 / 400) * sampler.sample_bernoulli(0.65),
        has_moving_object=sampler.sample_bernoulli(moving_fraction),
        is_camouflaged=sampler.sample_bernoulli(0.4),
        gain=sampler.sample_uniform(0.4, 0.8)
        if sampler.sample_bernoulli(0.4)
        else sampler.sample_log_uniform(0.05, 0.8),
        noise=noise if sampler.sample_bernoulli(0.25) else NO_NOISE,
        resolution_scale=1.5 if sampler.sample_bernoulli(0.2) else 1,
        augment=True,
        is_empty=sampler.sample_bernoulli(empty_fraction),
    )


def build_image_and_mask_scenes(
    pair: ImageMaskPair,
    object_pair: ImageMaskPair,
    side: int,
    conditions: SaliencySceneConditions,
    sampler: RandomSampler,
) -> list[LayeredScene]:
    """Return two scenes with the same motion: one renders the image, and the other the mask.

    Args:
        pair: The background. Without `conditions.augment`, it exactly fills the frame at read-out 0.
        object_pair: The source of the moving object.
        side: The frame's side length, in pixels.
        conditions: The motion and augmentation.
        sampler: The source of all random choices.
    """
    scale, aspect, motion = 1.0, 1.0, Motion(velocity=sampler.sample_vector(conditions.pan_speed * side))
    if conditions.is_empty:
        pair = make_empty_pair(pair, sampler)
    if conditions.augment:
        pair, object_pair = _augment_pair(pair, sampler), _augment_pair(object_pair, sampler)
        scale, aspect = sampler.sample_log_uniform(0.72, 1.08), sampler.sample_log_uniform(0.88, 1.14)
        shift = sampler.sample_vector(sampler.sample_uniform(0, abs(1 / scale - 1) / 2 + 0.04) * side)
        motion = replace(motion, pose=cmath.rect(1, sampler.sample_uniform(-0.15, 0.15)), origin=shift)
    image, mask = _resize_pair(pair, side / scale * aspect, side / scale / aspect)
    image_layers, mask_layers = [Layer(image, motion)], [Layer(mask, motion)]
    if conditions.has_moving_object:
        object_size = side * sampler.sample_uniform(0.45, 0.8)
        texture, object_mask = _resize_pair(object_pair, object_size, object_size)
        if conditions.is_camouflaged:
            top, left = (sampler.sample_index(length - len(object_mask) + 1) for length in image.shape)
            texture = image[top : top + len(object_mask), left : left + len(object_mask)].flip(1)
        elif conditions.augment and sampler.sample_bernoulli(HIGH_CONTRAST_FRACTION):
            texture = (3 * (texture - texture.mean()) / (texture.std() + 0.01)).sigmoid()
        velocity = motion.velocity + sampler.sample_vector(
            sampler.sample_log_uniform(MIN_OBJECT_SPEED, MAX_OBJECT_SPEED) * side
        )
        object_motion = Motion(
            origin=sampler.sample_vector(sampler.sample_uniform(0.15, 0.38) * side), velocity=velocity
        )
        image_layers.append(Layer(texture, object_motion, object_mask, is_salient_object=True))
        mask_layers.append(Layer(torch.ones_like(object_mask), object_motion, object_mask, is_salient_object=True))
    return [LayeredScene(layers, (side, side)) for layers in (image_layers, mask_layers)]


def _resize_pair(pair: ImageMaskPair, height: float, width: float) -> Tensor:
    planes = F.interpolate(torch.stack(pair)[None], (round(height), round(width)), mode="bicubic", antialias=True)
    return planes[0].clamp(0, 1)


def _augment_pair(pair: ImageMaskPair, sampler: RandomSampler) -> ImageMaskPair:
    image, mask = (plane.flip(1) for plane in pair) if sampler.sample_bernoulli(0.5) else pair
    black_level = max(0, sampler.sample_uniform(-0.5, 0.25))
    return ImageMaskPair(black_level + (1 - black_level) * image ** sampler.sample_log_uniform(0.7, 1.8), mask)
