"""Spatial and temporal binning, which trades resolution for lower noise."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from spikeline.core.series import CLIP_STRIDE, IMAGE, Kind, Series
from spikeline.errors import ConfigError
from spikeline.stages.base import Context, Stage
from spikeline.stages.data.frames import Frames


class Bin(Stage):
    """The mean over square blocks of pixels and groups of consecutive images. Incomplete bins are dropped."""

    inputs: ClassVar[dict[str, Kind]] = {"image": IMAGE}
    output = IMAGE

    pixels: int = Field(2, ge=1, description="the side of a block, in pixels")
    images: int = Field(
        1, ge=1, le=1024, description="images in a group; the result has the read-out of the middle one"
    )

    def series(self, inputs: dict[str, Series]) -> Series:
        image = inputs["image"]
        if self.pixels > min(image.height, image.width):
            raise ConfigError(f"a block with pixels={self.pixels} does not fit in a {image.width}x{image.height} image")
        if self.images > 1 and image.readouts.step != CLIP_STRIDE:
            raise ConfigError(
                f"images={self.images} requires an input stride of {CLIP_STRIDE} read-outs, not {image.readouts.step}"
            )
        centers = image.readouts[self.images // 2 :: self.images][: len(image) // self.images]
        return replace(image, readouts=centers, height=image.height // self.pixels, width=image.width // self.pixels)

    def context(self) -> dict[str, Context]:
        return {"image": (self.images // 2 * CLIP_STRIDE, (self.images - 1) // 2 * CLIP_STRIDE)}

    def run(self, readouts: range, image: Frames) -> Frames:
        side = self.pixels
        height, width = (length // side for length in image.shape)
        groups = image.stored().reshape(len(readouts), self.images, *image.shape)
        # Integer sums are exact, so the result does not depend on the order of summation.
        sums = groups[:, 0].astype(np.uint64) if self.images == 1 else groups.sum(1, np.uint64)
        row_sums = sum(sums[:, y : height * side : side] for y in range(side))
        total = np.asarray(sum(np.asarray(row_sums)[:, :, x : width * side : side] for x in range(side)))
        sample_count = self.images * side * side
        return Frames(readouts, ((total + sample_count // 2) // sample_count).astype(IMAGE.dtype), IMAGE)
