"""Averages the images of a forward and a backward recurrent pass."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from spikeline.core.series import IMAGE, Kind
from spikeline.stages.base import Stage
from spikeline.stages.data.frames import Frames


class Merge(Stage):
    """The mean of two images: `past` from a forward recurrent pass, and `future` from a backward pass."""

    inputs: ClassVar[dict[str, Kind]] = {"past": IMAGE, "future": IMAGE}
    output = IMAGE

    def run(self, readouts: range, past: Frames, future: Frames) -> np.ndarray:
        return (past.numpy() + future.numpy()) / 2
