"""`Frames`, the value of an edge that carries images, flow, saliency or a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from spikeline.core.arrays import to_numpy
from spikeline.core.region import Region
from spikeline.core.series import Kind, find_index_slice

if TYPE_CHECKING:
    from torch import Tensor


def to_tensor(values: np.ndarray | Tensor, device: str) -> Tensor:
    """Return `values` as a tensor on `device`. An array is copied, because one from another process is read-only."""
    import torch

    if not isinstance(values, np.ndarray):
        return values.to(device)
    if torch.device(device).type != "cuda":
        return torch.from_numpy(values.copy()).to(device)
    # From pinned memory, the copy does not wait for the GPU's earlier work. Never run on a GPU.
    pinned = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=True)
    pinned.numpy()[...] = values
    return pinned.to(device, non_blocking=True)


@dataclass(frozen=True)
class Frames:
    """Consecutive items of an image, flow, saliency or table series.

    The items are held in the stored dtype, so a stage receives the same values whether its input was just computed or
    was read from a store.

    Attributes:
        readouts: The read-out of each item.
        codes: The items in `kind.dtype`, of shape (read-out, y, x), (read-out, y, x, component) or
            (read-out, row, column). A tensor stays on its device.
        kind: The type of the items.
    """

    readouts: range
    codes: np.ndarray | Tensor
    kind: Kind

    @staticmethod
    def quantise(readouts: range, values: np.ndarray | Tensor, kind: Kind) -> Frames:
        """Convert floating-point values to the stored dtype.

        Args:
            readouts: The read-out of each item.
            values: The items, with the read-out as the first axis. Images and saliency are clamped to 0 to 1.
            kind: The type of the items.

        Raises:
            FloatingPointError: A value is NaN or infinite, or overflows the stored dtype.
        """
        scale = kind.full_scale
        codes: np.ndarray | Tensor
        if isinstance(values, np.ndarray):
            with np.errstate(over="ignore", invalid="ignore"):
                values = values.astype(np.float32 if scale else kind.dtype, copy=False)
                is_finite = bool(np.isfinite(values).all())
                codes = (values.clip(0, 1) * scale).round().astype(kind.dtype) if scale else values
        else:
            import torch

            dtype = getattr(torch, kind.dtype)
            values = values.detach().to(torch.float32 if scale else dtype)
            is_finite = bool(values.isfinite().all())
            codes = values.clamp(0, 1).mul_(scale).round_().to(dtype) if scale else values
        if not is_finite:
            raise FloatingPointError(f"the {kind.name} holds NaN or infinity")
        return Frames(readouts, codes, kind)

    @property
    def shape(self) -> tuple[int, int]:
        """The (height, width) of a frame in pixels."""
        return self.codes.shape[1], self.codes.shape[2]

    def between(self, first: int, last: int) -> Frames:
        """Return the items from read-out `first` to `last` inclusive, without a copy."""
        indices = find_index_slice(self.readouts, first, last)
        return Frames(self.readouts[indices], self.codes[indices], self.kind)

    def crop(self, region: Region) -> Frames:
        """Return the pixels of `region`. A table has no pixels, and is returned whole."""
        if self.kind.max_rows:
            return self
        codes = self.codes[:, region.top : region.bottom, region.left : region.right]
        return Frames(self.readouts, codes.copy() if isinstance(codes, np.ndarray) else codes.contiguous(), self.kind)

    def numpy(self) -> np.ndarray:
        """Return the values as a new array.

        Returns:
            - Images and saliency: float32 of shape (read-out, y, x), from 0 to 1.
            - Flow: float32 of shape (read-out, y, x, 2), the x and y displacement in pixels.
            - A table: float64 of shape (read-out, row, column), with NaN in unused rows.
        """
        return self.stored().astype(np.promote_types(self.kind.dtype, np.float32)) / (self.kind.full_scale or 1)

    def tensor(self, device: str) -> Tensor:
        """Return the values of `numpy` as a float32 tensor on `device`."""
        return to_tensor(self.codes, device).float() / (self.kind.full_scale or 1)

    def planes(self, device: str) -> Tensor:
        """Return the values as a network's input: float32 of shape (read-out, channel, y, x), on `device`.

        The last row and column are repeated until the height and width are multiples of 8.
        """
        import torch.nn.functional as F

        values = self.tensor(device)
        values = values.movedim(3, 1) if self.kind.components else values[:, None]
        return F.pad(values, (0, -self.shape[1] % 8, 0, -self.shape[0] % 8), "replicate").contiguous()

    def stored(self) -> np.ndarray:
        """Return `codes` as the array that a store holds."""
        return to_numpy(self.codes)

    @staticmethod
    def join(parts: Sequence[Frames]) -> Frames:
        """Concatenate `parts`, which are adjacent and in ascending order."""
        first, last = parts[0].readouts, parts[-1].readouts
        codes = np.concatenate([part.stored() for part in parts])
        return Frames(range(first.start, last[-1] + 1, first.step), codes, parts[0].kind)
