"""The interface between scenes and the simulated camera."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

type Times = Sequence[float] | np.ndarray  # ascending instants, in read-outs


class GroundTruth(NamedTuple):
    """The exact values of a scene. The flow spans `CLIP_STRIDE` read-outs. What a scene does not know is None."""

    image: Tensor  # float32 (read-out, y, x), or (read-out, y, x, RGB) of a color scene; 1 for white
    flow: Tensor | None = None  # float32 (read-out, component, y, x), in pixels, to a point's previous position
    saliency: Tensor | None = None  # float32 (read-out, y, x), 0 to 1


class Scene(Protocol):
    """A source of light and ground truth."""

    def render_light(self, times: Times) -> Tensor:
        """Return the light at `times`: float32 (time, y, x), 1 for white and never negative."""

    def render_ground_truth(self, readouts: range) -> GroundTruth:
        """Return the ground truth at the instants `readouts`."""
