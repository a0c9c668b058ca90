"""Find lost bytes in frames that have no tags.

A pixel that has just fired is less likely to fire again than its neighbor is. This refractory effect belongs to the
pixel, so motion and changes of light preserve it. It is interrupted between two frames only at a jump in time or at a
loss of bytes. After a loss, the pixels' patterns reappear at another byte offset.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spikeline.core.frame_layout import FrameLayout
from spikeline.core.range_set import ceil_div
from spikeline.storage.readers.dat.layout_statistics import MIN_Z_SCORE, compute_z_score
from spikeline.storage.readers.dat.seams import BRIGHT_WINDOW, SeamScores
from spikeline.storage.readers.dat.segments import DataGap, FrameSegment
from spikeline.storage.readers.dat.shift_verification import verify_shift

WINDOW = 64  # frames whose spikes are counted, to compare patterns that are distant in time
DISCONTINUITY_WINDOWS = (4, 12, 32, WINDOW)  # frames on either side: short for motion, long for dim light
SPANNING_GROUP_LENGTH = 2  # frames on either side of one that may consist of inserted bytes
RATE_CLASS_COUNT = 8
CHI_SQUARED_MEDIAN = 0.455  # for one degree of freedom
MAX_SCAN_BYTES = 2**24  # scanned frame by frame when a recording is opened
MAX_SAMPLE_COUNT = 4  # windows of a longer recording that are compared with its first window
BASELINE_PAIR_COUNT = 8  # neighboring frame pairs, whose median refractory effect is the baseline
CONTEXT_FRAME_COUNT = BASELINE_PAIR_COUNT  # frames on either side of a read-out that `check_frames` needs
PROBE_COUNT, PROBE_BYTES = 2, 192  # the byte ranges of each frame that are checked while reading
ALIGNMENT_WINDOW = 31  # frames for `_is_aligned`; their set bits per byte fit in a uint8
ALIGNMENT_BYTES = 4096  # of the middle of each frame, for `_is_aligned`
MIN_GROUP_RATE = 0.1  # spikes per pixel; dim frames are merged in groups up to this rate
MAX_GROUP_LENGTH = 16  # frames
MIN_DEFICIT = 0.3  # as a fraction of the baseline; below 1, because bright pixels shifted onto dim ones add few terms
MAX_DISCONTINUITY_COUNT = 32  # examined in one scan


def needs_read_check(segment: FrameSegment) -> bool:
    """Return whether `find_loss` only samples `segment`, so that each read must call `check_frames`."""
    return len(segment.readouts) > _get_scan_length(segment)


def find_loss(segment: FrameSegment, layout: FrameLayout) -> DataGap | None:
    """Find the first loss in `segment`. A long segment is sampled and bisected, and a short one is scanned."""

    def scan_readouts(readouts: range) -> DataGap | None:
        return _scan_frames(segment, readouts.start, segment.read(readouts), layout)

    def read_window(start: int) -> np.ndarray:
        return segment.read(range(start, start + WINDOW))

    def estimate_shift(window: np.ndarray) -> int | None:
        return next(_iter_pattern_shifts(reference, window, layout, (WINDOW,)), None)

    if not needs_read_check(segment):
        return scan_readouts(segment.readouts)
    start, last_start = segment.readouts.start, segment.readouts.stop - WINDOW
    reference, last_window = read_window(start), read_window(last_start)
    if loss := _scan_frames(segment, start, reference, layout):
        return loss
    for readout in reversed(segment.sample_readouts(MAX_SAMPLE_COUNT)):
        stop = max(start, readout + 1 - WINDOW)
        if (shift := estimate_shift(last_window if stop == last_start else read_window(stop))) is not None:
            break
    while shift and stop - start > _get_scan_length(segment) // 2:
        middle = (start + stop) // 2
        start, stop = (start, middle) if estimate_shift(read_window(middle)) else (middle, stop)
    loss = scan_readouts(segment.intersect_readouts(start - WINDOW, stop + 2 * WINDOW)) if shift else None
    return loss or _scan_frames(segment, last_start, last_window, layout)


def check_frames(segment: FrameSegment, readouts: range, frames: np.ndarray, layout: FrameLayout) -> DataGap | None:
    """Find a loss from a few hundred bytes of each frame.

    Args:
        segment: The segment that holds `readouts`.
        readouts: The read-outs to check. The result for each does not depend on which others are checked.
        frames: uint8 (read-out, byte): `readouts`, extended by `CONTEXT_FRAME_COUNT` on either side within `segment`.
        layout: The layout of the frames.
    """
    first = segment.intersect_readouts(readouts.start - CONTEXT_FRAME_COUNT, readouts.stop).start
    spacing = segment.stride // PROBE_COUNT
    parts = frames[:, : PROBE_COUNT * spacing].reshape(len(frames), PROBE_COUNT, spacing)
    probes = parts[:, :, max(0, spacing - PROBE_BYTES) // 2 :][:, :, :PROBE_BYTES]
    for index in _find_discontinuities(_view_as_words(probes.reshape(len(frames), -1))):
        candidate = segment.intersect_readouts(first + index - 1, first + index + 2)
        if candidate.stop <= readouts.start or readouts.stop <= candidate.start:
            continue
        middle = frames[:, max(0, segment.stride - ALIGNMENT_BYTES) // 2 :][:, :ALIGNMENT_BYTES]
        before, after = middle[: candidate.start - first], middle[candidate.stop - first :]
        if not _is_aligned(before, after, layout) and (loss := _confirm_loss(segment, candidate, layout)):
            return loss
    return None


def is_interrupted(segment: FrameSegment, readout: int, layout: FrameLayout) -> bool:
    """Return whether the refractory effect is interrupted at `readout`, without evidence that no bytes are lost."""
    context = segment.intersect_readouts(readout - 2 * CONTEXT_FRAME_COUNT, readout + 2 * CONTEXT_FRAME_COUNT)
    if not context:
        return False
    frames, index = segment.read(context), readout - context.start
    if all(abs(other - index) > 1 for other in _find_discontinuities(_view_as_words(frames))):
        return False
    return not _is_aligned(frames[:index], frames[index + 1 :], layout)


def _get_scan_length(segment: FrameSegment) -> int:
    return max(2 * WINDOW, MAX_SCAN_BYTES // segment.stride)


def _scan_frames(segment: FrameSegment, first: int, frames: np.ndarray, layout: FrameLayout) -> DataGap | None:
    """Find the first loss in `frames`, uint8 (read-out, byte), which start at read-out `first`."""
    words = _view_as_words(frames)
    if not words.size:
        return None
    rate = np.bitwise_count(words[:: len(words) // 8 + 1]).mean() / 64
    group_length = int(np.clip(MIN_GROUP_RATE / max(rate, 1e-6), 1, min(MAX_GROUP_LENGTH, len(words) // 16 + 1)))
    if group_length > 1:
        groups = words[: len(words) // group_length * group_length].reshape(-1, group_length, words.shape[1])
        words = np.bitwise_or.reduce(groups, axis=1)
    for index in _find_discontinuities(words)[:MAX_DISCONTINUITY_COUNT]:
        candidate = segment.intersect_readouts(first + (index - 1) * group_length, first + (index + 2) * group_length)
        if loss := _confirm_loss(segment, candidate, layout):
            return loss
    return None


def _view_as_words(frames: np.ndarray) -> np.ndarray:
    return frames[:, : frames.shape[1] // 8 * 8].view(np.uint64)


def _measure_refractory_effect(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the refractory effect from each frame to the next, from -1 to 1, and its variance."""
    totals, repeats = np.empty((2, len(words) - 1), np.float32)
    ones = np.ones(words.shape[1], np.float32)
    step = 2**14 // words.shape[1] + 1  # keeps the temporary arrays in the cache
    for start in range(0, len(totals), step):
        block = np.ascontiguousarray(words[start : start + step + 1])
        # The spikes that are followed by a spike of either the same pixel or its neighbor, but not of both.
        followed = block[1:] << np.uint64(1)
        followed ^= block[1:]
        followed &= block[:-1]
        totals[start : start + step] = np.bitwise_count(followed) @ ones
        followed &= block[1:]
        repeats[start : start + step] = np.bitwise_count(followed) @ ones
    return (totals - 2 * repeats) / (totals + 1), 1 / (totals + 1)


def _find_discontinuities(words: np.ndarray) -> list[int]:
    """Return the indices of the frames at which the refractory effect is interrupted, each to within one frame."""
    if len(words) <= BASELINE_PAIR_COUNT or not words.size:
        return []
    effect, variance = _measure_refractory_effect(words)
    medians = np.sort(sliding_window_view(effect, BASELINE_PAIR_COUNT))[:, BASELINE_PAIR_COUNT // 2]
    baseline = medians[(np.arange(len(effect) - 1) + 1 - BASELINE_PAIR_COUNT // 2).clip(0, len(medians) - 1)]
    # A loss inside a frame divides the interruption between the two pairs that the frame belongs to.
    deficit = 2 * baseline - effect[:-1] - effect[1:]
    is_discontinuity = (
        (deficit > MIN_DEFICIT * baseline) & (deficit > 4 * np.sqrt(variance[:-1] + variance[1:])) & (baseline > 0)
    )
    is_discontinuity[1:] &= deficit[1:] > deficit[:-1]
    is_discontinuity[:-1] &= deficit[:-1] >= deficit[1:]
    return (np.flatnonzero(is_discontinuity) + 1).tolist()


def _is_aligned(before: np.ndarray, after: np.ndarray, layout: FrameLayout) -> bool:
    """Return whether the patterns on either side clearly match without a shift: a fast path for jumps in time."""
    row_bytes = ceil_div(layout.row_bits, 8)
    windows = before[-ALIGNMENT_WINDOW:], after[:ALIGNMENT_WINDOW]
    # For each byte, its even pixels' spike count minus its odd pixels', plus a constant.
    counts = (np.bitwise_count(window ^ np.uint8(0xAA)).sum(0, np.uint8).astype(np.float32) for window in windows)
    first, second = (np.sign(count[row_bytes:] - count[:-row_bytes]) for count in counts)  # cancels column patterns
    return compute_z_score(first * second) > MIN_Z_SCORE


def _confirm_loss(segment: FrameSegment, candidate: range, layout: FrameLayout) -> DataGap | None:
    """Return the loss inside the read-outs `candidate`, if the frames after them are shifted."""
    context = segment.intersect_readouts(candidate.start - WINDOW, candidate.stop + WINDOW)
    frames = segment.read(context)
    before, after = frames[: max(1, candidate.start - context.start)], frames[candidate.stop - context.start :]
    # The seams decide for a sensor without a fixed pattern, at a tenth of the cost of searching for a shift.
    if _is_aligned(before, after, layout) or (len(after) and SeamScores(after[:BRIGHT_WINDOW], layout).is_aligned):
        return None
    nearby = frames[len(before) - 1 : candidate.stop - context.start + 1]
    effect, _ = _measure_refractory_effect(_view_as_words(nearby))
    after = after if len(after) else frames[-1:]
    discontinuity = range(len(before), len(frames) - len(after))

    def iter_shifts() -> Iterator[int | None]:
        for index in len(before) + effect.argsort()[:2]:
            yield _match_charges(before, frames[index - 1 : index], frames[index : index + 1])
        yield from _iter_pattern_shifts(before, after, layout, DISCONTINUITY_WINDOWS)
        # An insertion can fill most of a frame, so the groups of frames on either side of that frame are compared.
        for index in len(before) + np.argsort(effect[:-1] + effect[1:])[:2]:
            yield _match_charges(
                before, frames[:index][-SPANNING_GROUP_LENGTH:], frames[index + 1 :][:SPANNING_GROUP_LENGTH]
            )

    for shift in iter_shifts():
        if shift == 0:
            break
        if shift and verify_shift(shift, frames, discontinuity, layout):
            return segment.create_loss(candidate.start, segment.get_offset(candidate.stop) + shift)
    return None


def _match_charges(history: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> int | None:
    """Return the shift, other than 0, from the frames `earlier` to the frames `later`, or None if no shift matches.

    The pixels' charges do not move with the scene. The sign of their correlation depends on the firing rate, so the
    pixels are divided into classes by their rate in the preceding frames `history`.
    """
    first, second = _compute_pattern(earlier), _compute_pattern(later)
    rates = _count_pair_spikes(history).sum(2).T
    bounds = np.quantile(rates, np.arange(1, RATE_CLASS_COUNT) / RATE_CLASS_COUNT)
    classes = np.searchsorted(bounds, rates)
    spectrum, energy = np.fft.rfft(second), np.zeros(second.shape[1])
    for label in range(RATE_CLASS_COUNT):
        masked = first * (classes == label)
        correlation = np.fft.irfft((np.fft.rfft(masked).conj() * spectrum).sum(0), len(energy))
        energy += correlation**2 / max(np.median(correlation**2) / CHI_SQUARED_MEDIAN, 4)  # in squared standard errors
    shift = 1 + int(energy[1:].argmax())
    is_unique = energy[shift] > max(3 * np.delete(energy, [0, shift]).max(), energy[0] / 4)
    return shift if is_unique and energy[shift] > 1.5 * MIN_Z_SCORE**2 else None


def _iter_pattern_shifts(
    before: np.ndarray, after: np.ndarray, layout: FrameLayout, window_lengths: tuple[int, ...]
) -> Iterator[int]:
    """Yield candidates for the byte offset at which the frames start in `after`, given that it is 0 in `before`."""
    for length in window_lengths:
        shift = _match_patterns(_compute_pattern(before[-length:]), _compute_pattern(after[:length]))
        if shift is not None:
            yield 0 if shift and SeamScores(after, layout).contradicts(shift) else shift
    offsets = SeamScores(after, layout).find_offsets()
    if len(offsets) == 1 and SeamScores(before, layout).contradicts(offsets[0]):
        yield offsets[0]


def _count_pair_spikes(frames: np.ndarray) -> np.ndarray:
    """Return the spike counts in up to 127 frames, int8 (byte, pair of adjacent pixels, 2)."""
    return np.unpackbits(frames, axis=1).sum(0, np.uint8).view(np.int8).reshape(-1, 4, 2)


def _compute_pattern(frames: np.ndarray) -> np.ndarray:
    """Return which pixel of each adjacent pair fired more often, float32 (4, byte), with zero mean."""
    counts = _count_pair_spikes(frames)
    pattern = np.ascontiguousarray(np.sign(counts[..., 0] - counts[..., 1]).T, np.float32)
    return pattern - pattern.mean(1, keepdims=True)


def _match_patterns(before: np.ndarray, after: np.ndarray) -> int | None:
    """Return the circular shift from `before` to `after` by phase correlation, if exactly one shift matches."""
    spectra = np.fft.rfft(before).conj() * np.fft.rfft(after)
    magnitude = abs(spectra).sum(0)
    correlation = abs(np.fft.irfft(spectra.sum(0) / (magnitude + magnitude.mean() / 8 + 1e-6), before.shape[1]))
    shift = int(correlation.argmax())
    peak, correlation[shift] = correlation[shift], 0
    is_significant = abs(compute_z_score(before * np.roll(after, -shift, axis=1))) > MIN_Z_SCORE
    return shift if is_significant and peak > 2 * correlation.max() else None
