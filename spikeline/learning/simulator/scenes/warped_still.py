"""A scene as the REDS spike benchmark makes one: a sharp still, warped bilinearly away from one key read-out.

The velocity changes at the key read-out, and the light on one side of it may come from a resampled copy of the still.
The ground truth is interpolated bicubically, so it is sharper than the light.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spikeline.core.series import CLIP_STRIDE
from spikeline.learning.simulator.scenes.base import GroundTruth, Times
from spikeline.learning.simulator.scenes.sampling import sample_image
from spikeline.stages.networks.warping import InterpolationMode

FLOW_ITERATIONS = 4  # of the fixed-point iteration that inverts a warp


class WarpedSide(NamedTuple):
    """The scene before or after the key read-out. Both tensors have the size of the still."""

    image: Tensor  # float32 (y, x), 0 to 1: the source of the light
    velocity: Tensor  # complex64 (y, x): x + iy, in pixels per read-out


@dataclass(frozen=True)
class WarpedStillScene:
    """A `Scene` that shows the center of `still` at `key_readout`.

    Attributes:
        still: float32 (y, x), 0 to 1.
        sides: The scene before and after `key_readout`.
        key_readout: The read-out at which the warp is the identity.
        shape: The frame's height and width, at most those of `still`.
    """

    still: Tensor
    sides: tuple[WarpedSide, WarpedSide]
    key_readout: int
    shape: tuple[int, int]

    def render_light(self, times: Times) -> Tensor:
        ages = np.asarray(times) - self.key_readout
        return torch.cat(
            [
                self._warp_image(side.image, side, side_ages, "bilinear")
                for side, side_ages in zip(self.sides, (ages[ages < 0], ages[ages >= 0]), strict=True)
                if len(side_ages)
            ]
        )

    def render_ground_truth(self, readouts: range) -> GroundTruth:
        ages = [readout - self.key_readout for readout in readouts]
        images = [self._warp_image(self.still, self.sides[age >= 0], np.array([age]), "bicubic") for age in ages]
        return GroundTruth(torch.cat(images), torch.stack([self._compute_flow(age) for age in ages]))

    def _get_frame_slices(self) -> tuple[slice, ...]:
        starts = ((still_side - side) // 2 for still_side, side in zip(self.still.shape, self.shape, strict=True))
        return tuple(slice(start, start + side) for start, side in zip(starts, self.shape, strict=True))

    def _get_points(self) -> Tensor:
        """Return the frame's pixels as complex64 (y, x) coordinates, relative to the center of the still."""
        y, x = (
            torch.arange(side, device=self.still.device)[indices] - (side - 1) / 2
            for side, indices in zip(self.still.shape, self._get_frame_slices(), strict=True)
        )
        return torch.complex(*torch.meshgrid(x, y, indexing="xy"))

    def _warp_image(self, image: Tensor, side: WarpedSide, ages: np.ndarray, mode: InterpolationMode) -> Tensor:
        displacements = torch.from_numpy(ages).to(image)[:, None, None] * side.velocity[self._get_frame_slices()]
        return sample_image(image, self._get_points() - displacements, mode).clamp_(0, 1)

    def _compute_flow(self, age: int) -> Tensor:
        """Return the flow, (2, y, x), from the time `age` after the key read-out to `CLIP_STRIDE` read-outs earlier."""
        points, previous_age = self._get_points(), age - CLIP_STRIDE
        still_points = points - age * self.sides[age >= 0].velocity[self._get_frame_slices()]
        velocity, previous_points = self.sides[previous_age >= 0].velocity, points[None]
        for _ in range(FLOW_ITERATIONS):
            components = (sample_image(part, previous_points, "bilinear") for part in (velocity.real, velocity.imag))
            previous_points = still_points + previous_age * torch.complex(*components)
        return torch.view_as_real(previous_points[0] - points).permute(2, 0, 1)
