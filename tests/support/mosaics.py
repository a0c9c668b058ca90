"""Small color recordings."""

import numpy as np

from spikeline.core.bayer import sample_mosaic
from tests.support.recordings import FRAME_SIZE, integrate_and_fire


def render_color_light(length=161, size=FRAME_SIZE, period=5.0):
    """Return the rates, (read-out, y, x, RGB), of a drifting reddish texture with a `period` in pixels per radian."""
    t, y, x = np.ogrid[:length, : size[1], : size[0]]
    texture = 1 + 0.6 * np.sin((x + 0.13 * t) / period) * np.cos((y - 0.09 * t) / period)
    return texture[..., None] * np.array([0.4, 0.25, 0.12])


def make_mosaic_spikes(pattern="BGGR", **options):
    """Return the spikes of `render_color_light`, bool (read-out, y, x), from a sensor with `pattern`."""
    return integrate_and_fire(sample_mosaic(render_color_light(**options), pattern))
