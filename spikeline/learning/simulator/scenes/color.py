"""Scenes in color, as a sensor with a Bayer pattern receives them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from spikeline.core.bayer import COMPONENTS, PLANE_SLICES, BayerPattern, sample_mosaic
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.base import GroundTruth, Times
from spikeline.learning.simulator.scenes.layered import LayeredScene
from spikeline.learning.simulator.scenes.photograph import SceneAppearance, build_photograph_scene
from spikeline.learning.simulator.scenes.video import VideoScene


class ColorLayeredScene:
    """A `Scene` whose light is a mosaic, and whose true image is RGB."""

    def __init__(self, components: Sequence[LayeredScene], pattern: BayerPattern) -> None:
        """Create the scene from `components`: one scene each for R, G and B, with the same motion and opacities."""
        self._components = components
        self._planes = [
            components[COMPONENTS.index(color)].select_pixels(index)
            for color, index in zip(pattern, PLANE_SLICES, strict=True)
        ]

    def render_light(self, times: Times) -> Tensor:
        planes = [scene.render_light(times) for scene in self._planes]
        mosaic = planes[0].new_empty(len(times), *self._components[0].shape)
        for plane, index in zip(planes, PLANE_SLICES, strict=True):
            mosaic[:, *index] = plane
        return mosaic

    def render_ground_truth(self, readouts: range) -> GroundTruth:
        red = self._components[0].render_ground_truth(readouts)
        others = (scene.render_light(readouts) for scene in self._components[1:])
        return red._replace(image=torch.stack([red.image, *others], -1))


class ColorVideoScene:
    """A `Scene` of an RGB video, whose light is a mosaic."""

    def __init__(
        self, frames: Iterator[np.ndarray], shape: tuple[int, int], period: int, device: str, pattern: BayerPattern
    ) -> None:
        """Create the scene. The arguments are those of `VideoScene`, and each of `frames` is (RGB, y, x)."""
        self._video, self._pattern = VideoScene(frames, shape, period, device), pattern

    def render_light(self, times: Times) -> Tensor:
        return sample_mosaic(self._video.render_light(times).movedim(1, -1), self._pattern)

    def render_ground_truth(self, readouts: range) -> GroundTruth:
        return GroundTruth(self._video.render_light(readouts).movedim(1, -1))


def build_color_photograph_scene(
    photographs: ImageSequence,
    shape: tuple[int, int],
    appearance: SceneAppearance,
    sampler: RandomSampler,
    pattern: BayerPattern,
    device: str = "cpu",
) -> ColorLayeredScene:
    """Build the scene of `build_photograph_scene` in color, for a sensor with `pattern`."""
    samplers = [deepcopy(sampler), deepcopy(sampler), sampler]  # so each component makes the same random choices
    components = [
        build_photograph_scene(photographs.select_component(index), shape, appearance, own_sampler, device)
        for index, own_sampler in enumerate(samplers)
    ]
    return ColorLayeredScene(components, pattern)
