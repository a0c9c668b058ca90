"""Aligns outputs that are compared: finds the read-outs and the pixels that all of them have."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from spikeline.core.region import Region
from spikeline.core.series import find_index_slice
from spikeline.errors import ParameterError
from spikeline.parameters import format_parameter
from spikeline.storage.exports.scene import find_scene_region
from spikeline.storage.store.output_reader import OutputReader


class CroppedReader(OutputReader):
    """Reads only `region` of the frames of `reader`. `region` is in the sensor's frame."""

    def __init__(self, reader: OutputReader, region: Region) -> None:
        self.name, self.record, self.series = reader.name, reader.record, reader.series.crop(region)
        self._reader, self._slices = reader, region.relative_to(reader.series.region).slices

    def read_codes(self, readout: int) -> np.ndarray:
        codes = self._reader.read_codes(readout)
        return codes if self.series.kind.max_rows else codes[self._slices]


def crop_reader(reader: OutputReader, region: Region) -> OutputReader:
    """Return a reader of `region`, which is in the sensor's frame and inside the region of `reader`."""
    return reader if region == reader.series.region else CroppedReader(reader, region)


def find_common_readouts(outputs: Sequence[OutputReader]) -> range:
    """Return the read-outs at which all `outputs` have an item.

    Raises:
        ParameterError: There is none, or the outputs have different rates, so that a read-out is not one time.
    """
    if len(names_by_rate := {output.record.rate: output.name for output in outputs if output.record.rate}) > 1:
        rates = " and ".join(f"{name} {rate:g}" for rate, name in names_by_rate.items())
        raise ParameterError(f"the outputs have different numbers of read-outs per second: {rates}")
    clocks = [output.series.readouts for output in outputs]
    coarsest, stride = max(clocks, key=lambda clock: clock.step), math.lcm(*(clock.step for clock in clocks))
    first, last = max(clock.start for clock in clocks), min(clock.stop for clock in clocks) - 1
    for readout in coarsest[find_index_slice(coarsest, first, last)][: stride // coarsest.step]:
        if all(readout in clock for clock in clocks):
            return range(readout, last + 1, stride)
    descriptions = "; ".join(f"{output.name} is at {format_readouts(output.series.readouts)}" for output in outputs)
    raise ParameterError(
        f"the outputs have no read-out in common: {descriptions}; run them with the same {format_parameter('start')}"
    )


def find_common_region(outputs: Sequence[OutputReader]) -> Region | None:
    """Return the sensor's pixels that all `outputs` have, or None if they have none or differ in pixel size."""
    regions = [output.series.region for output in outputs]
    scene_regions = [find_scene_region(output.series, output.record.recipe) for output in outputs]
    if regions != scene_regions:  # after a stage that bins or crops, `series.region` is not in the sensor's frame
        return regions[0] if len({*zip(regions, scene_regions, strict=True)}) == 1 else None
    left, top = max(region.left for region in regions), max(region.top for region in regions)
    right, bottom = min(region.right for region in regions), min(region.bottom for region in regions)
    whole_frames = {output.series.region for output in outputs if not output.series.offset}
    if len(whole_frames) > 1 or right <= left or bottom <= top:
        return None
    return Region(left, top, right - left, bottom - top)


def is_on_grid(readouts: range, grid: range) -> bool:
    """Return whether all `readouts` are on `grid`, extended in both directions."""
    return all((readout - grid.start) % grid.step == 0 for readout in readouts[:2])


def format_readouts(readouts: range) -> str:
    """Format `readouts`, as in "20 to 240, every 20"."""
    if len(readouts) > 1:
        return f"{readouts[0]} to {readouts[-1]}, every {readouts.step}"
    return str(readouts[0]) if readouts else "no read-out"
