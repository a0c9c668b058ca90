"""Reads a camera's `.dat` or `.bin` file, or the numbered parts of one recording."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from spikeline.core.frame_layout import (
    DEFAULT_LAYOUT,
    PADDED_LAYOUT,
    PCIE_LAYOUT,
    FrameLayout,
    RawFrames,
    make_plain_layout,
)
from spikeline.core.units import format_count
from spikeline.errors import InputError, ParameterError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.base import ReaderNote
from spikeline.storage.readers.capture import CaptureMetadata
from spikeline.storage.readers.concatenated_files import ConcatenatedFiles
from spikeline.storage.readers.dat import continuity, pcie
from spikeline.storage.readers.dat.frame_headers import (
    MARKED_HEADER_BYTES,
    MARKED_LAYOUT,
    ConstantBytes,
    find_marked_frame,
)
from spikeline.storage.readers.dat.layout_detection import LayoutCandidates, detect_layout
from spikeline.storage.readers.dat.seams import find_start_offsets
from spikeline.storage.readers.dat.segments import DataGap, FrameSegment, split_at_losses
from spikeline.storage.readers.dat.spikecv import read_configured_size
from spikeline.storage.readers.options import DAT_LAYOUTS, ReaderOptions, format_insist_hint

MAX_CHECKED_JOINS = 8  # of the joins between parts that lie inside a frame
OTHER_FORMAT_SIGNATURES = {
    b"\x93NUMPY": "a NumPy array; name it .npy",
    b"PK\x03\x04": "a zip archive; unpack it, or name it .npz",
    b"\x89HDF\r\n": "an HDF5 file; name it .h5",
    b"\x89PNG\r\n": "a PNG image",
    b"MATLAB ": "a MATLAB file; name it .mat",
    b"Rar!\x1a\x07": "a RAR archive; unpack it",
    b"7z\xbc\xaf\x27\x1c": "a 7z archive; unpack it",
    b"<!DOCTYPE": "a web page, perhaps from a failed download",
    b"version https://git-lfs": "a Git LFS pointer; fetch it with `git lfs pull`",
}


@dataclass(frozen=True)
class DatRecording:
    """A `Recording` of bit-packed frames, as the intact segments between any losses."""

    segments: tuple[FrameSegment, ...]
    layout: FrameLayout
    identity: dict[str, Any]
    notes: tuple[ReaderNote, ...] = ()
    losses: tuple[DataGap, ...] = ()  # located when the recording was opened
    read_check: Literal["tags", "continuity"] | None = None  # how `read` detects further losses
    rate: float | None = None

    @property
    def readouts(self) -> range:
        stop = max([self.segments[-1].readouts.stop, *(loss.readouts.stop for loss in self.losses[-1:])])
        return range(self.segments[0].readouts.start, stop)

    @property
    def needs_scan(self) -> bool:
        """Whether appended frames are checked for losses only by opening the files again, and not by `read`."""
        is_short = self.read_check == "continuity" and not continuity.needs_read_check(self.segments[-1])
        return is_short or len(self.losses) == len(self.segments)

    @property
    def seekable_readouts(self) -> range:
        return max((segment.readouts for segment in self.segments), key=len)

    def read(self, readouts: range) -> RawFrames:
        files = self.segments[-1].files
        for known_loss in self.losses:
            if known_loss.readouts.start < readouts.stop and readouts.start < known_loss.readouts.stop:
                raise known_loss.create_error(files)
        segment = next(segment for segment in self.segments if readouts.start in segment.readouts)
        checks_continuity = self.read_check == "continuity" and continuity.needs_read_check(segment)
        margin = continuity.CONTEXT_FRAME_COUNT if checks_continuity else 0
        extended = segment.intersect_readouts(readouts.start - margin, readouts.stop + margin)
        frames = segment.read(extended)
        if checks_continuity and (loss := continuity.check_frames(segment, readouts, frames, self.layout)):
            raise segment.extend_to_end(loss).create_error(files)
        if self.read_check == "tags" and len(corrupt_indices := pcie.find_corrupt_frames(frames)):
            readout = readouts[corrupt_indices[0]]
            byte_range = range(segment.get_offset(readout), segment.get_offset(readout + 1))
            raise DataGap(range(readout, readout + 1), byte_range, None).create_error(files)
        frames = frames[readouts.start - extended.start :][: len(readouts)]
        header_bytes = segment.stride - self.layout.frame_bytes
        headers = frames[:, :header_bytes].copy() if header_bytes else None
        return RawFrames(readouts, np.ascontiguousarray(frames[:, header_bytes:]), self.layout, headers)


def open_dat(files: ConcatenatedFiles, options: ReaderOptions) -> DatRecording:
    """Open `files` as packed frames: detect or check their layout against `options`, and locate lost bytes."""
    capture = CaptureMetadata.find(files.locations[0]) or CaptureMetadata(ReaderOptions())
    options = capture.complete_options(options)
    options.reject_options(files, "key")
    options.check_layout(files, DAT_LAYOUTS)
    if (options.offset or 0) >= files.size:
        raise ParameterError(
            f"{format_parameter('offset', options.offset)} is beyond the end of {files}: "
            f"{format_count(files.size, 'byte')}"
        )
    expected = _get_expected_layouts(files, options)
    framing = _select_framing(files, expected, options)
    layout, reason = framing.layout, framing.reason
    matches_options = (
        options.size
        and layout == make_plain_layout(*options.size)
        and framing.header_bytes == (options.frame_header or 0)
    )
    if not options.size and not options.layout and expected:
        reason = ", and ".join(filter(None, [f"{expected.source} gives its size", reason]))
    flip = layout.bottom_up if options.flip is None else options.flip
    layout = replace(layout, bottom_up=flip, msb_first=options.bit_order == "msb")
    header_text = f" after headers of {format_count(framing.header_bytes, 'byte')}" * bool(framing.header_bytes)
    text = f"{files}: read as {layout}{header_text}, {layout.row_order}: {reason}"
    notes = [ReaderNote(text, (layout, header_text))] if reason and not matches_options else []
    stride = framing.header_bytes + layout.frame_bytes
    first_readout = _get_first_readout(files, capture, framing, stride)
    if capture.gap:
        text = f"{files} begins at read-out {first_readout:,}, after a gap: {capture.gap}"
        notes.append(ReaderNote(text, text))
    full_segment = FrameSegment.from_offset(files, framing.offset, stride, first_readout)
    if not full_segment.readouts:
        raise _make_too_short_error(files, layout)
    read_check: Literal["tags", "continuity"] | None = None
    segments: tuple[FrameSegment, ...] = (full_segment,)
    losses: tuple[DataGap, ...] = ()
    if framing.tagged:
        read_check, (segments, losses) = "tags", split_at_losses(full_segment, pcie.find_loss)
    else:
        if not options.insist:
            _check_parts(full_segment, layout)
            find_loss = partial(continuity.find_loss, layout=layout)
            read_check, (segments, losses) = "continuity", split_at_losses(full_segment, find_loss)
            _check_start(segments[0], layout, has_losses=bool(losses))
            if not losses:
                _check_joins(full_segment, layout)
    notes += [ReaderNote(loss.describe(files), (files.locations[0], loss.readouts)) for loss in losses]
    notes += _describe_dropped_bytes(segments, losses, layout)
    details = {
        "tagged": framing.tagged,
        "frame_header": framing.header_bytes,
        "offset": options.offset,
        "first_readout": first_readout,
        "segments": [[segment.readouts.start, segment.offset] for segment in segments[1:]],
    }
    identity = files.compute_identity() | {name: value for name, value in details.items() if value}
    return DatRecording(segments, layout, identity, tuple(notes), losses, read_check, capture.rate)


@dataclass(frozen=True)
class Framing:
    """How a file divides into frames."""

    layout: FrameLayout
    offset: int  # bytes before the first frame
    header_bytes: int
    reason: str  # the evidence in the content; may be empty
    tagged: bool = False  # whether the records have PCIe tags


def _select_framing(files: ConcatenatedFiles, expected: LayoutCandidates | None, options: ReaderOptions) -> Framing:
    """Select the framing from PCIe tags, from frame markers, or else from the statistics of the spikes."""
    start, header_bytes = options.offset or 0, options.frame_header or 0
    offset = pcie.find_intact_frame(files, start) if not options.insist or options.layout == "pcie" else None
    if offset is not None:
        options.reject_options(f"{files}, a PCIe capture", "frame_header")
        reason = "its records carry a PCIe capture's tags"
        if expected and PCIE_LAYOUT not in expected.layouts:
            raise InputError(
                f"{files} does not look like {expected.layouts[0]} ({expected.source}): {reason}. "
                f"Give {format_parameter('layout', 'pcie')}, {format_insist_hint()}"
            )
        return Framing(PCIE_LAYOUT, offset, 0, "" if options.insist else reason, tagged=True)
    if options.insist:
        if not expected:
            raise ParameterError(
                f"{format_parameter('insist', True)} needs a {format_parameter('size')} "
                f"or {format_parameter('layout')} for {files}"
            )
        return Framing(expected.layouts[0], start, header_bytes, "")
    _reject_other_formats(files)
    if options.layout == "pcie":
        raise InputError(
            f"{files} has no PCIe tags ({format_parameter('layout', 'pcie')}). Leave that out, {format_insist_hint()}"
        )
    if (offset := find_marked_frame(files, start)) is not None:
        reason = "its frames begin with the two-megapixel camera's marker"
        has_other_size = expected and replace(MARKED_LAYOUT, bottom_up=True) not in expected.layouts
        if has_other_size or options.frame_header not in (None, MARKED_HEADER_BYTES):
            raise InputError(
                f"{files} does not match the given size or header: {reason}. "
                f"Give {format_parameter('size', str(MARKED_LAYOUT))} "
                f"{format_parameter('frame_header', MARKED_HEADER_BYTES)}, {format_insist_hint()}"
            )
        return Framing(MARKED_LAYOUT, offset, MARKED_HEADER_BYTES, reason)
    if expected:
        fitting_layouts = tuple(
            candidate
            for candidate in expected.layouts
            if candidate != PCIE_LAYOUT and start + header_bytes + candidate.frame_bytes <= files.size
        )
        if not fitting_layouts:
            raise _make_too_short_error(files, expected.layouts[0])
        expected = replace(expected, layouts=fitting_layouts)
    layout, header_bytes, reason = detect_layout(files, start, expected, options)
    return Framing(layout, start, header_bytes, reason)


def _get_expected_layouts(files: ConcatenatedFiles, options: ReaderOptions) -> LayoutCandidates | None:
    """Return the layouts that `options` or a SpikeCV config specify, or None if neither does."""
    size, source = options.size, format_parameter("size" if options.size else "layout")
    named_layouts = {"416": PADDED_LAYOUT, "pcie": PCIE_LAYOUT}
    if layout := named_layouts.get(options.layout or ""):
        if size not in (None, (layout.width, layout.height), (layout.row_bits, layout.height)):
            raise ParameterError(
                f"{format_parameter('layout', options.layout)} is {layout}; leave {format_parameter('size')} out"
            )
        return LayoutCandidates((layout,), source)
    if not size and (configured := read_configured_size(files.locations[0])):
        size, source = configured[0], str(configured[1])
        if size == (PADDED_LAYOUT.row_bits, PADDED_LAYOUT.height) and not options.layout:
            return LayoutCandidates((PADDED_LAYOUT,), source)
    if not size:
        return LayoutCandidates((DEFAULT_LAYOUT,), source) if options.layout else None
    if size[0] * size[1] % 8:
        raise InputError(f"a {size[0]}x{size[1]} frame is not a whole number of bytes; check {source}")
    alternatives = (
        ()
        if options.layout
        else (candidate for candidate in named_layouts.values() if (candidate.width, candidate.height) == size)
    )
    return LayoutCandidates((make_plain_layout(*size), *alternatives), source)


def _reject_other_formats(files: ConcatenatedFiles) -> None:
    head = files.read(0, max(map(len, OTHER_FORMAT_SIGNATURES))).tobytes()
    for signature, description in OTHER_FORMAT_SIGNATURES.items():
        if head.startswith(signature):
            raise InputError(f"{files.locations[0]} is not packed spikes, but {description}")


def _get_first_readout(files: ConcatenatedFiles, capture: CaptureMetadata, framing: Framing, stride: int) -> int:
    """Return the number of frames that a live source produced or lost before the first frame of `files`."""
    if framing.tagged and capture.gap:
        return (capture.stream_offset + framing.offset) // stride
    if capture.stream_offset % stride:
        raise InputError(
            f"{files} follows a gap, but the source's buffers were not whole frames of {stride:,} bytes, "
            "so the start of its first frame is unknown"
        )
    return capture.stream_offset // stride


def _check_parts(full_segment: FrameSegment, layout: FrameLayout) -> None:
    """Reject one truncated part among parts of whole frames. A stream that is cut anywhere has no such pattern."""
    files = full_segment.files
    sizes = np.diff(files.offsets)
    truncated = np.flatnonzero(sizes % full_segment.stride)
    if len(truncated) == 1 and not full_segment.offset and sizes[truncated[0] + 1 :].any():
        raise _make_join_error(files.locations[truncated[0]], layout, "the other parts hold whole frames")


def _check_joins(full_segment: FrameSegment, layout: FrameLayout) -> None:
    """Reject parts that are separate captures: one ends inside a frame, and the spikes do not continue in the next."""
    files = full_segment.files
    positions = (divmod(end - full_segment.offset, full_segment.stride) for end in files.offsets[1:-1])
    joins = [(file, readout) for file, (readout, rest) in zip(files.locations, positions, strict=False) if rest]
    for file, readout in joins[:: len(joins) // MAX_CHECKED_JOINS + 1]:
        if continuity.is_interrupted(full_segment, readout, layout):
            raise _make_join_error(file, layout, "its spikes do not continue in the next part")


def _make_join_error(file: Location, layout: FrameLayout, evidence: str) -> InputError:
    return InputError(
        f"{file} ends inside a {layout.width}x{layout.height} frame, and {evidence}, so later parts cannot be joined "
        f"to it. Give {format_parameter('size')} and {format_parameter('insist', True)} to join their bytes anyway"
    )


def _check_start(segment: FrameSegment, layout: FrameLayout, *, has_losses: bool) -> None:
    """Raise `InputError` if the first frame does not begin at `segment.offset`."""
    files, header_bytes = segment.files, segment.stride - layout.frame_bytes
    if not segment.readouts:
        return
    if header_bytes:
        offsets = ConstantBytes(segment).locate_header(header_bytes)
    else:
        offsets = find_start_offsets(
            segment, layout, 0 if has_losses else (files.size - segment.offset) % segment.stride
        )
    if offsets and offsets != [0]:
        problem = f"{files} does not begin a frame at byte {segment.offset}, so its images would be shifted"
        if len(offsets) == 1:
            offset = segment.offset + offsets[0]
            raise InputError(
                f"{problem}: its content shows that a frame begins at byte offset {offset}. "
                f"Give {format_parameter('offset', offset)}, "
                f"or {format_parameter('size')} and {format_parameter('insist', True)} to read it as it is"
            )
        raise InputError(
            f"{problem}, and its content does not show the exact offset: it may be "
            f"{' or '.join(str(segment.offset + offset) for offset in offsets[:4])}. "
            f"Compare the previews of `inspect` with {format_parameter('size')}, {format_parameter('insist', True)} "
            f"and each {format_parameter('offset')}"
        )


def _describe_dropped_bytes(
    segments: tuple[FrameSegment, ...], losses: tuple[DataGap, ...], layout: FrameLayout
) -> list[ReaderNote]:
    """Return notes on the bytes before the first frame and after the last."""
    first, last = segments[0], segments[-1]
    tail = 0 if len(losses) == len(segments) else last.files.size - last.get_offset(last.readouts.stop)
    return [
        ReaderNote(
            f"dropped the {end} {format_count(byte_count, 'byte')} of {first.files.locations[file_index]}, {reason}",
            (byte_count, reason),
        )
        for end, byte_count, file_index, reason in (
            ("first", first.offset, 0, "before the first frame"),
            ("last", tail, -1, f"less than a {layout.width}x{layout.height} frame"),
        )
        if byte_count
    ]


def _make_too_short_error(files: ConcatenatedFiles, layout: FrameLayout) -> InputError:
    return InputError(f"{files} has {format_count(files.size, 'byte')}, and no whole frame of {layout}")
