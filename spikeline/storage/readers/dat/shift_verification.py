"""Distinguishes a byte shift of the frames from a jump in time.

After dropped frames, a second take or a scene cut, the image can match the earlier image at another offset, because
the scene has moved or is periodic. A matching image is therefore not enough. `verify_shift` requires evidence that is
tied to the sensor: the pixels' charges, a stationary pixel pattern that wraps around the frame, or the frame's seams.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from spikeline.core.frame_layout import FrameLayout
from spikeline.core.range_set import ceil_div
from spikeline.storage.readers.dat.layout_statistics import compute_z_score
from spikeline.storage.readers.dat.seams import SeamScores

MIN_VERIFICATION_Z_SCORE = 6  # at least 4 standard errors: overlapping differences inflate the score by up to 1.5
CONTROL_FRAME_COUNT = 8  # intact frames on either side, which must not show the shift among themselves
MIN_BACKGROUND_RATIO = 1.5  # of the correlation across the discontinuity to that among the intact frames
GROUP_SPIKE_COUNT = 0.5  # per pixel; the refractory effect is strongest between groups of frames with this count
MAX_GROUP_LENGTH = 4  # frames
OFFSETS_PER_FRAME = 8  # the resolution of the search for the discontinuity's position


def verify_shift(shift: int, frames: np.ndarray, discontinuity: range, layout: FrameLayout) -> bool:
    """Return whether the frames after `discontinuity` start at byte offset `shift`, and not at 0 as those before it do.

    Args:
        shift: The candidate byte offset.
        frames: Consecutive frames with their headers, uint8 (frame, byte), up to 64 on either side of `discontinuity`.
        discontinuity: The indices of the `frames` that may be corrupt. At least one frame lies on either side.
        layout: The layout of the frames.
    """

    def correlate_details(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        return _compute_detail(earlier, layout) * np.roll(_compute_detail(later, layout), -8 * shift)

    before, after = frames[: discontinuity.start], frames[discontinuity.stop :]
    rate = np.bitwise_count(before[-CONTROL_FRAME_COUNT:]).mean() / 8
    group_length = int(np.clip(GROUP_SPIKE_COUNT / max(rate, 1e-6), 1, MAX_GROUP_LENGTH))
    if any(_matches_charges(shift, frames, discontinuity, length, layout) for length in {1, group_length}):
        return True

    # A moving scene matches at only one distance in time, so the near halves and the far halves must both match.
    (far_before, near_before), (near_after, far_after) = np.array_split(before, 2), np.array_split(after, 2)
    if (
        _is_significant(correlate_details(near_before, near_after))
        and _is_significant(correlate_details(far_before, far_after))
        and _matches_across_borders(correlate_details(before, after), shift, layout)
    ):
        return True

    return SeamScores(before, layout).contradicts(shift) and all(
        SeamScores(half, layout).supports(shift) for half in (near_after, far_after) if len(half)
    )


def _matches_charges(
    shift: int, frames: np.ndarray, discontinuity: range, group_length: int, layout: FrameLayout
) -> bool:
    """Return whether the refractory effect appears at `shift` across `discontinuity`, and only there.

    The refractory effect is a negative correlation between a pixel's spike counts in consecutive groups of
    `group_length` frames. A displaced scene gives a positive one. The correlation is measured along the byte stream,
    because the bytes that show it start anywhere in a frame, and their successors lie in two different frames.
    """
    stride, stream = frames.shape[1], frames.ravel()
    history_bytes = (group_length - 1) * stride
    start, stop = discontinuity.start * stride, discontinuity.stop * stride
    # A byte's successor in time follows after `shift` bytes across a loss, and one frame later across an insertion.
    lags = (shift, shift + stride)

    def correlate_groups(offset: int, lag: int, bit_offset: int = 0) -> np.ndarray:
        """Correlate the group whose last frame starts at byte `offset` with the one that starts `lag` bytes later."""
        earlier, later = (
            _compute_differences(stream[first:][: group_length * stride].reshape(-1, stride), layout)
            for first in (offset - history_bytes, offset + lag)
        )
        return (earlier * np.roll(later, bit_offset))[: 8 * lag]

    def sum_correlations(offsets: range, lag: int) -> dict[int, float]:
        valid_offsets = range(history_bytes, len(stream) - lag - group_length * stride + 1)
        return {offset: float(correlate_groups(offset, lag).sum()) for offset in offsets if offset in valid_offsets}

    def iter_control_sums() -> Iterator[float]:
        control_bytes = CONTROL_FRAME_COUNT * stride
        for lag in lags:
            last_before = start - min(lag, stride) - lag - history_bytes  # its later group ends at `start`
            for first in (last_before + stride - control_bytes, stop + history_bytes):
                yield from map(abs, sum_correlations(range(first, first + control_bytes, stride), lag).values())

    for lag in lags:
        sums = sum_correlations(range(start - min(lag, stride), stop, ceil_div(stride, OFFSETS_PER_FRAME)), lag)
        offset = min(sums, key=sums.__getitem__, default=None)
        if offset is None or not _is_significant(-correlate_groups(offset, lag)):
            continue
        # A periodic scene correlates at `shift` between intact frames too.
        background = max(iter_control_sums(), default=0)
        # A positive peak has negative sidelobes, which are smaller than the peak. Motion within a group widens both.
        bit_offsets = filter(None, range(-group_length, group_length + 1))
        neighbors = (float(correlate_groups(offset, lag, bit_offset).sum()) for bit_offset in bit_offsets)
        if -sums[offset] > max(MIN_BACKGROUND_RATIO * background, *neighbors):
            return True
    return False


def _is_significant(products: np.ndarray) -> bool:
    return compute_z_score(products) > MIN_VERIFICATION_Z_SCORE


def _compute_differences(frames: np.ndarray, layout: FrameLayout) -> np.ndarray:
    """Return each pixel's spike count in `frames` minus that of the next pixel, float32 (bit,)."""
    bits = np.unpackbits(frames, axis=1, bitorder="big" if layout.msb_first else "little")
    counts = bits.sum(0, np.uint8).astype(np.float32)
    return counts - np.roll(counts, -1)


def _compute_detail(frames: np.ndarray, layout: FrameLayout) -> np.ndarray:
    """Return the sign of the mixed difference of the spike counts in each 2x2 block, float32 (bit,).

    The mixed difference cancels gradients and horizontal and vertical edges, and keeps per-pixel variation.
    """
    differences = _compute_differences(frames, layout)
    detail = np.sign(differences - np.roll(differences, -layout.row_bits))
    return detail - detail.mean()


def _matches_across_borders(products: np.ndarray, shift: int, layout: FrameLayout) -> bool:
    """Return whether `products`, float32 (bit,), are also positive outside the region in which they are largest.

    The shift divides the frame into four regions, by whether a pixel wraps around a row and around the frame.
    A byte shift preserves all four. A displaced scene preserves one, and the other three show new content.
    """
    bit_count, row_bits = len(products), layout.row_bits
    header_bits = bit_count - 8 * layout.frame_bytes
    source = (np.arange(bit_count) - header_bits) % bit_count
    target = (source + 8 * shift) % bit_count
    regions = 2 * (target % row_bits < source % row_bits) + (target < source)
    is_interior = np.all([regions == np.roll(regions, -step) for step in (1, row_bits, row_bits + 1)], axis=0)
    best_region = np.bincount(regions[is_interior], products[is_interior], minlength=4).argmax()
    return _is_significant(products[is_interior & (regions != best_region)])
