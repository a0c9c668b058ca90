"""Draws a table of tracks over an image: a box for each row, with its identity and speed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from spikeline.core.region import Region
from spikeline.core.tracks import TRACK_COLUMNS
from spikeline.storage.store.output_reader import OutputReader

# The palette of Okabe and Ito, without its black and dark blue, on which black text is hard to read.
TRACK_COLORS = ((230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (213, 94, 0), (204, 121, 167))
MIN_VISIBLE_CONFIDENCE = 0.5  # below it, an object is occluded and its box is predicted
MIN_FONT_SIZE = 11  # pixels
LABEL_PADDING = 2  # pixels


@dataclass(frozen=True)
class TrackBox:
    """One row of a table of tracks. The rectangle is in pixels of the sensor's frame, and `color` is 8-bit RGB."""

    left: float
    top: float
    width: float
    height: float
    label: str
    color: tuple[int, int, int]


def read_track_boxes(tracks: OutputReader, readout: int, rate: float | None = None) -> list[TrackBox]:
    """Return the boxes of the table `tracks` at `readout`. A `rate` in Hz replaces that of the output."""
    origin, boxes = tracks.record.series.region, []  # a table's positions count from the first pixel of its crop
    for values in tracks.read_table_rows(readout, rate).tolist():
        row = dict(zip(TRACK_COLUMNS, values, strict=True))
        track_id, is_occluded = int(row["track_id"]), row["confidence"] < MIN_VISIBLE_CONFIDENCE
        label = f"#{track_id}: {'occluded' if is_occluded else _format_speed(row)}"
        left, top = row["left"] + origin.left, row["top"] + origin.top
        color = TRACK_COLORS[(track_id - 1) % len(TRACK_COLORS)]
        boxes.append(TrackBox(left, top, row["width"], row["height"], label, color))
    return boxes


def draw_track_boxes(frame: np.ndarray, boxes: list[TrackBox], region: Region) -> np.ndarray:
    """Return uint8 RGB `frame`, with `boxes` drawn. `frame` is uint8, gray or RGB, and shows the sensor's `region`."""
    image = Image.fromarray(frame).convert("RGB")
    canvas, font_size = ImageDraw.Draw(image), max(MIN_FONT_SIZE, region.height // 32)
    font, label_height = _load_font(font_size), font_size + LABEL_PADDING
    for box in boxes:
        left, top = round(box.left) - region.left, round(box.top) - region.top
        right, bottom = left + max(1, round(box.width)) - 1, top + max(1, round(box.height)) - 1
        if right < 0 or bottom < 0 or left >= region.width or top >= region.height:
            continue
        canvas.rectangle((left, top, right, bottom), outline=box.color, width=max(1, font_size // 8))
        label_width = math.ceil(font.getlength(box.label)) + 2 * LABEL_PADDING
        x, y = max(0, min(left, region.width - label_width)), max(0, top - label_height)
        canvas.rectangle((x, y, x + label_width - 1, y + label_height - 1), box.color)
        canvas.text((x + LABEL_PADDING, y + label_height / 2), box.label, "black", font, anchor="lm")
    return np.asarray(image)


def _format_speed(row: dict[str, float]) -> str:
    if math.isfinite(row["speed"]):
        return f"{row['speed']:,.0f} px/s"
    return f"{math.hypot(row['velocity_x'], row['velocity_y']):.3f} px/read-out"


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
