"""The `track` stage."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from pydantic import Field

from spikeline.core.series import CLIP_STRIDE, IMAGE, Kind
from spikeline.core.tracks import TRACKS, update_speeds
from spikeline.stages.base import Context, Stage, State
from spikeline.stages.data.frames import Frames
from spikeline.stages.tracking.segment import SEGMENTS, Segment
from spikeline.stages.tracking.tracker import Tracker


class Track(Stage):
    """Groups moving segments into objects, and gives each an identity, a box and a velocity."""

    inputs: ClassVar[dict[str, Kind]] = {"segments": SEGMENTS, "image": IMAGE}  # `image` gives the frame size
    output = TRACKS
    stateful = True
    uses_rate = True
    version = 2
    supports_any_stride = True

    max_occlusion: int = Field(400, ge=0, description="the read-outs for which a hidden object keeps its identity")

    def context(self) -> dict[str, Context]:
        return {"segments": (0, CLIP_STRIDE)}

    def run(
        self, readouts: range, segments: Frames, image: Frames, state: State, rate: float | None
    ) -> list[np.ndarray]:
        tracker, items = Tracker(state, image.shape, self.max_occlusion), []
        first_readout = state.setdefault("first_readout", readouts[0])
        for readout in readouts:
            # The first clip has no flow, so its segments are those of the next clip, moved back.
            is_first_clip = readout < first_readout + CLIP_STRIDE and readout + CLIP_STRIDE in segments.readouts
            rows = tracker.update_tracks(readout, _read_segments(segments, readout, CLIP_STRIDE * bool(is_first_clip)))
            items.append(update_speeds(TRACKS, rows, rate))
        tracker.save_state(state)
        return items


def _read_segments(segments: Frames, readout: int, lookahead: int) -> list[Segment]:
    """Return the segments that are `lookahead` read-outs after `readout`, at their positions at `readout`."""
    (rows,) = segments.between(readout + lookahead, readout + lookahead).numpy()
    rows = rows[~np.isnan(rows[:, 0])]
    rows[:, :4] -= lookahead * np.tile(rows[:, 4:6], 2)
    return [Segment.from_row(row) for row in rows]
