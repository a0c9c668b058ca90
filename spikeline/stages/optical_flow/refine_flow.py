"""The `refine_flow` stage, which refines any flow on any series of images."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from pydantic import Field

from spikeline.core.series import CLIP_STRIDE, FLOW, IMAGE, Kind, Series
from spikeline.errors import ConfigError
from spikeline.stages.base import Context, Stage
from spikeline.stages.data.frames import Frames
from spikeline.stages.optical_flow.concurrency import MIN_CONCURRENT_COUNT, map_readouts
from spikeline.stages.optical_flow.refinement import refine_flow


class RefineFlow(Stage):
    """Refines a flow at full resolution, by matching each image with the previous and the next one."""

    inputs: ClassVar[dict[str, Kind]] = {"flow": FLOW, "image": IMAGE}
    output = FLOW
    spatial_context = 32
    seconds_per_pixel = 5e-7
    scratch_per_pixel = 250 * MIN_CONCURRENT_COUNT

    backward: bool = Field(False, description="the flow points to the next image, and not to the previous one")

    def series(self, inputs: dict[str, Series]) -> Series:
        flow_readouts, image_readouts = inputs["flow"].readouts, inputs["image"].readouts
        if flow_readouts != image_readouts or image_readouts.step != CLIP_STRIDE:
            raise ConfigError(
                f"its inputs must have the same read-outs, {CLIP_STRIDE} apart, "
                f"but flow has {flow_readouts} and image has {image_readouts}"
            )
        return super().series(inputs)

    def context(self) -> dict[str, Context]:
        return {"image": (CLIP_STRIDE, CLIP_STRIDE)}

    def run(self, readouts: range, flow: Frames, image: Frames) -> np.ndarray:
        images = dict(zip(image.readouts, image.numpy(), strict=True))
        step = -CLIP_STRIDE if self.backward else CLIP_STRIDE

        def refine_item(readout: int) -> np.ndarray:
            (first_flow,) = flow.between(readout, readout).numpy()
            if readout - step not in images:
                return first_flow
            return refine_flow(first_flow, images[readout], images[readout - step], images.get(readout + step))

        return np.stack(map_readouts(refine_item, readouts, image.shape))
