"""The mapping from values to brightness and color. It is the same for all frames, to avoid flicker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from spikeline.core.series import FLOW, IMAGE, INTERVALS, MAX_STORED_INTERVAL, Kind, Series
from spikeline.errors import ParameterError
from spikeline.parameters import format_parameter
from spikeline.storage.exports.difference import OutputDifference
from spikeline.storage.exports.selection import FrameSelection
from spikeline.storage.store.output_reader import OutputReader, dequantize_values

SAMPLE_FRAME_COUNT = 8
SAMPLE_PIXEL_COUNT = 20_000  # per frame
EXPOSURE_PERCENTILE = 99.5  # excludes hot pixels and outliers of the flow
MIN_MAX_FLOW = 1.0  # pixels; keeps the noise of a static scene white
MIN_SETTING, MAX_SETTING = 0.001, 100_000  # of each field of `Exposure`
WHITE_BALANCE_NORM = 6  # the order of the mean in "shades of gray" (Finlayson and Trezzi 2004)
MAX_AUTO_CHANNEL_GAIN = 4.0  # and its inverse; limits the correction of a scene that lacks a color

type WhiteBalance = tuple[float, float, float]  # the gains of red, green and blue
NEUTRAL_BALANCE: WhiteBalance = (1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Exposure:
    """The display settings of an export or of the viewer."""

    gain: float = 1.0  # brightness is (gain * rate) ** (1 / gamma)
    gamma: float = 1.0
    max_flow: float = MIN_MAX_FLOW  # pixels at full saturation
    white_balance: WhiteBalance = NEUTRAL_BALANCE  # multiplies `gain` in the channels of a color image
    max_difference: float = 1.0  # at full saturation, in the unit of the subtracted outputs

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not all(MIN_SETTING <= number <= MAX_SETTING for number in np.ravel(value)):
                raise ParameterError(
                    f"{format_parameter(name)} must be from {MIN_SETTING} to {MAX_SETTING}, not {value}"
                )


def is_color_image(kind: Kind) -> bool:
    """Return whether the items of `kind` are RGB images."""
    return kind.name == IMAGE.name and bool(kind.components)


def parse_white_balance(value: str | Iterable[float]) -> WhiteBalance | None:
    """Return the gains for "none", for text such as "1.8,1,1.5" or for three numbers, and None for "auto"."""
    if isinstance(value, str) and value in ("auto", "none"):
        return None if value == "auto" else NEUTRAL_BALANCE
    try:
        red, green, blue = map(float, value.split(",") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise ParameterError(
            f"{format_parameter('white_balance')} must be auto, none, or the gains of red, green and blue, "
            f"like 1.8,1,1.5, not {value!r}"
        ) from None
    return Exposure(white_balance=(red, green, blue)).white_balance  # checks the range


def estimate_white_balance(outputs: Sequence[OutputReader], readouts: range) -> WhiteBalance:
    """Return the gains, with green at 1, that make the color images in `outputs` within `readouts` gray on average."""
    if not (samples := list(_sample_outputs(outputs, is_color_image, readouts))):
        return NEUTRAL_BALANCE
    rates = np.concatenate(samples).astype(np.float64)
    rates = np.minimum(rates, np.percentile(rates, EXPOSURE_PERCENTILE, axis=0))
    illuminant = np.mean(rates**WHITE_BALANCE_NORM, axis=0) ** (1 / WHITE_BALANCE_NORM) + np.finfo(np.float32).eps
    gains = (illuminant[1] / illuminant).clip(1 / MAX_AUTO_CHANNEL_GAIN, MAX_AUTO_CHANNEL_GAIN)
    red, green, blue = map(_round_for_display, gains)
    return red, green, blue


def estimate_gain(
    outputs: Sequence[OutputReader], readouts: range, white_balance: WhiteBalance = NEUTRAL_BALANCE
) -> float:
    """Return the gain that maps `EXPOSURE_PERCENTILE` of the rates in `outputs` within `readouts` to white.

    The rate of a color pixel is that of its brightest channel after `white_balance`.
    """
    rates = [
        *_sample_outputs(outputs, lambda kind: kind == IMAGE, readouts),
        *((sample * white_balance).max(axis=1) for sample in _sample_outputs(outputs, is_color_image, readouts)),
        *(1 / sample.clip(1) for sample in _sample_outputs(outputs, lambda kind: kind == INTERVALS, readouts)),
    ]
    return _round_for_display(1 / max(_compute_percentile(rates), 1 / MAX_STORED_INTERVAL)) if rates else 1.0


def estimate_max_flow(outputs: Sequence[OutputReader], readouts: range) -> float:
    """Return `EXPOSURE_PERCENTILE` of the flow magnitudes in `outputs` within `readouts`, in pixels."""
    speeds = [
        np.hypot(*np.nan_to_num(sample).T) for sample in _sample_outputs(outputs, lambda kind: kind == FLOW, readouts)
    ]
    return (
        _round_for_display(np.clip(_compute_percentile(speeds), MIN_MAX_FLOW, MAX_SETTING)) if speeds else MIN_MAX_FLOW
    )


def estimate_max_difference(differences: Sequence[OutputDifference], readouts: range) -> float:
    """Return `EXPOSURE_PERCENTILE` of the magnitudes of `differences` at `readouts`, where both have an item."""
    magnitudes = []
    for difference in differences:
        pixels = _select_pixels(difference.series)
        for readout in FrameSelection.from_outputs(readouts, difference.operands).sample_evenly(SAMPLE_FRAME_COUNT):
            sample = np.abs(np.nan_to_num(difference.read_values(readout)[pixels])).reshape(len(pixels[0]), -1)
            magnitudes.append(np.hypot(*sample.T) if difference.series.kind == FLOW else sample.max(axis=1))
    if not magnitudes:
        return Exposure.max_difference
    return _round_for_display(np.clip(_compute_percentile(magnitudes), MIN_SETTING, MAX_SETTING))


def _sample_outputs(
    outputs: Sequence[OutputReader], is_selected: Callable[[Kind], bool], readouts: range
) -> Iterator[np.ndarray]:
    for output in outputs:
        if is_selected(output.series.kind):
            pixels = _select_pixels(output.series)
            for readout in FrameSelection.from_outputs(readouts, [output]).sample_evenly(SAMPLE_FRAME_COUNT):
                yield dequantize_values(output.series, output.read_codes(readout)[pixels])


def _select_pixels(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of a fixed random sample of the frame."""
    pixel_count = series.height * series.width
    indices = np.random.default_rng(0).choice(pixel_count, min(pixel_count, SAMPLE_PIXEL_COUNT), replace=False)
    return np.divmod(indices, series.width)


def _compute_percentile(samples: list[np.ndarray]) -> float:
    return float(np.percentile(np.concatenate(samples), EXPOSURE_PERCENTILE))


def _round_for_display(value: float) -> float:
    """Round to the printed precision, so that passing the printed value reproduces the frames."""
    return float(f"{value:.3g}")
