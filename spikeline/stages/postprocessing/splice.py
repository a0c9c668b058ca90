"""Replaces the first image of a series. The published SSMT takes its first image from another method."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from spikeline.core.series import IMAGE, Kind
from spikeline.stages.base import Stage, State
from spikeline.stages.data.frames import Frames


class Splice(Stage):
    """The first image of a recording from the input `first`, and all later images from `rest`."""

    inputs: ClassVar[dict[str, Kind]] = {"first": IMAGE, "rest": IMAGE}
    output = IMAGE
    stateful = True

    def run(self, readouts: range, first: Frames, rest: Frames, state: State) -> Frames:
        if state:
            return rest
        state["begun"] = np.ones(1, bool)  # the key is stored in checkpoints
        return Frames(readouts, np.concatenate([first.stored()[:1], rest.stored()[1:]]), IMAGE)
