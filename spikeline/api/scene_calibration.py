"""Samples recordings of any length for the calibration from the scene."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from spikeline.api.recording_statistics import get_intact_readouts
from spikeline.core.bayer import PLANE_SLICES
from spikeline.core.events import Listener, ProgressEvent
from spikeline.core.range_set import ceil_div
from spikeline.errors import InputError
from spikeline.parameters import format_parameter
from spikeline.stages.color.planes import split_planes
from spikeline.stages.data.spikes import Spikes
from spikeline.stages.scene_calibration.estimator import (
    MIN_SEGMENT_LENGTH,
    SPACINGS,
    SceneEstimator,
    SceneProfile,
    list_exposure_centers,
)
from spikeline.storage.readers.base import Recording

MAX_SEGMENT_LENGTH, MAX_SEGMENT_COUNT = 1024, 24
CENTER_COUNT = 48  # for each spacing, over all segments
MIN_SIDE, MAX_PIXEL_COUNT = 16, 2**22  # of a frame; the estimate needs about 1.2 kB for each pixel


def estimate_scene_profile(
    recordings: dict[str, Recording], dark_rates: np.ndarray, listener: Listener, *, is_mosaic: bool = False
) -> SceneProfile:
    """Estimate the profile of the sensor that made `recordings`.

    Args:
        recordings: The recordings by name.
        dark_rates: Spikes per read-out in the dark, float32 (y, x).
        listener: Called with the progress through the sampled read-outs.
        is_mosaic: Whether the sensor has a Bayer pattern. Each of its four planes is then estimated alone.

    Raises:
        InputError: The frames have different or unsupported sizes, a recording is too short, or nothing moves.
    """
    _check_recordings(recordings, *dark_rates.shape, min_side=MIN_SIDE * (2 if is_mosaic else 1))
    indices = PLANE_SLICES if is_mosaic else [(slice(None), slice(None))]
    estimators, segments = (
        [SceneEstimator(dark_rates[index]) for index in indices],
        _select_segments(recordings.values()),
    )
    done, total = 0.0, sum(len(readouts) for _, readouts in segments)
    listener(ProgressEvent(done, total))
    for recording, readouts in segments:
        spikes, center_count = Spikes.of(recording.read(readouts)), ceil_div(CENTER_COUNT * len(readouts), total)
        planes = split_planes(spikes) if is_mosaic else [spikes]
        for spacing in SPACINGS:
            for center in list_exposure_centers(readouts, spacing, center_count):
                for estimator, plane in zip(estimators, planes, strict=True):
                    estimator.add_exposures(plane, center, spacing)
            listener(ProgressEvent(done + len(readouts) * (SPACINGS.index(spacing) + 1) / len(SPACINGS), total))
        done += len(readouts)
    profile = SceneProfile(*(np.empty(dark_rates.shape, dtype) for dtype in (np.float32, np.float32, bool, bool)))
    for estimator, index in zip(estimators, indices, strict=True):
        for name, values in vars(estimator.estimate_profile()).items():
            getattr(profile, name)[index] = values
    if not (profile.estimated & ~profile.bad).any():
        raise InputError(
            "no part of the scene moves enough to tell its texture from the sensor's pattern; record while moving the "
            f"camera across a textured scene, or give {format_parameter('flat')}"
        )
    return profile


def _check_recordings(recordings: dict[str, Recording], height: int, width: int, *, min_side: int) -> None:
    if min(height, width) < min_side or height * width > MAX_PIXEL_COUNT:
        raise InputError(
            f"the frames are {width}x{height}, and calibration from the scene needs sides of at least {min_side} "
            f"pixels and at most {MAX_PIXEL_COUNT:,} pixels in all"
        )
    for name, recording in recordings.items():
        if (size := (recording.layout.width, recording.layout.height)) != (width, height):
            raise InputError(
                f"{name} has frames of {size[0]}x{size[1]}, and {next(iter(recordings))} has {width}x{height}; "
                "give recordings of one sensor"
            )
        if (length := len(get_intact_readouts(recording))) < MIN_SEGMENT_LENGTH:
            raise InputError(f"{name} has {length} read-outs, and at least {MIN_SEGMENT_LENGTH} are needed")


def _select_segments(recordings: Iterable[Recording]) -> list[tuple[Recording, range]]:
    """Divide each recording into equal segments, and return up to `MAX_SEGMENT_COUNT` evenly spaced ones."""
    ranges = [(recording, get_intact_readouts(recording)) for recording in recordings]
    counts = [ceil_div(len(readouts), MAX_SEGMENT_LENGTH) for _, readouts in ranges]
    stops, segments = np.cumsum(counts), []
    for index in np.linspace(0, stops[-1] - 1, min(stops[-1], MAX_SEGMENT_COUNT)).round().astype(int):
        position = int(stops.searchsorted(index, "right"))
        (recording, readouts), count = ranges[position], counts[position]
        start, stop = (len(readouts) * int(index - stops[position] + count + side) // count for side in (0, 1))
        segments.append((recording, readouts[start:stop]))
    return segments
