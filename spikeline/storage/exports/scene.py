"""Locates an output's frames in the sensor's frame, so that different crops and pixel sizes can be aligned."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from spikeline.core.region import Region
from spikeline.core.series import Series


def find_scene_region(series: Series, recipe: dict[str, Any]) -> Region:
    """Return the sensor's pixels that the frames of `series` cover.

    A series without an `offset` may follow the stages `crop` and `bin`, whose parameters are in its `recipe`.
    Frames that any other stage has resized are taken to cover all of that stage's input.
    """
    if series.offset or "source.width" not in recipe:
        return series.region
    region = Region(0, 0, recipe["source.width"], recipe["source.height"])
    if run_crop := next((value for key, value in recipe.items() if key.endswith(".(crop)")), None):
        region = Region.parse(run_crop)
    crops = _get_stage_parameters(recipe, "Crop", "left", "top", "width", "height")
    for left, top, width, height in dict.fromkeys(crops):  # equal crops are on parallel branches
        region = Region(region.left + left, region.top + top, width, height)
    bin_side = math.prod(pixels for (pixels,) in _get_stage_parameters(recipe, "Bin", "pixels"))
    if (region.width // bin_side, region.height // bin_side) == (series.width, series.height):
        return replace(region, width=series.width * bin_side, height=series.height * bin_side)
    return region


def _get_stage_parameters(recipe: dict[str, Any], class_name: str, *names: str) -> list[tuple[int, ...]]:
    """Return the parameters `names` of each built-in stage of the class `class_name`, from upstream to downstream."""
    stages = (key.removesuffix(".(code)") for key in recipe if key.endswith(".(code)") and recipe[key] == class_name)
    return [tuple(recipe[f"{stage}.{name}"] for name in names) for stage in stages]
