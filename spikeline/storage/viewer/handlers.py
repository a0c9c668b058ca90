"""The endpoints of the viewer's API. Each reads only the chunks that its response needs."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from spikeline.core.series import FLOW
from spikeline.core.tracks import is_track_table
from spikeline.errors import ParameterError
from spikeline.storage.exports import exposure
from spikeline.storage.exports.difference import OutputDifference
from spikeline.storage.exports.images import encode_png
from spikeline.storage.exports.panels import DifferencePanel, Panel, find_backgrounds
from spikeline.storage.exports.tracks import read_track_boxes
from spikeline.storage.store.output_reader import OutputReader, dequantize_values
from spikeline.storage.viewer.catalog import Catalog, escape_name
from spikeline.storage.viewer.descriptions import (
    FrameSource,
    describe_source,
    get_committed_items,
    get_operands,
    get_trace_length,
)


class RequestHandlers:
    """The endpoints for the outputs in `catalog`. The parameters of each method are its query parameters.

    `output`, `baseline` and `background` are labels of outputs. With `baseline`, a request is for `output` minus it.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def list_recordings(self) -> dict[str, Any]:
        """Return the names of the first store and of its recordings."""
        return {"store": escape_name(self._catalog.root.name), "recordings": self._catalog.list_recordings()}

    def list_outputs(self, recording: str) -> list[dict[str, Any]]:
        """Reload and describe the outputs of `recording`.

        The page polls this endpoint, which keeps the others up to date with a run that is still writing.
        """
        entries = self._catalog.reload_entries(recording)
        return [describe_source(entry.reader, entry.backgrounds) for entry in entries.values()]

    def describe_difference(self, recording: str, output: str, baseline: str) -> dict[str, Any]:
        """Describe a difference like an output, or raise `ParameterError` with the reason why there is none."""
        return describe_source(self._get_source(recording, output, baseline))

    def estimate_exposure(
        self, recording: str, output: str | None = None, baseline: str | None = None
    ) -> dict[str, float]:
        """Return the automatic exposure of `recording`, as parameters of `render_frame`."""
        outputs = [entry.reader for entry in self._catalog.get_entries(recording).values()]
        readouts = range(max((each.series.readouts.stop for each in outputs), default=0))
        white_balance = exposure.estimate_white_balance(outputs, readouts)
        estimates = {
            "gain": exposure.estimate_gain(outputs, readouts, white_balance),
            "red_gain": white_balance[0],
            "blue_gain": white_balance[2],
            "max_flow": exposure.estimate_max_flow(outputs, readouts),
        }
        if output and isinstance(source := self._get_source(recording, output, baseline), OutputDifference):
            estimates["max_difference"] = exposure.estimate_max_difference([source], source.series.readouts)
        return estimates

    def render_frame(
        self,
        recording: str,
        output: str,
        readout: int,
        baseline: str | None = None,
        background: str | None = None,
        gain: float = 1,
        gamma: float = 1,
        red_gain: float = 1,
        blue_gain: float = 1,
        max_flow: float = 1,
        max_difference: float = 1,
    ) -> bytes | dict[str, str]:
        """Return the frame at `readout` as PNG, or a `message` if it is empty. The numbers are as in `Exposure`."""
        settings = exposure.Exposure(gain, gamma, max_flow, (red_gain, 1, blue_gain), max_difference)
        source = self._get_source(recording, output, baseline)
        _check_committed(source, readout)
        if isinstance(source, OutputDifference):
            return encode_png(DifferencePanel(source).render_frame(readout, settings))
        is_first_item = readout < source.series.readouts.start + source.series.readouts.step
        if source.series.kind == FLOW and is_first_item and not source.read_codes(readout).any():
            return {"message": "the first image has no flow"}
        candidates = [self._get_reader(recording, background, readout)] if background else []
        image = next(iter(find_backgrounds(source, candidates)), None)
        return encode_png(Panel(source, image).render_frame(readout, settings))

    def read_table_rows(self, recording: str, output: str, readout: int) -> list[Any]:
        """Return the rows in use of the table `output` at `readout`."""
        reader = self._get_reader(recording, output, readout)
        if not reader.series.kind.max_rows:
            raise ParameterError(f"{output} is not a table")
        return _to_json_list(reader.read_table_rows(readout))

    def read_track_boxes(self, recording: str, output: str, readout: int) -> list[dict[str, Any]]:
        """Return the labeled boxes of the tracks `output` at `readout`, in pixels from its first pixel."""
        reader = self._get_reader(recording, output, readout)
        if not is_track_table(reader.series.kind):
            raise ParameterError(f"{output} is not a table of tracks")
        origin = reader.series.region
        return [
            asdict(replace(box, left=box.left - origin.left, top=box.top - origin.top))
            for box in read_track_boxes(reader, readout)
        ]

    def read_trace(
        self, recording: str, output: str, x: int, y: int, start_item: int, baseline: str | None = None
    ) -> dict[str, Any]:
        """Return the read-outs and values of pixel (`x`, `y`) in a block of items from `start_item`, if committed."""
        source = self._get_source(recording, output, baseline)
        series, committed_items = source.series, get_committed_items(source)
        if series.kind.max_rows or not (0 <= x < series.width and 0 <= y < series.height and start_item >= 0):
            raise ParameterError(f"{source.name} has no pixel ({x}, {y}) at item {start_item}")
        items = range(len(series))[start_item : start_item + get_trace_length(series)]
        readouts = [series.readouts[item] for item in items if item in committed_items]
        values, *baseline_values = (_read_pixel(operand, readouts, x, y) for operand in get_operands(source))
        return {"readouts": readouts, "values": _to_json_list(values - sum(baseline_values))}

    def _get_source(self, recording: str, output: str, baseline: str | None) -> FrameSource:
        reader = self._catalog.get_reader(recording, output)
        return OutputDifference(reader, self._catalog.get_reader(recording, baseline)) if baseline else reader

    def _get_reader(self, recording: str, output: str, readout: int) -> OutputReader:
        reader = self._catalog.get_reader(recording, output)
        _check_committed(reader, readout)
        return reader


def _check_committed(source: FrameSource, readout: int) -> None:
    is_aligned = not isinstance(source, OutputDifference) or readout in source.series.readouts
    if not is_aligned or any(readout not in operand.committed_readouts for operand in get_operands(source)):
        raise ParameterError(f"{source.name} has nothing committed at read-out {readout}")


def _read_pixel(reader: OutputReader, readouts: list[int], x: int, y: int) -> np.ndarray:
    codes = np.array([reader.read_codes(readout)[y, x].tolist() for readout in readouts], reader.series.kind.dtype)
    return dequantize_values(reader.series, codes)


def _to_json_list(values: np.ndarray) -> list[Any]:
    """Convert `values` to nested lists, with None for non-finite values, which JSON cannot represent."""
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()
