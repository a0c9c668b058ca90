"""`Spikes` and `Intervals`: lazy views of packed bits, which unpack only the read-outs that a stage requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from spikeline.core.frame_layout import RawFrames
from spikeline.core.range_set import ceil_div
from spikeline.core.region import Region
from spikeline.core.series import CLIP_LENGTH, MAX_STORED_INTERVAL, find_index_slice
from spikeline.stages.data.calibration import RateTransform
from spikeline.stages.data.frames import to_tensor
from spikeline.stages.kernels.cpu import packed_bits
from spikeline.stages.kernels.cpu.interval_estimation import INTERVAL_CONTEXT, MAX_INTERVAL

if TYPE_CHECKING:
    from torch import Tensor

# Lookup tables for `Intervals.look_up`: the interval itself, and its reciprocal.
INTERVAL_TABLE = np.arange(MAX_STORED_INTERVAL + 1, dtype=np.uint8)
RATE_TABLE = 1 / np.arange(MAX_INTERVAL + 1, dtype=np.float32).clip(1)


def negate_range(readouts: range) -> range:
    """Return the negated values of `readouts`, in ascending order."""
    return range(-readouts[-1], 1 - readouts[0], readouts.step)


def _select_indices(packed: Any, indices: np.ndarray, axis: int) -> Any:
    if isinstance(packed, np.ndarray):
        return packed.take(indices, axis)
    return packed.index_select(axis, to_tensor(indices, packed.device))


@dataclass(frozen=True)
class Spikes:
    """The binary spike frames of consecutive read-outs.

    Unpacked spikes are 8 times larger, so select a clip with `between` before calling `numpy` or `tensor`.

    Attributes:
        readouts: The read-out of each frame.
        packed: uint8 of shape (read-out, y, byte), top row first, with eight pixels in each byte and the least
            significant bit first. It is an array, or a tensor after `on`.
        width: The frame width in pixels.
        calibration: The sensor's calibration, if a sensor profile is used. In a stage that reads the luminance of a
            mosaic, it includes the conversion to luminance.
    """

    readouts: range
    packed: Any
    width: int
    calibration: RateTransform | None = None

    @staticmethod
    def of(raw: RawFrames) -> Spikes:
        """Decode the frames in `raw`, according to their layout."""
        return Spikes(raw.readouts, packed_bits.decode_frames(raw.data, raw.layout), raw.layout.width)

    @property
    def shape(self) -> tuple[int, int]:
        """The (height, width) of a frame in pixels."""
        return self.packed.shape[1], self.width

    def between(self, first: int, last: int) -> Spikes:
        """Return the frames from read-out `first` to `last` inclusive, without a copy."""
        indices = find_index_slice(self.readouts, first, last)
        return replace(self, readouts=self.readouts[indices], packed=self.packed[indices])

    def crop(self, region: Region) -> Spikes:
        """Return the pixels of `region`, without unpacking them. `packed` must be an array."""
        (first_byte, shift), byte_count = divmod(region.left, 8), ceil_div(region.width, 8)
        # Include one more byte, whose low bits are shifted into the last output byte.
        source_bytes = self.packed[:, region.top : region.bottom, first_byte : first_byte + byte_count + 1]
        packed = source_bytes[..., :byte_count] >> shift
        if shift:
            packed[..., : source_bytes.shape[2] - 1] |= source_bytes[..., 1:] << (8 - shift)
        packed[..., -1] &= 255 >> (-region.width % 8)  # clear the bits beyond the width
        calibration = self.calibration and self.calibration.crop(region.top, region.left, region.height, region.width)
        return Spikes(self.readouts, packed, region.width, calibration)

    def on(self, device: str) -> Spikes:
        """Return these spikes with `packed` on `device`, so that slices of the result need no further transfer."""
        return self if device == "cpu" else replace(self, packed=to_tensor(self.packed, device))

    def clips(self, centers: range) -> Spikes:
        """Return the read-outs that are covered by the clips centered on `centers`."""
        return self.between(centers[0] - CLIP_LENGTH // 2, centers[-1] + CLIP_LENGTH // 2)

    def padded(self) -> Spikes:
        """Repeat the last row and column until the height and width are multiples of 8, as the networks require."""
        extra_rows, extra_columns = (-side % 8 for side in self.shape)
        if not extra_rows and not extra_columns:
            return self
        packed = _select_indices(self.packed, np.arange(self.shape[0] + extra_rows).clip(max=self.shape[0] - 1), 1)
        if extra_columns:
            # Copy the bit of the last pixel into the unused high bits of the last byte.
            padding_mask, last_byte = 256 - (256 >> extra_columns), packed[..., -1]
            packed[..., -1] = last_byte & (255 - padding_mask) | (last_byte >> (7 - extra_columns) & 1) * padding_mask
        calibration = self.calibration and self.calibration.pad(extra_rows, extra_columns)
        return Spikes(self.readouts, packed, self.width + extra_columns, calibration)

    def reversed(self) -> Spikes:
        """Return the frames in reverse time order. The read-outs are negated, so that they still ascend."""
        packed = _select_indices(self.packed, np.arange(len(self.readouts))[::-1], 0)
        return replace(self, readouts=negate_range(self.readouts), packed=packed)

    def calibrated[T: (np.ndarray, Tensor)](self, rates: T) -> T:
        """Apply the sensor's calibration, if there is one, and clamp the result at 0.

        Args:
            rates: Spikes per read-out, of shape (..., y, x), computed from uncalibrated values such as `packed` or
                `Intervals.look_up`.
        """
        return self.calibration.apply(rates).clip(0) if self.calibration else rates

    def numpy(self) -> np.ndarray:
        """Return the unpacked spikes, of shape (read-out, y, x).

        The values are uint8 0 or 1. With a calibration they are float32, and their mean is the calibrated rate.
        """
        bits = np.unpackbits(self.packed, axis=2, count=self.width, bitorder="little")
        return self.calibration.apply(bits) if self.calibration else bits

    def tensor(self, device: str) -> Tensor:
        """Return the values of `numpy` as a tensor on `device`. The bits are unpacked after the transfer."""
        import torch

        if device == "cpu":
            return torch.from_numpy(self.numpy())
        shifts = torch.arange(8, dtype=torch.uint8, device=device)
        bits = (to_tensor(self.packed, device)[..., None] >> shifts & 1).flatten(2)[..., : self.width]
        return self.calibration.apply(bits) if self.calibration else bits

    def stored(self) -> np.ndarray:
        """Return the array that a store holds, which is `packed`."""
        return self.packed

    @staticmethod
    def join(parts: Sequence[Spikes]) -> Spikes:
        """Concatenate `parts`, which are in ascending order, and are adjacent or overlap."""
        arrays, stop = [], parts[0].readouts.start
        for part in parts:
            arrays.append(part.packed[stop - part.readouts.start :])
            stop = max(stop, part.readouts.stop)
        first = parts[0]
        return Spikes(range(first.readouts.start, stop), np.concatenate(arrays), first.width, first.calibration)


@dataclass(frozen=True)
class Intervals:
    """The length of each pixel's inter-spike interval at each read-out, computed on demand from the spikes.

    Attributes:
        readouts: The read-outs at which intervals are computed.
        spikes: The spikes of `readouts`, plus `INTERVAL_CONTEXT` read-outs on each side where the recording has them.
            At a large stride there may be fewer, but enough to measure every interval.
    """

    readouts: range
    spikes: Spikes

    @property
    def shape(self) -> tuple[int, int]:
        """The (height, width) of a frame in pixels."""
        return self.spikes.shape

    def between(self, first: int, last: int) -> Intervals:
        """Return the intervals from read-out `first` to `last` inclusive, without a copy."""
        return self.at(self.readouts[find_index_slice(self.readouts, first, last)])

    def at(self, readouts: range) -> Intervals:
        """Return the intervals at `readouts` only, which may have any positive step.

        Raises:
            IndexError: `readouts` extends beyond the read-outs of these intervals.
        """
        if readouts[0] not in self.readouts or readouts[-1] not in self.readouts:
            raise IndexError(f"requested intervals at {readouts}, but the declared context covers {self.readouts}")
        return Intervals(readouts, self.spikes.between(readouts[0] - INTERVAL_CONTEXT, readouts[-1] + INTERVAL_CONTEXT))

    def clips(self, centers: range) -> Intervals:
        """Return the read-outs that are covered by the clips centered on `centers`."""
        return self.at(range(centers[0] - CLIP_LENGTH // 2, centers[-1] + CLIP_LENGTH // 2 + 1))

    def crop(self, region: Region) -> Intervals:
        """Return the pixels of `region`."""
        return Intervals(self.readouts, self.spikes.crop(region))

    def padded(self) -> Intervals:
        """Repeat the last row and column until the height and width are multiples of 8, as the networks require."""
        return Intervals(self.readouts, self.spikes.padded())

    def on(self, device: str) -> Intervals:
        """Return these intervals with their spikes on `device`. See `Spikes.on`."""
        return Intervals(self.readouts, self.spikes.on(device))

    def look_up(self, table: np.ndarray) -> np.ndarray:
        """Return `table[interval]`, of shape (read-out, y, x) and the dtype of `table`. It is not calibrated.

        Args:
            table: A 1-D array that is indexed by the interval in read-outs. An interval beyond its end selects the
                last entry, so with 256 entries the result equals `table[self.numpy()]`.
        """
        return packed_bits.compute_intervals(self.spikes.packed, self.positions, table, width=self.spikes.width)

    def numpy(self) -> np.ndarray:
        """Return the uncalibrated intervals in read-outs: uint8 of shape (read-out, y, x), clipped to 1 to 255."""
        return self.look_up(INTERVAL_TABLE)

    def rates(self, device: str) -> Tensor:
        """Return the calibrated rates, 1 / interval, in spikes per read-out.

        The result is float32 of shape (read-out, y, x), on `device`. The intervals are not clipped to 255.
        """
        import torch

        if device == "cpu":
            from spikeline.stages.runtime import openmp

            rates = torch.from_numpy(
                packed_bits.compute_intervals(
                    self.spikes.packed, self.positions, RATE_TABLE, openmp.parallel_for, self.shape[1]
                )
            )
        else:  # Never run on a GPU.
            from spikeline.stages.kernels.torch_intervals import compute_intervals

            with torch.inference_mode():  # selects the Triton kernel in training too
                rates = compute_intervals(self.spikes.on(device).packed, self.positions, to_tensor(RATE_TABLE, device))
            if not torch.is_inference_mode_enabled():
                rates = rates.clone()  # autograd cannot save an inference tensor
        return self.spikes.calibrated(rates[..., : self.spikes.width])

    def stored(self) -> np.ndarray:
        """Return the array that a store holds, which is `numpy()`."""
        return self.numpy()

    @property
    def positions(self) -> range:
        """The indices of `readouts` along the first axis of `spikes.packed`."""
        origin = self.spikes.readouts.start
        return range(self.readouts.start - origin, self.readouts.stop - origin, self.readouts.step)

    @staticmethod
    def join(parts: Sequence[Intervals]) -> Intervals:
        """Concatenate `parts`, which have a step of 1 and are in ascending order."""
        readouts = range(parts[0].readouts.start, parts[-1].readouts.stop)
        return Intervals(readouts, Spikes.join([part.spikes for part in parts]))
