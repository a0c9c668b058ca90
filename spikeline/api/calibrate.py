"""`spikeline.calibrate`."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np

from spikeline.api.recording_statistics import count_recording_spikes, get_intact_readouts
from spikeline.api.recordings import open_sources
from spikeline.api.scene_calibration import estimate_scene_profile
from spikeline.core.bayer import PLANE_SLICES, BayerPattern, check_mosaic_size, get_pattern, parse_bayer
from spikeline.core.events import Listener, log_notices
from spikeline.core.frame_layout import PADDED_LAYOUT, FrameLayout
from spikeline.errors import InputError, OutputExistsError, ParameterError, SpikelineError, make_output_exists_error
from spikeline.parameters import format_parameter
from spikeline.stages.color.detection import check_counts_not_mosaic, check_not_mosaic
from spikeline.stages.data.calibration import MAX_GAIN, MIN_GAIN, SATURATION_RATE, find_hot_pixels
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.in_memory import RecordingInputs, resolve_sources
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.sensor_profile import SensorProfile

MAX_READOUT_COUNT = 2**16  # that are read from each recording; more would not improve the estimate
MIN_FLAT_SPIKE_COUNT = 100  # of the median pixel; its gain is then known to half a percent
MIN_DARK_READOUT_COUNT = 1000
MAX_BAD_FRACTION = 0.05
MAX_SATURATED_FRACTION = MAX_BAD_FRACTION / 5
PATCH_SIZE = 8  # pixels; the fixed pattern averages out over a patch, and a scene does not
MIN_UNIFORMITY = 0.6  # the ratio of the flat's dim patches to its bright patches


def calibrate(
    flat: RecordingInputs | None = None,
    dark: RecordingInputs | None = None,
    *,
    scene: RecordingInputs | None = None,
    out: str | os.PathLike[str],
    bayer: str | None = None,
    join: bool | None = None,
    overwrite: bool = False,
    listener: Listener = log_notices,
    **reader_options: Any,
) -> SensorProfile:
    """Measure a sensor's fixed pattern, dark current and bad pixels, for the `sensor` option of `run`.

    Args:
        flat: A recording of a blank, evenly lit surface: a path, or an array with shape (readout, y, x).
        dark: A recording with the lens covered. Without it, the mean dark current is taken as zero.
        scene: Instead of `flat`, any number of ordinary recordings from the sensor. Pixels over which the scene never
            moves keep a gain of 1, and are not marked as bad.
        out: The profile to write, such as "sensor.safetensors".
        bayer: The pattern of a color sensor, as for `run`. Each color is then calibrated to its own mean.
        join: Whether a directory's numbered files are parts of one recording.
        overwrite: Whether to replace an earlier profile. Any other file is never replaced.
        listener: Called with each notice of the reader, and with the progress through `scene`. By default, notices are
            logged.
        **reader_options: The layout of the files, as for `run`.

    Returns:
        The profile, with the (y, x) arrays `gain` (float32), `dark` (float32, spikes per read-out) and `bad` (bool).
        A profile from `scene` also has `estimated` (bool), the mask of the pixels that the recordings determined.

    Raises:
        InputError: A recording is too short, too dark, saturated or unevenly lit, or `scene` shows no motion.
        ParameterError: Both or neither of `flat` and `scene` are given, or a recording shows a mosaic and `bayer`
            is not given.
    """
    inputs = scene if flat is None else flat
    if inputs is None or (flat is not None and scene is not None):
        raise ParameterError(f"give either {format_parameter('flat')} or {format_parameter('scene')}")
    file, options = Location.from_path(out), ReaderOptions.parse(**reader_options)
    pattern = get_pattern(parse_bayer(bayer))
    _check_destination(file, overwrite=overwrite)
    if scene is None:
        flat_rates, layout, flat_length = _measure_rates(inputs, options, join, listener)
        if bayer is None:
            check_counts_not_mosaic(flat_rates, "the flat")
        dark_rates = _measure_dark_rates(dark, layout, options, join, listener)
        profile = _estimate_profile(flat_rates, dark_rates, flat_length, pattern)
    else:
        with resolve_sources(inputs, options, join=join) as sources:
            recordings = open_sources(sources, options, listener)
            for name, recording in recordings.items() if bayer is None else ():
                check_not_mosaic(recording, recording.readouts, name)
            dark_rates = _measure_dark_rates(dark, next(iter(recordings.values())).layout, options, join, listener)
            profile = estimate_scene_profile(
                recordings, dark_rates.astype(np.float32), listener, is_mosaic=bool(pattern)
            )
    file.write(profile.encode())
    return profile


def _check_destination(file: Location, *, overwrite: bool) -> None:
    if file.stat():
        try:
            SensorProfile.load(file)
        except SpikelineError:
            raise OutputExistsError(
                f"{file} exists and is not a sensor profile, so it is kept; choose another {format_parameter('out')}"
            ) from None
        if not overwrite:
            raise make_output_exists_error(file)


def _measure_dark_rates(
    dark: RecordingInputs | None, layout: FrameLayout, options: ReaderOptions, join: bool | None, listener: Listener
) -> np.ndarray:
    """Return the spikes per read-out of `dark` as float64 (y, x), or zeros if it is None."""
    if dark is None:
        return np.zeros((layout.height, layout.width))
    # The dark recording may have too few spikes for layout detection, so it takes the `layout` of the lit one.
    is_padded = (layout.width, layout.row_bits) == (PADDED_LAYOUT.width, PADDED_LAYOUT.row_bits)
    options = replace(options, size=(layout.width, layout.height), layout="416" if is_padded else options.layout)
    rates, _, length = _measure_rates(dark, options, join, listener)
    if length < MIN_DARK_READOUT_COUNT:
        raise InputError(f"the dark has {length} read-outs; record at least {MIN_DARK_READOUT_COUNT}")
    return rates


def _measure_rates(
    inputs: RecordingInputs, reader_options: ReaderOptions, join: bool | None, listener: Listener
) -> tuple[np.ndarray, FrameLayout, int]:
    """Return the spikes per read-out as float64 (y, x), the layout, and the number of read-outs that were counted."""
    with resolve_sources(inputs, reader_options, join=join) as sources:
        if len(sources) > 1:
            raise ParameterError(f"calibrate takes one flat and one dark recording, not {len(sources)}")
        (recording,) = open_sources(sources, reader_options, listener).values()
        readouts = get_intact_readouts(recording)[:MAX_READOUT_COUNT]
        return count_recording_spikes(recording, readouts) / len(readouts), recording.layout, len(readouts)


def _estimate_profile(
    flat_rates: np.ndarray, dark_rates: np.ndarray, flat_length: int, pattern: BayerPattern | None
) -> SensorProfile:
    """Return the profile in which the valid pixels of each color have a mean gain of 1."""
    if not pattern:
        return _estimate_gray_profile(flat_rates, dark_rates, flat_length)
    check_mosaic_size(*flat_rates.shape)
    gain, is_bad = np.empty(flat_rates.shape, np.float32), np.empty(flat_rates.shape, bool)
    green_responses = {}
    for color, index in zip(pattern, PLANE_SLICES, strict=True):
        try:
            plane = _estimate_gray_profile(flat_rates[index], dark_rates[index], flat_length)
        except InputError as error:
            raise InputError(f"in the pixels of the color {color}, {error}") from None
        gain[index], is_bad[index] = plane.gain, plane.bad
        if color == "G":
            green_responses[index] = (flat_rates - dark_rates)[index][~plane.bad].mean()
    for index, response in green_responses.items():  # the two green planes must agree with each other too
        gain[index] *= np.where(is_bad[index], 1, 2 * response / sum(green_responses.values()))
    return SensorProfile(gain, dark_rates.astype(np.float32), is_bad)


def _estimate_gray_profile(flat_rates: np.ndarray, dark_rates: np.ndarray, flat_length: int) -> SensorProfile:
    response = flat_rates - dark_rates
    median_response, median_dark_rate = float(np.median(response)), float(np.median(dark_rates))
    if median_dark_rate and median_response < median_dark_rate:
        raise InputError(
            f"the flat ({np.median(flat_rates):.3g} spikes per read-out) is not twice as bright as the dark "
            f"({median_dark_rate:.3g}); are they swapped?"
        )
    if (spike_count := median_response * flat_length) < MIN_FLAT_SPIKE_COUNT:
        raise InputError(
            f"the median pixel of the flat has {spike_count:.0f} spikes, and {MIN_FLAT_SPIKE_COUNT} are needed; "
            "record for longer, or in more light"
        )
    is_hot, is_saturated = find_hot_pixels(dark_rates), flat_rates > SATURATION_RATE
    if (saturated_fraction := np.mean(is_saturated & ~is_hot)) > MAX_SATURATED_FRACTION:
        raise InputError(f"{saturated_fraction:.0%} of the flat's pixels are saturated; record it in less light")
    dim_rate, bright_rate = np.percentile(_compute_patch_medians(response), (5, 95))
    if dim_rate < MIN_UNIFORMITY * bright_rate:
        raise InputError(
            f"the flat is not even: its rates range from {dim_rate:.3g} to {bright_rate:.3g}, and every image would "
            "be divided by that pattern; record a blank, evenly lit surface out of focus"
        )
    is_bad = is_hot | is_saturated | (response < MIN_GAIN * median_response) | (response > MAX_GAIN * median_response)
    if is_bad.mean() > MAX_BAD_FRACTION:
        raise InputError(f"{is_bad.mean():.0%} of the pixels seem dead or hot, and the limit is {MAX_BAD_FRACTION:.0%}")
    gain = np.where(is_bad, 1, response / response[~is_bad].mean())
    return SensorProfile(gain.astype(np.float32), dark_rates.astype(np.float32), is_bad)


def _compute_patch_medians(rates: np.ndarray) -> np.ndarray:
    patch_height, patch_width = (min(PATCH_SIZE, side) for side in rates.shape)
    row_count, column_count = rates.shape[0] // patch_height, rates.shape[1] // patch_width
    cropped = rates[: row_count * patch_height, : column_count * patch_width]
    return np.median(cropped.reshape(row_count, patch_height, column_count, patch_width), axis=(1, 3))
