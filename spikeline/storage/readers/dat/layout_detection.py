"""Detects a `.dat` file's layout from its content, or checks the layout that the user specified."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from spikeline.core.frame_layout import KNOWN_LAYOUTS, PADDED_LAYOUT, FrameLayout, make_plain_layout
from spikeline.errors import InputError
from spikeline.parameters import format_parameter
from spikeline.storage.readers.concatenated_files import ConcatenatedFiles
from spikeline.storage.readers.dat.frame_headers import MIN_SAMPLE_FRAMES, SAMPLE_FRAMES, ConstantBytes
from spikeline.storage.readers.dat.layout_statistics import RowCorrelation, SpikeCounts, detect_frame_bytes
from spikeline.storage.readers.dat.segments import FrameSegment
from spikeline.storage.readers.options import ReaderOptions, format_insist_hint

# The relative position in the file and the byte count of each sample. Reading stops at the first conclusive sample.
SAMPLE_SPANS = ((0.5, 2**20), (0.1, 3 * 2**20), (0.9, 2**20))
MIN_PROPOSED_SIDE = 48  # pixels, of a size that is proposed although no known camera has it
# The ratio of row correlations at which another layout overrules the expected one. The first applies to a known
# camera with the same frame length.
MIN_SAME_LENGTH_RATIO, MIN_CORRELATION_RATIO = 1.01, 2


@dataclass(frozen=True)
class LayoutCandidates:
    """The layouts that agree with the options or with a SpikeCV config, the most likely first."""

    layouts: tuple[FrameLayout, ...]
    source: str  # the parameter or the file that specifies them, for messages


class LayoutSample:
    """A sample of a file's bytes, which scores candidate layouts and caches the scores."""

    def __init__(self, data: np.ndarray, expected_layouts: Iterable[FrameLayout]) -> None:
        """Measure the frame length in the uint8 `data`. The transposed `expected_layouts` count as known layouts."""
        self._data = data
        self._counts: dict[int, SpikeCounts] = {}
        self._correlations: dict[FrameLayout, RowCorrelation] = {}
        self.frame_bytes = length = detect_frame_bytes(data)
        transposed = (make_plain_layout(layout.height, layout.width) for layout in expected_layouts)
        self.known_layouts = [
            layout
            for layout in dict.fromkeys([*KNOWN_LAYOUTS, *transposed])
            if layout.frame_bytes == (length or layout.frame_bytes) and layout.frame_bytes <= len(data)
        ]

    def get_counts(self, layout: FrameLayout) -> SpikeCounts:
        if layout.frame_bytes not in self._counts:
            self._counts[layout.frame_bytes] = SpikeCounts(self._data, layout.frame_bytes)
        return self._counts[layout.frame_bytes]

    def get_correlation(self, layout: FrameLayout) -> RowCorrelation:
        if layout not in self._correlations:
            self._correlations[layout] = self.get_counts(layout).compute_row_correlation(layout.row_bits)
        return self._correlations[layout]

    def select_best_layout(self, layouts: Iterable[FrameLayout]) -> FrameLayout | None:
        """Return the member of `layouts` with the highest significant row correlation, or None."""
        correlations = {
            layout: row_correlation.correlation
            for layout in layouts
            if (row_correlation := self.get_correlation(layout)).is_significant
        }
        return max(correlations, key=correlations.__getitem__, default=None)

    def list_layouts(self, frame_bytes: int) -> list[FrameLayout]:
        """Return every unpadded layout of `frame_bytes` whose aspect ratio is at most 4."""
        pixel_count = 8 * frame_bytes
        widths = range(max(MIN_PROPOSED_SIDE, int(pixel_count**0.5 / 2)), int(pixel_count**0.5 * 2) + 1)
        return [
            make_plain_layout(width, pixel_count // width)
            for width in widths
            if not pixel_count % width and pixel_count // width >= MIN_PROPOSED_SIDE
        ]

    def contradicts_length(self, layout: FrameLayout) -> bool:
        """Return whether the autocorrelation shows another frame length than that of `layout`."""
        row_correlation, length = self.get_correlation(layout), self.frame_bytes
        if not length or length == layout.frame_bytes or 8 * length < MIN_PROPOSED_SIDE**2:
            return False
        best = self.find_best_layout()
        # In fine, static texture the trough at a lag of one frame can be missed, and a multiple of it detected.
        has_better_layout = best and (
            not row_correlation.exceeds(self.get_correlation(best), 1)
            if best in KNOWN_LAYOUTS
            else self.get_correlation(best).exceeds(row_correlation, 1)
        )
        return bool(
            length % layout.frame_bytes
            or has_better_layout
            or (not row_correlation.is_significant and self.list_layouts(length))
        )

    def find_best_layout(self) -> FrameLayout | None:
        """Return the layout of the measured frame length whose rows correlate best, if any clearly do."""
        best_known = self.select_best_layout(self.known_layouts)
        return best_known or self.select_best_layout(self.list_layouts(self.frame_bytes or 0))

    def filter_by_row_peak(self, layout: FrameLayout | None) -> FrameLayout | None:
        """Return `layout`, or None if another row length fits better, as it does when frames have headers."""
        return layout if layout and self.get_counts(layout).has_peak_at(layout.row_bits) else None

    def find_better_layout(self, layout: FrameLayout) -> FrameLayout | None:
        """Return the layout whose rows correlate clearly better than those of `layout`, if there is one."""
        row_correlation = self.get_correlation(layout)
        possible_layouts = self.list_layouts(self.frame_bytes or layout.frame_bytes)
        same_length = [known for known in KNOWN_LAYOUTS if known.frame_bytes == layout.frame_bytes]
        for layouts, min_ratio in (
            (same_length, MIN_SAME_LENGTH_RATIO),
            (self.known_layouts, MIN_CORRELATION_RATIO),
            (possible_layouts, MIN_CORRELATION_RATIO),
        ):
            best = self.select_best_layout(layouts)
            if best and self.get_correlation(best).exceeds(row_correlation, min_ratio):
                return best
        return None

    def describe_evidence(self, layout: FrameLayout) -> str:
        """Return the evidence for `layout` as a clause of a message, or "" if there is none."""
        reasons = []
        if self.frame_bytes == layout.frame_bytes:
            reasons.append(f"its autocorrelation shows frames of {layout.frame_bytes:,} bytes")
        if (row_correlation := self.get_correlation(layout)).is_significant:
            reasons.append(f"neighboring rows correlate ({row_correlation.correlation:.2f})")
        return ", and ".join(reasons)


def detect_layout(
    files: ConcatenatedFiles, offset: int, expected: LayoutCandidates | None, options: ReaderOptions
) -> tuple[FrameLayout, int, str]:
    """Detect or check the layout of the frames.

    Args:
        files: The recording.
        offset: The byte offset of the first frame.
        expected: The layouts to select from and to check, or None to consider all known cameras.
        options: The source of the header length and the bit order.

    Returns:
        The layout, the length of each frame's header in bytes, and the evidence for the layout, which may be "".

    Raises:
        InputError: If the content contradicts `expected`, or shows no known layout and `expected` is None.
    """
    expected_layouts, header_bytes = expected.layouts if expected else (), options.frame_header or 0
    min_sample_bytes = 2 * max((layout.frame_bytes + header_bytes for layout in expected_layouts), default=0)
    size = files.size - offset
    spans = ((fraction, min(size, max(count, min_sample_bytes))) for fraction, count in SAMPLE_SPANS)
    for start, count in dict.fromkeys((int((size - count) * fraction), count) for fraction, count in spans):
        sample = LayoutSample(data := files.read(offset + start, count), expected_layouts)
        stride = sample.frame_bytes
        if (
            options.frame_header is None
            and stride
            and stride not in (candidate.frame_bytes for candidate in expected_layouts or KNOWN_LAYOUTS)
        ):
            header_bytes = _detect_header(files, offset, stride, expected_layouts)
        if header_bytes:
            if not (stride := stride or (expected_layouts[0].frame_bytes + header_bytes if expected_layouts else None)):
                continue
            if stride <= header_bytes or (
                expected_layouts
                and stride - header_bytes not in (candidate.frame_bytes for candidate in expected_layouts)
            ):
                raise InputError(
                    f"{files} has a frame every {stride:,} bytes, "
                    f"which does not match {format_parameter('frame_header', header_bytes)}"
                    f"{f' and {expected_layouts[0]}' if expected_layouts else ''}. "
                    f"Correct the options, {format_insist_hint()}"
                )
            sample = LayoutSample(data[(start + np.arange(count)) % stride >= header_bytes], expected_layouts)
        allowed = expected_layouts or sample.known_layouts
        same_length = [layout for layout in allowed if layout.frame_bytes == sample.frame_bytes]
        layout = sample.select_best_layout(same_length or allowed) or next(iter(same_length or expected_layouts), None)
        if not layout:
            if sample.frame_bytes:
                raise _make_unknown_layout_error(
                    files, sample, sample.filter_by_row_peak(sample.find_best_layout()), header_bytes
                )
            continue
        has_wrong_length = sample.contradicts_length(layout)
        better_layout = sample.find_best_layout() if has_wrong_length else sample.find_better_layout(layout)
        if better_layout or has_wrong_length:
            better_layout = sample.filter_by_row_peak(better_layout)
            if not expected:
                raise _make_unknown_layout_error(files, sample, better_layout, header_bytes)
            problem = f"{files} does not look like {layout} ({expected.source})"
            if not better_layout:
                raise InputError(
                    f"{problem}: {_describe_length(sample)}. {_format_geometry_hint()}, {format_insist_hint()}"
                )
            raise InputError(
                f"{problem}, but like {_format_layouts([better_layout], header_bytes)}: "
                f"{sample.describe_evidence(better_layout)}. Give that, {format_insist_hint()}"
            )
        _check_bit_order(files, sample.get_counts(layout).bit_order, options)
        if evidence := sample.describe_evidence(layout):
            return layout, header_bytes, evidence
    if not expected:
        candidates = [layout for layout in KNOWN_LAYOUTS if not size % (layout.frame_bytes + header_bytes)]
        raise InputError(
            f"cannot tell how to read {files}: its content does not show its layout (it may be blank, noise, very "
            f"short, or no spikes at all); its length matches "
            f"{_format_layouts(candidates, header_bytes) or 'no known camera'}. "
            f"Give {format_parameter('size', 'WIDTHxHEIGHT')}"
        )
    return expected_layouts[0], header_bytes, ""


def _detect_header(
    files: ConcatenatedFiles, offset: int, stride: int, expected_layouts: tuple[FrameLayout, ...]
) -> int:
    """Return the length of a header with a marker before each frame, or 0."""
    segment = FrameSegment.from_offset(files, offset, stride)
    for frame_count in (SAMPLE_FRAMES, MIN_SAMPLE_FRAMES):  # an early loss moves the header
        constants = ConstantBytes(segment, frame_count)
        for length in (stride - layout.frame_bytes for layout in expected_layouts or KNOWN_LAYOUTS):
            if 0 < length < stride / 2 and constants.has_marker(length) and constants.locate_header(length) == [0]:
                return length
        if not expected_layouts and 0 < (length := constants.measure_header()) < stride / 2:
            return length
    return 0


def _check_bit_order(files: ConcatenatedFiles, detected: str | None, options: ReaderOptions) -> None:
    if detected not in (None, options.bit_order or "lsb"):
        raise InputError(
            f"{files} does not look like {options.bit_order or 'lsb'}-first bits: its pixels match their neighbors "
            f"with {format_parameter('bit_order', detected)}. Give that, "
            f"or {format_parameter('size')} and {format_parameter('insist', True)} to read it as it is"
        )


def _make_unknown_layout_error(
    files: ConcatenatedFiles, sample: LayoutSample, best: FrameLayout | None, header_bytes: int
) -> InputError:
    problem = f"cannot tell how to read {files}: it has none of the known cameras' layouts"
    if best:
        return InputError(
            f"{problem}; its content matches {_format_layouts([best], header_bytes)}. Give that, if it is right"
        )
    return InputError(f"{problem}; {_describe_length(sample)}. {_format_geometry_hint()}")


def _describe_length(sample: LayoutSample) -> str:
    if not sample.frame_bytes:
        return "its rows fit other row lengths better, and show no frame size"
    return f"its autocorrelation shows frames of {sample.frame_bytes:,} bytes, but no size of that length fits"


def _format_layouts(layouts: list[FrameLayout], header_bytes: int) -> str:
    """Return `layouts` as the alternative options that select them."""

    def format_layout(layout: FrameLayout) -> str:
        parameters = [format_parameter("size", f"{layout.width}x{layout.height}")]
        parameters += [format_parameter("layout", "416")] if layout == PADDED_LAYOUT else []
        parameters += [format_parameter("frame_header", header_bytes)] if header_bytes else []
        return " ".join(parameters)

    return " or ".join(map(format_layout, layouts))


def _format_geometry_hint() -> str:
    return (
        f"Give the camera's {format_parameter('size', 'WIDTHxHEIGHT')}, "
        f"with {format_parameter('frame_header')} if it writes a header before each frame"
    )
