"""The difference of two outputs, on the read-outs and pixels that both have."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spikeline.core.series import FLOW, IMAGE, SALIENCY
from spikeline.errors import ParameterError
from spikeline.storage.exports.alignment import crop_reader, find_common_readouts, find_common_region
from spikeline.storage.exports.scene import find_scene_region
from spikeline.storage.store.output_reader import OutputReader

SUBTRACTABLE_KIND_NAMES = (IMAGE.name, FLOW.name, SALIENCY.name)


class OutputDifference:
    """The values of `output` minus those of `baseline`.

    Attributes:
        name: The label, as in "other.zarr:image - image".
        operands: The readers of `output` and `baseline`, cropped to the common pixels.
        series: The kind of both, and their common read-outs and pixels.

    Raises:
        ParameterError: The outputs cannot be subtracted. The message has the reason.
    """

    def __init__(self, output: OutputReader, baseline: OutputReader) -> None:
        problem, kind = f"cannot subtract {baseline.name} from {output.name}", output.series.kind
        if kind != baseline.series.kind or kind.name not in SUBTRACTABLE_KIND_NAMES:
            raise ParameterError(
                f"{problem}: a difference needs two gray images, two color images, two flows or two saliency maps"
            )
        if kind == FLOW and output.series.readouts.step != baseline.series.readouts.step:
            raise ParameterError(
                f"{problem}: a flow is the motion over one stride, and the strides are "
                f"{baseline.series.readouts.step} and {output.series.readouts.step}"
            )
        if not (region := find_common_region([output, baseline])):
            raise ParameterError(
                f"{problem}: they have no pixels in common, being "
                f"{_describe_frame(baseline)} and {_describe_frame(output)}"
            )
        self.name = f"{output.name} - {baseline.name}"
        self.operands = crop_reader(output, region), crop_reader(baseline, region)
        self.series = replace(self.operands[0].series, readouts=find_common_readouts(self.operands))

    def read_values(self, readout: int) -> np.ndarray:
        """Return the difference at `readout`, one of `series.readouts`: float32, `series.value_shape`, in its units."""
        values, baseline_values = (operand.read_values(readout) for operand in self.operands)
        return values - baseline_values


def _describe_frame(output: OutputReader) -> str:
    series, region = output.series, find_scene_region(output.series, output.record.recipe)
    size = f"{series.width}x{series.height}"
    return f"{size} of the region {region}" if series.offset or region != series.region else size
