"""The table of tracks, whose column `speed` depends on the read-out rate."""

from __future__ import annotations

import math

import numpy as np

from spikeline.core.series import Kind, table

MAX_TRACKS = 32  # at one read-out
TRACK_COLUMNS = (
    "track_id",
    "left",
    "top",
    "width",
    "height",
    "x",
    "y",
    "velocity_x",
    "velocity_y",
    "speed",
    "confidence",
)
TRACKS = table(*TRACK_COLUMNS, max_rows=MAX_TRACKS)


def is_track_table(kind: Kind) -> bool:
    """Return whether `kind` is a table with the columns of `TRACKS`."""
    return bool(kind.max_rows) and kind.components == TRACK_COLUMNS


def update_speeds(kind: Kind, rows: np.ndarray, rate: float | None) -> np.ndarray:
    """Return `rows` with the column `speed` computed from the velocity, if they are tracks.

    An output's rate can change after its rows were written, so readers call this function too.

    Args:
        kind: The kind of `rows`. For a kind that is not a table of tracks, `rows` is returned unchanged.
        rows: float64 (..., column). It is not modified.
        rate: Read-outs per second. If it is None, `speed` is NaN.
    """
    if not is_track_table(kind):
        return rows
    x_index, y_index, speed_index = map(TRACK_COLUMNS.index, ("velocity_x", "velocity_y", "speed"))
    rows = rows.copy()
    rows[..., speed_index] = np.hypot(rows[..., x_index], rows[..., y_index]) * (rate or math.nan)
    return rows
