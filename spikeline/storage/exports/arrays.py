"""Writes values in their own units, as .npy, .flo or CSV."""

from __future__ import annotations

import csv
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from spikeline.core.tracks import is_track_table, update_speeds
from spikeline.storage.exports.difference import OutputDifference
from spikeline.storage.store.output_reader import OutputReader, get_value_dtype

FLO_MAGIC = 202021.25


def write_npy(
    path: Path, output: OutputReader | OutputDifference, readouts: Iterable[int], item_count: int, rate: float | None
) -> None:
    """Stream the items of `output` at `readouts`, of which there are `item_count`, to the .npy file `path`.

    The speeds of tracks are computed for `rate`, in Hz.
    """
    series = output.series
    header = {"descr": get_value_dtype(series).str, "fortran_order": False, "shape": (item_count, *series.value_shape)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for readout in readouts:
            file.write(np.ascontiguousarray(update_speeds(series.kind, output.read_values(readout), rate)).data)


def write_flo(path: Path, flow: np.ndarray) -> None:
    """Write `flow`, of shape (height, width, 2) in pixels, to the Middlebury file `path`."""
    with path.open("wb") as file:
        file.write(struct.pack("<fii", FLO_MAGIC, flow.shape[1], flow.shape[0]))
        file.write(flow.astype("<f4", copy=False).data)


def write_csv(path: Path, output: OutputReader, readouts: Iterable[int], rate: float | None) -> None:
    """Write the rows in use of the table `output` at `readouts` to `path`. A `rate` in Hz adds the column `time`."""
    kind = output.series.kind
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["readout", *(["time"] if rate else []), *kind.components])
        for readout in readouts:
            time_columns = [readout, readout / rate] if rate else [readout]
            for row in output.read_table_rows(readout, rate).tolist():
                writer.writerow(time_columns + ([int(row[0]), *row[1:]] if is_track_table(kind) else row))
