"""Maps stored codes to pixel values with lookup tables (LUTs), so that a frame costs one lookup per pixel."""

from __future__ import annotations

from functools import cache, lru_cache, reduce

import numpy as np

from spikeline.core.series import FULL_SCALE

WHEEL_RADIUS = 127  # table cells from zero motion to full saturation
# The color wheel of Baker et al. (2011): red, yellow, green, cyan, blue, magenta, red, at these of its 55 hues.
WHEEL_STOPS = (0, 15, 21, 25, 36, 49, 55)
WHEEL_COLORS = ((1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1), (1, 0, 0))
TINT_COLOR = (255, 96, 0)
TINT_OPACITY = 0.55  # where saliency is 1
# From the most negative difference to the most positive: ColorBrewer's RdBu, reversed, with white at zero.
DIFFERENCE_COLORS = ((33, 102, 172), (103, 169, 207), (255, 255, 255), (239, 138, 98), (178, 24, 43))
DIFFERENCE_RADIUS = 127  # table entries from zero to full saturation


def apply_lut(lut: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return `lut[codes]`. Codes beyond the end of `lut` get its last entry."""
    return np.take(lut, codes, axis=0, mode="clip")  # "clip" avoids a bounds check and a copy


@lru_cache(32)
def build_rate_lut(gain: float, gamma: float, bits: int) -> np.ndarray:
    """Return the LUT from image or saliency codes to `(gain * value) ** (1 / gamma)`, as `bits`-bit integers."""
    return _apply_tone_curve(np.arange(FULL_SCALE + 1) * (gain / FULL_SCALE), gamma, bits)


@lru_cache(16)
def build_interval_lut(gain: float, gamma: float, bits: int) -> np.ndarray:
    """Return the LUT from intervals to `(gain / interval) ** (1 / gamma)`, as `bits`-bit integers."""
    return _apply_tone_curve(gain / np.arange(256).clip(1), gamma, bits)


def _apply_tone_curve(brightness: np.ndarray, gamma: float, bits: int) -> np.ndarray:
    return np.rint(brightness.clip(0, 1) ** (1 / gamma) * (2**bits - 1)).astype(f"uint{bits}")


def colorize_flow(flow: np.ndarray, max_flow: float) -> np.ndarray:
    """Render flow on the color wheel: hue is direction, and white is no motion.

    Args:
        flow: float16, (height, width, 2), in pixels.
        max_flow: The magnitude in pixels at which the color is fully saturated.

    Returns:
        RGB, uint8, (height, width, 3).
    """
    x, y = (apply_lut(_build_float16_lut(), flow[..., axis].view(np.uint16)) for axis in range(2))
    scale = WHEEL_RADIUS / np.maximum(np.sqrt(x * x + y * y), np.float32(max_flow))
    column, row = ((component * scale + (WHEEL_RADIUS + 0.5)).astype(np.uint16) for component in (x, y))
    return apply_lut(_build_wheel_lut(), row * (2 * WHEEL_RADIUS + 1) + column)


@cache
def _build_float16_lut() -> np.ndarray:
    """Return the LUT from the bits of a float16 to a finite float32."""
    return np.nan_to_num(np.arange(2**16, dtype=np.uint16).view(np.float16)).astype(np.float32)


@cache
def _build_wheel_lut() -> np.ndarray:
    y, x = np.mgrid[-WHEEL_RADIUS : WHEEL_RADIUS + 1, -WHEEL_RADIUS : WHEEL_RADIUS + 1].reshape(2, -1) / WHEEL_RADIUS
    hue = np.arctan2(y, x) / (2 * np.pi) % 1 * (WHEEL_STOPS[-1] - 1)
    saturated = np.stack([np.interp(hue, WHEEL_STOPS, channel) for channel in zip(*WHEEL_COLORS, strict=True)], axis=1)
    return np.rint(255 * (1 - np.hypot(x, y).clip(0, 1)[:, None] * (1 - saturated))).astype(np.uint8)


def colorize_difference(difference: np.ndarray, max_difference: float) -> np.ndarray:
    """Render a signed difference: blue is negative, white is zero and red is positive.

    Args:
        difference: float, (height, width). Of (height, width, channel), the channel of largest magnitude is shown.
        max_difference: The magnitude at which the color is fully saturated, in the unit of `difference`.

    Returns:
        RGB, uint8, (height, width, 3).
    """
    if difference.ndim == 3:
        channels = np.moveaxis(difference, -1, 0)
        maximum, minimum = reduce(np.maximum, channels), reduce(np.minimum, channels)
        difference = np.where(maximum >= -minimum, maximum, minimum)
    indices = (difference * (DIFFERENCE_RADIUS / max_difference)).clip(-DIFFERENCE_RADIUS, DIFFERENCE_RADIUS)
    return apply_lut(_build_difference_lut(), (indices + (DIFFERENCE_RADIUS + 0.5)).astype(np.uint8))


@cache
def _build_difference_lut() -> np.ndarray:
    positions, stops = np.linspace(-1, 1, 2 * DIFFERENCE_RADIUS + 1), np.linspace(-1, 1, len(DIFFERENCE_COLORS))
    channels = [np.interp(positions, stops, channel) for channel in zip(*DIFFERENCE_COLORS, strict=True)]
    return np.rint(np.stack(channels, axis=1)).astype(np.uint8)


def overlay_saliency(image: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    """Tint `image` (uint8, gray or RGB) in proportion to `saliency` (uint16 codes, (height, width)). Return RGB."""
    lut, strength = _build_tint_lut(), saliency & 0xFF00
    if image.ndim == 2:
        return apply_lut(lut, strength | image)
    return np.stack([apply_lut(lut[:, channel], strength | image[..., channel]) for channel in range(3)], axis=-1)


@cache
def _build_tint_lut() -> np.ndarray:
    strength, gray = np.mgrid[:256, :256].reshape(2, -1, 1)
    return np.rint(gray + strength / 255 * TINT_OPACITY * (np.array(TINT_COLOR) - gray)).astype(np.uint8)
