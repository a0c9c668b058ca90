"""Scenes of photographs in synthetic motion: a background, and irregular patches of a second photograph above it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.core.series import CLIP_STRIDE
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.layered import Grain, Layer, LayeredScene
from spikeline.learning.simulator.scenes.motion import Motion
from spikeline.learning.simulator.scenes.textures import generate_smooth_noise

MAX_LAYER_SPEED = 1.5  # pixels per read-out, unless `SceneAppearance.speed` is greater


@dataclass(frozen=True)
class SceneAppearance:
    """The speed and the degradations of a photograph scene."""

    speed: float  # pixels per read-out; each layer moves at 0.5 to 1.5 times this speed
    grain: float = 0  # standard deviation, in gray levels of 0 to 1
    grain_timing: tuple[int, int] = (CLIP_STRIDE, 0)  # the grain's period and phase, in read-outs
    contrast: float = 1
    edge_gain: float = 0  # if not 0, the slope of a tone curve that leaves two gray levels, like print
    flicker: float = 0
    glare: float = 0  # if not 0, the factor on the background, in front of which the patches are nearly white
    augment: bool = True  # randomize each photograph's rotation, zoom and gamma


def build_photograph_scene(
    photographs: Sequence[np.ndarray],
    shape: tuple[int, int],
    appearance: SceneAppearance,
    sampler: RandomSampler,
    device: str = "cpu",
) -> LayeredScene:
    """Build a two-layer scene with random motion.

    Args:
        photographs: The images to choose from, each float32 (y, x), 0 to 1.
        shape: The frame's height and width.
        appearance: The speed and degradations.
        sampler: The source of all random choices.
        device: "cpu" or "cuda".
    """
    speeds = [
        min(appearance.speed * sampler.sample_log_uniform(0.5, 1.5), max(MAX_LAYER_SPEED, appearance.speed))
        for _ in range(2)
    ]
    if appearance.augment:
        speeds = [speed * sampler.sample_bernoulli(0.92) for speed in speeds]
    pan = sampler.sample_vector(speeds[0]) * sampler.sample_bernoulli(0.6)  # camera motion, common to both layers
    relative_speed = sampler.sample_log_uniform(0.1, 0.8) if pan else 1
    layers = []
    for is_foreground, speed in enumerate(speeds):
        image = torch.from_numpy(photographs[sampler.sample_index(len(photographs))]).to(device)
        pose, origin = complex(max(1, min(image.shape[0] / shape[0], image.shape[1] / shape[1], 1.5))), 0j
        if appearance.augment:
            image = (image + 1e-9).log_().mul_(sampler.sample_log_uniform(0.6, 1.4)).exp_()  # 5 times faster than pow
            pose, origin = (
                sampler.sample_vector(sampler.sample_log_uniform(0.75, 1.6)),
                sampler.sample_vector(sampler.sample_uniform(0, 0.4 * min(image.shape))),
            )
        if appearance.edge_gain:
            detail = (
                image - F.interpolate(F.adaptive_avg_pool2d(image[None, None], 32), image.shape, mode="bilinear")[0, 0]
            )
            dark, bright = sampler.sample_uniform(0.02, 0.3), sampler.sample_uniform(0.6, 1)
            image = dark + (bright - dark) * (detail * (appearance.edge_gain / (detail.std() + 1e-3)) + image).sigmoid()
        if appearance.contrast < 1:
            image = image.lerp(image.mean(), 1 - appearance.contrast)
        if appearance.glare:
            image = image.lerp(torch.ones_like(image), 0.8) if is_foreground else image * appearance.glare
        motion = Motion(
            pose,
            origin,
            velocity=pan + sampler.sample_vector(speed * relative_speed),
            oscillations=(sampler.sample_oscillation(speed * sampler.sample_uniform(0, 0.6)),),
            spin=sampler.sample_oscillation(speed * sampler.sample_uniform(0, 1) ** 2 / max(150, *shape)),
            ripple=sampler.sample_oscillation(speed * sampler.sample_uniform(0, 0.5)),
            wave_vector=sampler.sample_vector(sampler.sample_log_uniform(0.005, 0.04)),
        )
        opacity = _sample_patch_opacity(sampler).to(device) if is_foreground else None
        grain = (
            Grain(*_sample_grain(image, appearance.grain, sampler), *appearance.grain_timing)
            if appearance.grain
            else None
        )
        layers.append(Layer(image, motion, opacity, grain=grain))
    return LayeredScene(layers, shape, flicker=appearance.flicker)


def _sample_patch_opacity(sampler: RandomSampler) -> Tensor:
    octaves = ((9, 1), (24, sampler.sample_uniform(0, 0.6)), (64, sampler.sample_uniform(0, 0.3)))
    field = torch.stack(
        [
            generate_smooth_noise(sampler.rng, (128, 128), (cell_count, cell_count)) * amplitude
            for cell_count, amplitude in octaves
        ]
    ).sum(0)
    field = F.interpolate(field[None, None], scale_factor=4, mode="bilinear")[0, 0]
    return field.sub_(sampler.sample_uniform(0.2, 1.6)).mul_(25).add_(0.5).clamp_(0, 1)


def _sample_grain(image: Tensor, level: float, sampler: RandomSampler) -> tuple[Tensor, Tensor]:
    """Return the `field` and `strength` of a `Grain`.

    The strength is partly uniform, like sensor noise, and partly follows the image gradient, like aliasing and
    compression artifacts.
    """
    height, width = image.shape
    grain_size = sampler.sample_log_uniform(1, 2.2)
    field = generate_smooth_noise(
        sampler.rng, (height, width), (math.ceil(height / grain_size), math.ceil(width / grain_size))
    )
    gradient = F.pad(image.diff(dim=0).abs(), (0, 0, 0, 1)) + F.pad(image.diff(dim=1).abs(), (0, 1))
    strength = (
        (gradient / (gradient.mean() + 0.01)).sqrt().lerp(torch.ones_like(gradient), sampler.sample_uniform(0, 1))
    )
    return field.to(image.device), level * strength
