"""Writes a simulated recording and its ground truth."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from spikeline.core.hashing import hash_json
from spikeline.core.range_set import RangeSet
from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE, COLOR_IMAGE, FLOW, IMAGE, SALIENCY, SPIKES, Series
from spikeline.core.units import format_bytes
from spikeline.errors import (
    OutputExistsError,
    ParameterError,
    ResourceError,
    StoreError,
    make_output_exists_error,
)
from spikeline.learning.simulator.builder import SimulationSetup
from spikeline.learning.simulator.camera import Camera
from spikeline.parameters import format_parameter
from spikeline.stages.data.frames import Frames
from spikeline.storage.filesystem.atomic_write import open_atomic
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.capture import get_capture_file
from spikeline.storage.readers.discovery import sanitize_recording_name
from spikeline.storage.store.commit_record import CommitRecord
from spikeline.storage.store.locked_recording import Commit, LockedRecording
from spikeline.storage.store.output import Output
from spikeline.storage.store.source_checksums import READ_BYTES, SourceChecksum
from spikeline.storage.store.store import Store

# By output name, in the order of the fields of `GroundTruth`.
GROUND_TRUTH_KINDS = {"true_image": IMAGE, "true_flow": FLOW, "true_saliency": SALIENCY}
READOUTS_PER_CHUNK = CLIP_STRIDE  # the length of the blocks that `Camera.iter_spikes` yields


@dataclass(frozen=True)
class SimulationDestination:
    """The location of a simulation's outputs.

    Attributes:
        store: Receives the ground truth, and the spikes unless `dat_path` is set.
        recording_name: The recording in `store`.
        dat_path: The `.dat` file that receives the spikes, if any.
    """

    store: Store
    recording_name: str
    dat_path: Path | None

    @staticmethod
    def from_path(out: str, name: str) -> SimulationDestination:
        """Return the destination for `out`.

        Args:
            out: A store, or `NAME.dat`, whose ground truth goes to the recording NAME in `NAME.truth.zarr`.
            name: The recording's name, if `out` is a store.
        """
        location = Location.from_path(out)
        if not location.name.lower().endswith(".dat"):
            return SimulationDestination(Store(location), name, None)
        if not location.local_path:
            raise ParameterError(
                f"{format_parameter('out', str(location))}: a .dat file must be on a local disk; a store can be remote"
            )
        stem = location.local_path.stem
        return SimulationDestination(Store(location.parent / f"{stem}.truth.zarr"), stem, location.local_path)

    def check(self, spikes: Series, *, overwrite: bool) -> None:
        """Raise an error if `spikes` cannot be written here.

        Raises:
            ParameterError: The length, frame size or recording name is invalid.
            OutputExistsError: The destination holds real data, or a simulation and `overwrite` is false.
            ResourceError: The disk is too small.
        """
        if len(spikes) < CLIP_LENGTH:
            raise ParameterError(f"{len(spikes)} read-outs are fewer than the {CLIP_LENGTH} that one image needs")
        if self.recording_name != sanitize_recording_name(self.recording_name):
            raise ParameterError(f"{self.recording_name!r} is not a valid recording name; choose another name")
        if self.dat_path and spikes.height * spikes.width % 8:
            raise ParameterError(f"a {spikes.width}x{spikes.height} frame is not whole bytes, as a .dat file needs")
        self.store.check_writable(repair=False)
        self._check_replaceable(overwrite=overwrite)
        required_bytes, free_bytes = len(spikes) * spikes.item_bytes, self.store.get_free_bytes()
        if free_bytes is not None and required_bytes > free_bytes:
            raise ResourceError(
                f"the spikes need {format_bytes(required_bytes)}, and the disk has {format_bytes(free_bytes)} free"
            )

    def has_dat_file(self) -> bool:
        """Return whether the spikes go to a `.dat` file that exists."""
        return self.dat_path is not None and self.dat_path.exists()

    def _check_replaceable(self, *, overwrite: bool) -> None:
        """Allow only an earlier simulation to be replaced, and only with `overwrite`."""
        directory = self.store.root / self.recording_name
        outputs = (self.store.find_output(self.recording_name, name) for name in (SPIKES.name, *GROUND_TRUTH_KINDS))
        existing = [output for output in outputs if output]
        remedy = f"choose another {format_parameter('out')} or {format_parameter('name')}"
        if get_capture_file(directory).stat():
            raise OutputExistsError(f"{directory} holds the capture of a live source; {remedy}")
        for output in existing:
            if not output.record.is_simulated:
                raise OutputExistsError(f"{output.directory} is not simulated, so it is kept; {remedy}")
        for output in self.store.open_intact_outputs(self.recording_name).values():
            if not existing and "width" in output.record.origin:  # only a camera's file has a layout
                raise OutputExistsError(f"{directory} holds outputs of {output.record.source}; {remedy}")
        spikes_directory = directory / SPIKES.name
        if (spikes_directory / SPIKES.name).stat() and not Output.find(spikes_directory):
            raise OutputExistsError(f"{spikes_directory} holds spikes but no commit record; {remedy}")
        dat_path = self.dat_path if self.has_dat_file() else None
        if dat_path and not (existing and _is_simulated_file(dat_path, existing[0].record)):
            raise OutputExistsError(
                f"{dat_path} exists and has no simulated truth beside it with its checksum, so it is kept; "
                f"choose another {format_parameter('out')}"
            )
        if existing and not overwrite:
            raise make_output_exists_error(dat_path or directory)


def write_simulation(
    setup: SimulationSetup,
    destination: SimulationDestination,
    *,
    rate: float | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[str]:
    """Run a simulation, and write its spikes and ground truth. An error leaves no partial recording.

    Args:
        setup: The result of `build_simulation`.
        destination: Where to write.
        rate: Read-outs per second, to record in the store.
        overwrite: Whether to replace an earlier simulation. A real recording is never replaced.
        progress: Called with the finished and the total number of read-outs.

    Returns:
        The names of the outputs in the store.
    """
    camera, length = setup.camera, setup.readout_count
    height, width = camera.sensor.charge.shape
    spikes = Series(SPIKES, range(length), height, width)
    destination.check(spikes, overwrite=overwrite)
    image_readouts = spikes.clips().readouts
    records = _build_records(setup, spikes, rate, include_spikes=not destination.dat_path)
    directory = destination.store.root / destination.recording_name
    outputs = {name: Output(directory / name, record) for name, record in records.items()}
    with ExitStack() as stack:
        recording = stack.enter_context(_replace_outputs(destination, outputs))
        dat_file = stack.enter_context(_create_dat_file(destination.dat_path)) if destination.dat_path else None
        crc32 = 0
        for block in camera.iter_spikes(length):
            start = block.readouts.start
            if dat_file:  # a camera's layout: rows bottom-up, without padding at row ends
                data = np.packbits(block.numpy()[:, ::-1], bitorder="little").data
                dat_file.write(data)
                crc32 = zlib.crc32(data, crc32)
            else:
                outputs[SPIKES.name].array.write(start, block.packed)
            if start in image_readouts:
                _write_ground_truth(camera, range(start, start + 1), image_readouts.index(start), outputs)
            progress(block.readouts.stop, length)
        if dat_file:
            # Commit the checksum before the file is renamed into place, so that a killed simulation can be repeated.
            checksums = [SourceChecksum(0, length, crc32)]
            recording.commit(Commit(output, RangeSet(), source_checksums=checksums) for output in outputs.values())
    return list(outputs)


def _build_records(
    setup: SimulationSetup, spikes: Series, rate: float | None, *, include_spikes: bool
) -> dict[str, CommitRecord]:
    """Return an empty commit record for each kind of ground truth that the scene has, and optionally the spikes."""
    sensor, images = setup.camera.sensor, spikes.clips()
    ground_truth = setup.camera.render_ground_truth(images.readouts[:1])
    series_by_name = {
        name: replace(images, kind=COLOR_IMAGE if kind is IMAGE and "bayer" in setup.settings else kind)
        for (name, kind), values in zip(GROUND_TRUTH_KINDS.items(), ground_truth, strict=True)
        if values is not None
    }
    if include_spikes:
        series_by_name[SPIKES.name] = spikes
    source_id = hash_json(setup.settings)
    # `CommitRecord.source_content`, `.simulated_gain` and `.is_simulated` read these keys.
    recipe: dict[str, Any] = {"source.content": source_id, "gain": sensor.gain, "simulation": setup.settings}
    return {
        name: CommitRecord(
            series=series,
            rate=rate,
            items_per_chunk=READOUTS_PER_CHUNK if series is spikes else 1,
            fingerprint=hash_json([name, recipe]),
            recipe=recipe,
            source="simulated",
            graph={},
            task_readout_count=CLIP_STRIDE,
            device=sensor.charge.device.type,
            source_id=source_id,
        )
        for name, series in series_by_name.items()
    }


def _is_simulated_file(path: Path, record: CommitRecord) -> bool:
    """Return whether `path` holds exactly the frames whose checksum is in `record`."""
    if not record.source_checksums or not path.is_file():
        return False
    checksum, crc32 = record.source_checksums[0], 0
    if path.stat().st_size != checksum.stop * record.series.width * record.series.height // 8:
        return False
    with path.open("rb") as file:
        while data := file.read(READ_BYTES):
            crc32 = zlib.crc32(data, crc32)
    return crc32 == checksum.crc32


def _write_ground_truth(camera: Camera, readouts: range, item_index: int, outputs: dict[str, Output]) -> None:
    for (name, kind), values in zip(GROUND_TRUTH_KINDS.items(), camera.render_ground_truth(readouts), strict=True):
        if values is not None:
            # As in the output of the `flow` stage, the first flow is zero, because it has no previous image.
            values = values.permute(0, 2, 3, 1) * (item_index > 0) if kind is FLOW else values
            outputs[name].array.write(
                item_index, np.ascontiguousarray(Frames.quantise(readouts, values, kind).stored())
            )


@contextmanager
def _replace_outputs(destination: SimulationDestination, outputs: dict[str, Output]) -> Iterator[LockedRecording]:
    """Lock the recording and replace any earlier simulation. Commit `outputs` on success, and remove them on error."""
    store, recording_name = destination.store, destination.recording_name
    store.create()
    with closing(LockedRecording(store, recording_name, lambda message: None)) as recording:
        try:
            if destination.dat_path:  # first, because without its ground truth it would look like a real recording
                Location.from_path(destination.dat_path).remove()
            # An earlier scene may have had kinds of ground truth that this one lacks.
            obsolete = [store.find_output(recording_name, name) for name in GROUND_TRUTH_KINDS if name not in outputs]
            recording.remove_outputs(filter(None, obsolete))
            recording.prepare_outputs(outputs.values())
            yield recording
            recording.commit(
                Commit(output, output.record.missing_items, source_checksums=output.record.source_checksums)
                for output in outputs.values()
            )
        except BaseException:
            if not destination.has_dat_file():  # a finished file needs the records that hold its checksum
                recording.remove_outputs(outputs.values())
            raise


@contextmanager
def _create_dat_file(path: Path) -> Iterator[BinaryIO]:
    try:
        with open_atomic(path) as file:
            yield file
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None
