"""The `linear_demosaic` stage, and the base class of the stages that demosaic."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from spikeline.core.bayer import BayerPattern, get_red_position
from spikeline.core.series import COLOR_IMAGE, IMAGE, Kind
from spikeline.stages.base import Stage
from spikeline.stages.data.frames import Frames
from spikeline.stages.kernels.cpu.mosaic import FILTER_RADIUS, interpolate_mosaic


class DemosaicStage(Stage):
    """A stage that converts the images of a mosaic, its input `image`, to RGB."""

    output: ClassVar[Kind] = COLOR_IMAGE

    pattern: BayerPattern = Field("BGGR", description="set from the parameter `bayer` of `decode`")


class LinearDemosaic(DemosaicStage):
    """RGB images from each image of a Bayer mosaic alone, with the linear filters of Malvar, He and Cutler (2004)."""

    inputs: ClassVar[dict[str, Kind]] = {"image": IMAGE}
    spatial_context = FILTER_RADIUS

    def run(self, readouts: range, image: Frames) -> Frames:
        return Frames(readouts, interpolate_mosaic(image.stored(), *get_red_position(self.pattern)), COLOR_IMAGE)
