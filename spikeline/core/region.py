"""A rectangle of pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from spikeline.errors import ParameterError


@dataclass(frozen=True)
class Region:
    """A rectangle in the upright image. `left` and `top` are its first column and row."""

    left: int
    top: int
    width: int
    height: int

    def __str__(self) -> str:
        return ",".join(map(str, astuple(self)))

    @staticmethod
    def parse(text: str | Sequence[int]) -> Region:
        """Return the region for `text` such as "100,50,200,100", or for a sequence of four integers."""
        fields = [field.strip() for field in text.split(",")] if isinstance(text, str) else text
        try:
            numbers = [int(str(field)) for field in fields]
        except (TypeError, ValueError):
            numbers = []
        if len(numbers) != 4 or min(numbers[:2]) < 0 or min(numbers[2:]) < 1:
            raise ParameterError(
                f"the crop {text!r} is not LEFT,TOP,WIDTH,HEIGHT in pixels, with a positive size, like 100,50,200,100"
            )
        return Region(*numbers)

    @property
    def right(self) -> int:
        """The column after the last."""
        return self.left + self.width

    @property
    def bottom(self) -> int:
        """The row after the last."""
        return self.top + self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """The index of the region in an array of shape (y, x, ...)."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def relative_to(self, outer: Region) -> Region:
        """Return this region in the coordinates of `outer`, whose first pixel is (0, 0)."""
        return Region(self.left - outer.left, self.top - outer.top, self.width, self.height)
