"""Divides the inputs of a stage into the planes of a mosaic, or into the components of an RGB image."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from spikeline.core.bayer import COMPONENTS, PLANE_SLICES
from spikeline.core.range_set import ceil_div
from spikeline.core.series import COLOR_IMAGE, FLOW, IMAGE
from spikeline.stages.data.calibration import Calibration
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.stages.kernels.cpu.mosaic import split_columns


def split_planes(values: Spikes | Intervals | Frames) -> list[Any]:
    """Return the four planes of `values`, in the order of `PLANE_SLICES`. A flow is scaled to a plane's pixels."""
    if isinstance(values, Intervals):
        return [Intervals(values.readouts, spikes) for spikes in split_planes(values.spikes)]
    if isinstance(values, Spikes):
        return _split_spikes(values)
    if values.kind.max_rows:
        return [values] * len(PLANE_SLICES)
    codes = values.stored() / 2 if values.kind == FLOW else values.stored()
    return [replace(values, codes=np.ascontiguousarray(codes[:, *index])) for index in PLANE_SLICES]


def interleave_planes(planes: list[Frames]) -> Frames:
    """Return the mosaic of the gray images `planes`. This inverts `split_planes`."""
    height, width = np.add(planes[0].shape, planes[-1].shape)
    codes = np.empty((len(planes[0].readouts), height, width), IMAGE.dtype)
    for plane, index in zip(planes, PLANE_SLICES, strict=True):
        codes[:, *index] = plane.stored()
    return Frames(planes[0].readouts, codes, IMAGE)


def split_components(values: Frames) -> list[Frames]:
    """Return R, G and B of an RGB image as gray images. Any other kind is repeated three times."""
    if values.kind != COLOR_IMAGE:
        return [values] * len(COMPONENTS)
    return [Frames(values.readouts, codes.copy(), IMAGE) for codes in np.moveaxis(values.stored(), -1, 0)]


def stack_components(components: list[Frames]) -> Frames:
    """Return the RGB image of three gray images. This inverts `split_components`."""
    return Frames(components[0].readouts, np.stack([frames.stored() for frames in components], -1), COLOR_IMAGE)


def _split_spikes(spikes: Spikes) -> list[Spikes]:
    planes, calibration = [], spikes.calibration
    assert calibration is None or isinstance(calibration, Calibration), "a luminance has no planes"
    packed_planes = [packed for row in range(2) for packed in split_columns(spikes.packed[:, row::2])]
    for packed, index in zip(packed_planes, PLANE_SLICES, strict=True):
        width = len(range(spikes.width)[index[1]])
        own = calibration and Calibration(calibration.scale[index].copy(), calibration.offset[index].copy())
        planes.append(Spikes(spikes.readouts, np.ascontiguousarray(packed[..., : ceil_div(width, 8)]), width, own))
    return planes
