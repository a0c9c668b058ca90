"""Detects which axis of an array is time, and checks that the array holds spikes."""

from __future__ import annotations

import numpy as np

from spikeline.core.frame_layout import KNOWN_LAYOUTS
from spikeline.errors import InputError
from spikeline.parameters import format_parameter
from spikeline.storage.readers.arrays.base import ArrayHeader, ArraySource
from spikeline.storage.readers.arrays.packing_detection import detect_packing
from spikeline.storage.readers.dat.layout_statistics import MIN_Z_SCORE, measure_lag_score
from spikeline.storage.readers.options import ARRAY_LAYOUTS, ReaderOptions, format_insist_hint

AXIS_DESCRIPTIONS = {
    "thw": "(time, height, width)",
    "hwt": "(height, width, time)",
    "twh": "(time, width, height)",
    "time-packed": "8 read-outs a byte",
    "row-packed": "8 pixels of a row a byte",
}


def read_first_block(array: ArraySource) -> np.ndarray:
    """Return the first block of `array` as a sample, with its axes in logical order."""
    _, sample = next(array.iter_blocks(range(array.header.shape[0])))
    return sample.T if array.header.reversed_axes else sample


def detect_axes(
    header: ArrayHeader, sample: np.ndarray, options: ReaderOptions, *, default_time_first: bool
) -> tuple[str, str]:
    """Detect or check the meaning of an array's axes.

    Args:
        header: The array's header.
        sample: Its first block, from `read_first_block`.
        options: The layout and size that the user specified, if any.
        default_time_first: Whether to assume "thw" if there is no evidence, instead of raising `InputError`.

    Returns:
        One of `ARRAY_LAYOUTS`, and the reason for it, which is "" if `options` determine it.
    """
    options.check_layout(header.display_name, ARRAY_LAYOUTS)
    if packing := detect_packing(header, sample, options):
        _filter_by_size(header, [packing], options)
        return packing, "" if options.layout else "the bits of its bytes show the refractory effect of spikes"
    options.reject_options(header.display_name, "bit_order")
    spikes = validate_spikes(sample, header.display_name).view(bool)
    allowed = _filter_by_size(header, [options.layout] if options.layout else ["thw", "hwt"], options)
    lag_scores = {"thw": measure_lag_score(spikes), "hwt": measure_lag_score(spikes.T)}
    detected = [axes for axes, score in lag_scores.items() if score > MIN_Z_SCORE]
    if (
        len(detected) == 1
        and detected[0] not in [axes.replace("twh", "thw") for axes in allowed]
        and not options.insist
    ):
        width, height = get_frame_size(header, detected[0])
        raise InputError(
            f"{header.display_name} does not look like {AXIS_DESCRIPTIONS[allowed[0]]}, "
            f"but like {AXIS_DESCRIPTIONS[detected[0]]}, "
            f"with {width}x{height} frames. "
            f"Give {format_parameter('layout', detected[0])} and no {format_parameter('size')}, {format_insist_hint()}"
        )
    if len(allowed) == 1:
        return allowed[0], ""
    if len(detected) == 1:
        return detected[0], "the refractory effect shows along that axis"
    camera_sizes = {(layout.width, layout.height) for layout in KNOWN_LAYOUTS}
    if len(camera_matches := [axes for axes in allowed if get_frame_size(header, axes) in camera_sizes]) == 1:
        return camera_matches[0], "that gives a known camera's frames"
    if default_time_first:
        return "thw", "that is the default, and its content does not contradict it"
    raise InputError(
        f"cannot tell which axis of {header.display_name}, {header.logical_shape}, is time. "
        f"Give {format_parameter('layout', 'thw')} for {AXIS_DESCRIPTIONS['thw']}, "
        f"or {format_parameter('layout', 'hwt')} for {AXIS_DESCRIPTIONS['hwt']}"
    )


def get_frame_size(header: ArrayHeader, axes: str) -> tuple[int, int]:
    """Return the (width, height) in pixels of the array of `header`, given that its layout is `axes`."""
    rows, columns = header.logical_shape[:2] if axes == "hwt" else header.logical_shape[1:]
    return (rows, columns) if axes == "twh" else (columns * (8 if axes == "row-packed" else 1), rows)


def validate_spikes(values: np.ndarray, display_name: str) -> np.ndarray:
    """Return `values` as uint8, or raise `InputError`, naming `display_name`, unless all are 0 or 1."""
    if values.dtype.itemsize == 1:
        if (spikes := values.view(np.uint8)).max() <= 1:
            return spikes
    elif np.count_nonzero(ones := values == 1) == np.count_nonzero(values != 0):
        return ones.view(np.uint8)
    raise InputError(
        f"{display_name} holds values from {values.min():g} to {values.max():g}, not only 0 and 1: "
        f"it may hold intervals or gray levels, which are not spikes"
    )


def _filter_by_size(header: ArrayHeader, choices: list[str], options: ReaderOptions) -> list[str]:
    """Return the layouts in `choices` whose frames have the size in `options`."""
    sizes_by_axes = {axes: get_frame_size(header, axes) for axes in choices}
    expected_size = options.size
    if expected_size and choices == ["row-packed"]:  # a row's last byte may be padded
        expected_size = expected_size[0] + -expected_size[0] % 8, expected_size[1]
    if not (matching := [axes for axes, size in sizes_by_axes.items() if expected_size in (None, size)]):
        sizes = " or ".join("{}x{}".format(*size) for size in sizes_by_axes.values())
        raise InputError(
            f"{header.display_name} has the shape {header.logical_shape}, so {sizes} frames; "
            f"leave {format_parameter('size')} out"
        )
    return matching
