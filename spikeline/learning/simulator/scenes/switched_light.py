"""A scene whose illumination changes abruptly, as with a flash or a lamp that is switched."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spikeline.learning.simulator.scenes.base import GroundTruth, Scene, Times


class LightSwitch(NamedTuple):
    """A linear change of the illumination between two `levels`, each 0 to 1, over the read-outs `times`."""

    times: tuple[float, float]
    levels: tuple[float, float]


@dataclass(frozen=True)
class SwitchedLightScene:
    """A grayscale `Scene` that multiplies the light of `scene` by the level of `switch`."""

    scene: Scene
    switch: LightSwitch

    def render_light(self, times: Times) -> Tensor:
        return self._illuminate(self.scene.render_light(times), times)

    def render_ground_truth(self, readouts: range) -> GroundTruth:
        ground_truth = self.scene.render_ground_truth(readouts)
        return ground_truth._replace(image=self._illuminate(ground_truth.image, readouts))

    def _illuminate(self, images: Tensor, times: Times) -> Tensor:
        return images * torch.from_numpy(np.interp(times, *self.switch)).to(images)[:, None, None]
