"""Bayer patterns, and the ways in which a stage for gray data runs on a color recording."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, Literal, cast, get_args

from spikeline.errors import InputError, ParameterError
from spikeline.parameters import format_parameter

# The color filters of the top left 2x2 pixels of the upright frame, in reading order.
type BayerPattern = Literal["BGGR", "RGGB", "GBRG", "GRBG"]
type BayerOption = BayerPattern | Literal["none"]

BAYER_PATTERNS: tuple[BayerPattern, ...] = get_args(BayerPattern.__value__)
COMPONENTS = ("R", "G", "B")
# The index of each plane in an array of shape (y, x), in the order of a pattern's letters.
PLANE_SLICES = tuple((slice(row, None, 2), slice(column, None, 2)) for row in range(2) for column in range(2))


class ColorMode(StrEnum):
    """How a stage for gray data is called in a run with a Bayer pattern. Fingerprints hold the values."""

    MOSAIC = "mosaic"  # once, on the mosaic: each pixel of its image depends on that pixel alone
    PLANES = "planes"  # once for each of the four half-size planes; its images are interleaved into a mosaic
    COMPONENTS = "components"  # once for each of R, G and B
    LUMINANCE = "luminance"  # once, on (R + 2 G + B) / 4


def parse_bayer(text: str | None) -> BayerOption | None:
    """Return the pattern or "none" that `text` names in any letter case, or None if `text` is None."""
    if text is None:
        return None
    for option in (*BAYER_PATTERNS, "none"):
        if str(text).lower() == option.lower():
            return cast(BayerOption, option)
    raise ParameterError(f"{format_parameter('bayer')} must be {', '.join(BAYER_PATTERNS)} or none, not {text!r}")


def get_pattern(option: BayerOption | None) -> BayerPattern | None:
    """Return the pattern of `option`, or None for a gray sensor."""
    return None if option == "none" else option


def check_mosaic_size(height: int, width: int) -> None:
    """Raise `InputError` unless frames of `height` by `width` pixels contain every color."""
    if min(height, width) < 2:
        raise InputError(f"a Bayer mosaic needs at least 2x2 pixels, and the frames are {width}x{height}")


def shift_pattern(pattern: BayerPattern, left: int, top: int) -> BayerPattern:
    """Return the pattern of a crop whose first pixel is in column `left` and row `top`."""
    return cast(BayerPattern, "".join(pattern[index ^ (2 * (top % 2) + left % 2)] for index in range(4)))


def get_red_position(pattern: BayerPattern) -> tuple[int, int]:
    """Return the row and the column, each 0 or 1, of the first red pixel."""
    return divmod(pattern.index("R"), 2)


def sample_mosaic(image: Any, pattern: BayerPattern) -> Any:
    """Return the values that a sensor with `pattern` samples from `image`, an array or a tensor (..., y, x, RGB)."""
    mosaic = image[..., 0] * 1
    for color, (rows, columns) in zip(pattern, PLANE_SLICES, strict=True):
        mosaic[..., rows, columns] = image[..., rows, columns, COMPONENTS.index(color)]
    return mosaic
