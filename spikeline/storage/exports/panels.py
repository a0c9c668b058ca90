"""Renders outputs as gray or RGB frames, alone or side by side."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from spikeline.core.series import FLOW, IMAGE, INTERVALS, SALIENCY, SPIKES, Series
from spikeline.core.tracks import is_track_table
from spikeline.errors import ParameterError
from spikeline.parameters import format_parameter
from spikeline.storage.exports import colormaps
from spikeline.storage.exports.difference import OutputDifference
from spikeline.storage.exports.exposure import Exposure, is_color_image
from spikeline.storage.exports.tracks import draw_track_boxes, read_track_boxes
from spikeline.storage.store.output_reader import OutputReader

# In pixels. It is even, like the header's height, so that chroma subsampling in video does not mix panels.
PANEL_SPACING = 4
BACKGROUND_LEVEL, TEXT_LEVEL = 24, 235  # 8-bit gray
PREFETCH_FRAME_COUNT = 8
MIN_LABEL_FONT_SIZE = 8  # pixels


@dataclass(frozen=True)
class Panel:
    """One output to render.

    Attributes:
        output: Any output but a table, or a table of tracks.
        background: The image under a saliency map, or under tracks, which need one.
        rate: Read-outs per second for the speeds of tracks, in place of the rate of their run.
    """

    output: OutputReader
    background: OutputReader | None = None
    rate: float | None = None

    def __post_init__(self) -> None:
        name, kind = self.output.name, self.output.series.kind
        if is_track_table(kind) and not self.background:
            raise ParameterError(
                f"{name} is drawn over an image, and its recording has none with these frames and pixels; "
                f"add one by a run with {format_parameter('save')}, or export the table to a .csv or .npy file"
            )
        if kind.max_rows and not is_track_table(kind):
            raise ParameterError(f"{name} is a table, not an image; export it alone to a .csv or .npy file")

    @property
    def name(self) -> str:
        return self.output.name

    @property
    def series(self) -> Series:
        return self.output.series

    @property
    def is_color(self) -> bool:
        return bool(self.series.kind.components) or self.background is not None

    def render_frame(self, readout: int, exposure: Exposure, bits: int = 8) -> np.ndarray:
        """Render `readout` with `exposure`: (height, width), plus 3 if color. `bits` does not apply to flow."""
        kind = self.series.kind
        if self.background:
            image = Panel(self.background).render_frame(readout, exposure)
            if kind == SALIENCY:
                return colormaps.overlay_saliency(image, self.output.read_codes(readout))
            return draw_track_boxes(image, read_track_boxes(self.output, readout, self.rate), self.series.region)
        codes = self.output.read_codes(readout)
        if kind == FLOW:
            return colormaps.colorize_flow(codes, exposure.max_flow)
        if kind == SPIKES:
            return codes * np.array(2**bits - 1, f"uint{bits}")
        if is_color_image(kind):
            image = np.empty(codes.shape, f"uint{bits}")
            for channel, channel_gain in enumerate(exposure.white_balance):
                lut = colormaps.build_rate_lut(exposure.gain * channel_gain, exposure.gamma, bits)
                image[..., channel] = colormaps.apply_lut(lut, codes[..., channel])
            return image
        gain, gamma = (1.0, 1.0) if kind == SALIENCY else (exposure.gain, exposure.gamma)
        build_lut = colormaps.build_interval_lut if kind == INTERVALS else colormaps.build_rate_lut
        return colormaps.apply_lut(build_lut(gain, gamma, bits), codes)


@dataclass(frozen=True)
class DifferencePanel:
    """A `difference` to render: of flows on the color wheel, and of anything else from blue to red."""

    difference: OutputDifference
    is_color = True

    @property
    def name(self) -> str:
        return self.difference.name

    @property
    def series(self) -> Series:
        return self.difference.series

    def render_frame(self, readout: int, exposure: Exposure, bits: int = 8) -> np.ndarray:
        """Render `readout` with `exposure.max_difference`: uint8, (height, width, 3). `bits` does not apply."""
        values = self.difference.read_values(readout)
        if self.series.kind == FLOW:
            return colormaps.colorize_flow(values.astype(np.float16), exposure.max_difference)
        return colormaps.colorize_difference(values, exposure.max_difference)


def find_backgrounds(output: OutputReader, candidates: Iterable[OutputReader]) -> list[OutputReader]:
    """Return the images in `candidates` that cover the same pixels as `output`, if that is saliency or tracks."""
    series = output.series
    images = (
        candidate
        for candidate in candidates
        if candidate.series.kind.name == IMAGE.name and candidate.series.region == series.region
    )
    return list(images) if series.kind == SALIENCY or is_track_table(series.kind) else []


class PanelRenderer:
    """Renders panels in a row, each below its name. A single panel has no label, so it keeps the output's size.

    Args:
        panels: The panels, from left to right.
        exposure: The display settings of all panels.
        bits: The bits per sample, 8 or 16. Only a single panel can have 16.
    """

    def __init__(self, panels: Sequence[Panel | DifferencePanel], exposure: Exposure, bits: int) -> None:
        self._panels, self._exposure, self._bits = panels, exposure, bits
        self.is_color = any(panel.is_color for panel in panels)
        sizes = [(panel.series.height, panel.series.width) for panel in panels]
        max_height = max(height for height, _ in sizes)
        header_height = 2 * max(11, max_height // 40) if len(panels) > 1 else 0
        self._regions: list[tuple[slice, slice]] = []
        left = 0
        for height, width in sizes:
            self._regions.append((slice(header_height, header_height + height), slice(left, left + width)))
            left += width + width % 2 + PANEL_SPACING
        canvas = Image.new("L", (self._regions[-1][1].stop, header_height + max_height), BACKGROUND_LEVEL)
        if header_height:
            for panel, (_, columns) in zip(panels, self._regions, strict=True):
                canvas.paste(_render_label(panel.name, columns.stop - columns.start, header_height), (columns.start, 0))
        self._canvas = np.asarray(canvas.convert("RGB") if self.is_color else canvas)
        self.shape = self._canvas.shape

    def render_frame(self, readout: int) -> np.ndarray:
        """Return the frame at `readout`, with the shape `self.shape`."""
        if len(self._panels) == 1:
            return self._panels[0].render_frame(readout, self._exposure, self._bits)
        frame = self._canvas.copy()
        for panel, region in zip(self._panels, self._regions, strict=True):
            image = panel.render_frame(readout, self._exposure)
            if image.ndim < frame.ndim:
                for channel in range(3):  # several times faster than broadcasting
                    frame[(*region, channel)] = image
            else:
                frame[region] = image
        return frame

    def iter_frames(self, readouts: Iterable[int]) -> Iterator[np.ndarray]:
        """Yield the frames at `readouts`. A thread reads and renders ahead while the caller encodes."""
        with ThreadPoolExecutor(1, "draw") as pool:
            yield from pool.map(self.render_frame, readouts, buffersize=PREFETCH_FRAME_COUNT)


def _render_label(text: str, width: int, height: int) -> Image.Image:
    label = Image.new("L", (width, height), BACKGROUND_LEVEL)
    font_size = height * 0.68
    # Labels of different stores may differ only at their ends, so a long one is made smaller instead of being cut.
    font_size *= min(1, 0.96 * width / ImageFont.load_default(font_size).getlength(text))
    font = ImageFont.load_default(max(font_size, MIN_LABEL_FONT_SIZE))
    ImageDraw.Draw(label).text((width / 2, height / 2), text, TEXT_LEVEL, font, anchor="mm")
    return label
