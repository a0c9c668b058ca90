"""The JSON descriptions of outputs, of differences and of the display settings, from which the page is built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from spikeline.core.range_set import RangeSet
from spikeline.core.series import Series
from spikeline.storage.exports.colormaps import colorize_difference, colorize_flow
from spikeline.storage.exports.difference import OutputDifference
from spikeline.storage.exports.exposure import MAX_SETTING, MIN_SETTING
from spikeline.storage.exports.scene import find_scene_region
from spikeline.storage.exports.selection import FrameSelection
from spikeline.storage.store.output_reader import OutputReader

MAX_TRACE_ITEMS = 100  # in one response; a chart shows this many on each side of the current item
MAX_TRACE_BYTES = 32 * 2**20  # of frames that are read for one response
MOTION_DIRECTION_COUNT = 8
DIFFERENCE_COLOR_COUNT = 9

type FrameSource = OutputReader | OutputDifference


def get_operands(source: FrameSource) -> Sequence[OutputReader]:
    """Return the outputs that `source` reads."""
    return source.operands if isinstance(source, OutputDifference) else [source]


def get_committed_items(source: FrameSource) -> RangeSet:
    """Return the indices of the items of `source` that can be read."""
    return FrameSelection.from_outputs(source.series.readouts, get_operands(source)).available_indices


def get_trace_length(series: Series) -> int:
    """Return the number of items of `series` in one response with a pixel's trace."""
    return max(2, min(MAX_TRACE_ITEMS, MAX_TRACE_BYTES // series.item_bytes))


def describe_source(source: FrameSource, backgrounds: Sequence[str] = ()) -> dict[str, Any]:
    """Describe `source`. `backgrounds` are the labels of the images that it can be drawn over."""
    series, records = source.series, [operand.record for operand in get_operands(source)]
    first_readout, stride, committed_items = series.readouts.start, series.readouts.step, get_committed_items(source)
    return {
        "name": source.name,
        "kind": series.kind.name,
        "units": series.kind.units,
        "components": series.kind.components,
        "width": series.width,
        "height": series.height,
        "scene_region": asdict(find_scene_region(series, records[0].recipe)),
        "first_readout": first_readout,
        "stride": stride,
        "item_count": len(series),
        "rate": next((record.rate for record in records if record.rate), None),
        "fingerprint": "".join(record.fingerprint for record in records),
        "committed_readouts": [
            [first_readout + items.start * stride, first_readout + items.stop * stride]
            for items in committed_items.ranges
        ],
        "committed_count": len(committed_items),
        "is_growing": any(record.is_growing for record in records),
        "backgrounds": list(backgrounds),
        "trace_length": get_trace_length(series),
    }


def describe_display_settings() -> dict[str, Any]:
    """Return the limits of the exposure, and the RGB colors of the keys.

    `motion_colors` go clockwise from motion to the right. `difference_colors` go from negative to positive.
    """
    angles = np.linspace(0, 2 * np.pi, MOTION_DIRECTION_COUNT, endpoint=False)
    flow = -np.stack([np.cos(angles), np.sin(angles)], axis=-1)  # it points back to the previous image
    return {
        "exposure_limits": {"minimum": MIN_SETTING, "maximum": MAX_SETTING},
        "motion_colors": colorize_flow(flow[None].astype(np.float16), 1)[0].tolist(),
        "difference_colors": colorize_difference(np.linspace(-1, 1, DIFFERENCE_COLOR_COUNT)[None], 1)[0].tolist(),
    }
