"""The times that the `fast` network reads. This module does not import torch."""

from __future__ import annotations

from spikeline.core.series import CLIP_STRIDE

BIN_SPACING = 2  # read-outs
BLOCK_LENGTH = CLIP_STRIDE  # read-outs, so that each further image needs one further block
BIN_TIMES = range(-50, 50, BIN_SPACING)  # read-outs from the image
# Read-out t holds the light of (t - 1, t], and a spike is reported half a read-out late on average. So the reciprocal
# of the interval at read-out t is centered on the instant t - 1.
RATE_DELAY = 1
# The read-outs before and after an image whose intervals the bins cover.
INTERVAL_SPAN = (-BIN_TIMES[0] - RATE_DELAY + 1, BIN_TIMES[-1] + RATE_DELAY + 1)
