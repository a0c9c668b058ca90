"""Finds recordings with ground truth: simulated stores, and directories in the REDS or SVS layout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from spikeline.core.series import CLIP_LENGTH, IMAGE, KINDS, SALIENCY, SPIKES, Kind
from spikeline.errors import InputError, ParameterError
from spikeline.learning.datasets.benchmark_layouts import (
    find_reds_pairs,
    find_reds_splits,
    find_svs_sequences,
    get_key_readout,
    get_stem,
)
from spikeline.learning.datasets.images import binarize_mask, decode_grayscale
from spikeline.learning.simulator.sensor import DEFAULT_GAIN
from spikeline.learning.simulator.writer import GROUND_TRUTH_KINDS
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.discovery import RecordingSource, find_sources
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording
from spikeline.storage.store.output import Output
from spikeline.storage.store.output_reader import OutputReader
from spikeline.storage.store.store import Store


@dataclass(frozen=True)
class EvaluationCase:
    """A recording and its ground truth.

    Attributes:
        name: The recording's name in a store.
        spikes_location: The recording's file or stored spikes.
        reader_options: How to read `spikes_location`.
        content_hash: The `CommitRecord.source_content` of a run on these spikes, or None if they no longer exist.
        key_readouts: The read-outs that have ground truth.
        ground_truth_readers: By kind, a function from a key read-out to its ground truth. Images and masks are (y, x)
            from 0 to 1, and flows are (y, x, component) in pixels. With `bayer`, `IMAGE` gives (y, x, component).
        gain: The firing rate of white, in spikes per read-out.
        bayer: The Bayer pattern of a simulated color recording.
    """

    name: str
    spikes_location: Location
    reader_options: ReaderOptions
    content_hash: str | None
    key_readouts: range
    ground_truth_readers: dict[Kind, Callable[[int], np.ndarray]]
    gain: float
    bayer: str | None = None

    def get_start_readout(self, stride: int) -> int:
        """Return the read-out at which a run with `stride` must start to have an image at the first key read-out."""
        return (self.key_readouts.start - CLIP_LENGTH // 2) % stride


@dataclass(frozen=True)
class EvaluationSet:
    """The cases of one dataset. `protocol` describes, for the report, which items are scored."""

    protocol: str
    cases: list[EvaluationCase]


def find_ground_truth(location: Location, gain: float | None = None) -> EvaluationSet:
    """Return the recordings with ground truth at `location`.

    Args:
        location: A simulated store or `.dat` file, or a directory in the REDS or SVS layout.
        gain: The firing rate of white for a directory, by default that of REDS. A simulation records its own.

    Raises:
        InputError: `location` does not exist or holds no ground truth.
        ParameterError: `gain` is given for a simulation.
    """
    if location.name.lower().endswith(".dat"):
        location = location.parent / f"{get_stem(location)}.truth.zarr"
    if not location.stat():
        raise InputError(f"the ground truth {location} does not exist")
    if Store(location).exists():
        if gain is not None:
            raise ParameterError(f"{location} records its own gain; omit {format_parameter('gain')}")
        if not (cases := find_simulated_cases(Store(location))):
            raise InputError(
                f"{location} holds no truth ({', '.join(GROUND_TRUTH_KINDS)}); `spikeline simulate` writes it"
            )
        return EvaluationSet(f"{location}, simulated: every image that has a truth", cases)
    if splits := find_reds_splits(location):
        location = splits[1]
    if pairs := [pair for sequence in find_svs_sequences(location) for pair in sequence]:
        kind, protocol = SALIENCY, "in the SVS layout: one map a recording, at its middle read-out"
    elif pairs := find_reds_pairs(location):
        kind, protocol = IMAGE, "in the REDS layout: one image a recording, at its key read-out"
    else:
        raise InputError(
            f"{location} holds no truth; give a simulated store, or a directory with input/ and gt/, "
            "with NAME.dat beside NAME.png, or with sequences of spike_numpy/ and label/"
        )
    sources = find_sources([file.url for file, _ in pairs], join=False)
    cases = [
        _build_benchmark_case(source, image_file, kind, gain or DEFAULT_GAIN)
        for source, (_, image_file) in zip(sources, pairs, strict=True)
    ]
    return EvaluationSet(f"{location}, {protocol}", cases)


def find_simulated_cases(store: Store) -> list[EvaluationCase]:
    """Return a case for each recording in `store` that has ground truth."""
    cases = []
    for name in store.list_recordings():
        if outputs := [
            output for output_name in GROUND_TRUTH_KINDS if (output := store.find_output(name, output_name))
        ]:
            cases.append(_build_simulated_case(store, name, outputs))
    return cases


def _build_benchmark_case(source: RecordingSource, image_file: Location, kind: Kind, gain: float) -> EvaluationCase:
    def read_ground_truth(readout: int) -> np.ndarray:
        gray = decode_grayscale(image_file.read(), image_file)
        return binarize_mask(gray) if kind == SALIENCY else gray

    height, width = read_ground_truth(0).shape
    reader_options = ReaderOptions(size=(width, height))
    recording = open_recording(source, reader_options)
    readout_count = len(recording.readouts)
    key_readout = get_key_readout(source.location, readout_count)
    if not CLIP_LENGTH // 2 <= key_readout < readout_count - CLIP_LENGTH // 2:
        raise InputError(
            f"{source.location} has {readout_count} read-outs, and no whole clip around its key, {key_readout}"
        )
    content_hash = recording.identity["content"]
    return EvaluationCase(
        source.name,
        source.location,
        reader_options,
        content_hash,
        range(key_readout, key_readout + 1),
        {kind: read_ground_truth},
        gain,
    )


def _build_simulated_case(store: Store, name: str, outputs: list[Output]) -> EvaluationCase:
    def read_ground_truth(output: Output, readout: int) -> np.ndarray:
        return OutputReader(output).read_values(readout) / (gain if output.record.series.kind.name == IMAGE.name else 1)

    for output in outputs:
        output.check_finished()
    series, gain = outputs[0].record.series, outputs[0].record.simulated_gain
    spikes_location = (
        store.root / name / SPIKES.name if store.find_output(name, SPIKES.name) else store.root.parent / f"{name}.dat"
    )
    # Skip layout detection: the simulator's layout is known, and detection fails on a dark or blank scene.
    reader_options = ReaderOptions(size=(series.width, series.height), insist=True)
    content_hash = (
        open_recording(RecordingSource(name, spikes_location), reader_options).identity["content"]
        if spikes_location.stat()
        else None
    )
    readers = {KINDS[output.record.series.kind.name]: partial(read_ground_truth, output) for output in outputs}
    bayer = outputs[0].record.recipe["simulation"].get("bayer")
    return EvaluationCase(
        name, spikes_location, reader_options, content_hash, series.readouts, dict(readers), gain, bayer
    )
