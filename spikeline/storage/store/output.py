"""One output of one recording: a Zarr group whose attributes hold the commit record."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from spikeline.core.range_set import RangeSet
from spikeline.core.series import KINDS
from spikeline.errors import StoreError
from spikeline.storage.filesystem.atomic_write import PARTIAL_SUFFIX
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store import zarr_metadata
from spikeline.storage.store.chunked_array import ChunkedArray
from spikeline.storage.store.codecs import write_with_checksum
from spikeline.storage.store.commit_record import CommitRecord, read_record
from spikeline.storage.store.residuals import FileEnds
from spikeline.storage.store.source_checksums import SourceChecksum

ARRAY_NAMES = {"readout", "time", "table", *KINDS}
PIXEL_AXES = ("y", "x")  # the coordinates of a crop
RESERVED_NAMES = {"zarr.json", *ARRAY_NAMES, *PIXEL_AXES}  # what spikeline creates in an output's directory
TRUTH_PREFIX = "true_"  # of the outputs that hold a simulation's ground truth


def is_replaced(array: ChunkedArray) -> bool:
    """Return whether the output that `array` was opened from has since been replaced, removed or merged anew."""
    record = read_record(array.directory.parent)
    return not record or (record.output_id, record.parts_per_shard) != (array.output_id, array.parts_per_shard)


def find_superseded_outputs(outputs: Iterable[Output]) -> set[str]:
    """Return the names of the `outputs` of one recording whose source differs from that of the newest output."""
    records = {output.directory.name: output.record for output in outputs}
    newest = max(
        (record for record in records.values() if record.committed_items),
        key=lambda record: (record.created, record.origin.get("modified", "")),  # format 1 has no time of creation
        default=None,
    )
    return {name for name, record in records.items() if newest and record.source_id != newest.source_id}


@dataclass
class Output:
    """An output's directory and commit record. Only the holder of the recording's lock may call methods that write.

    Attributes:
        directory: The directory of the Zarr group.
        record: The commit record.
        new_file_ends: If set, `prepare_directory` stores them.
    """

    directory: Location
    record: CommitRecord
    new_file_ends: FileEnds | None = field(default=None, repr=False, compare=False)
    _user_attributes: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @staticmethod
    def find(directory: Location) -> Output | None:
        """Return the output in `directory`, or None if there is none."""
        record = read_record(directory)
        return Output(directory, record) if record else None

    @property
    def array(self) -> ChunkedArray:
        record = self.record
        return ChunkedArray(
            self.directory / record.series.kind.name,
            record.series,
            record.items_per_chunk,
            record.chunks_per_part,
            record.output_id,
            record.has_spike_codecs,
            record.has_residuals,
            record.parts_per_shard,
            record.merged_items,
            record.extension_starts,
        )

    @property
    def ends_file(self) -> Location:
        """The file with the `FileEnds`. Its name has the size of the camera's file, which an extension changes."""
        return self.array.directory / f"ends.{self.record.origin.get('bytes')}"

    def check_finished(self) -> None:
        """Raise `StoreError` unless all items are committed."""
        if not self.record.is_finished:
            raise StoreError(f"{self.directory} is unfinished; repeat the command that wrote it")

    def prepare_directory(self, *, repair: bool = False) -> None:
        """Make the directory agree with the record, and remove what a killed or replaced run left in it.

        Coordinates that the stored record vouches for are written again only with `repair`.
        """
        record, stored = self.record, None
        self._user_attributes = zarr_metadata.read_attributes(self.directory / "zarr.json")
        if record.committed_items:
            self._remove_partial_files(self.array.directory)
            with suppress(StoreError):
                stored = Output.find(self.directory)
        else:
            self._write_record()  # first, so that a crash cannot leave an old record over new data
            self._remove_arrays()
        self._remove_partial_files(self.directory)
        self.write_array_metadata()
        if self.new_file_ends:
            self.new_file_ends.write(self.ends_file)
        if record.committed_items:
            if repair or not stored or _get_coordinate_format(stored.record) != _get_coordinate_format(record):
                self._write_coordinates(record.committed_items)
            self._write_record()  # last, so that an interrupted change of rate or length is repeated
        if stored and stored.record.has_residuals and stored.ends_file != self.ends_file:
            stored.ends_file.remove()

    def write_array_metadata(self) -> None:
        """Write the documents of the data array and its coordinates, which only other Zarr readers use."""
        for name, document in zarr_metadata.build_array_metadata(self.record).items():
            zarr_metadata.write_document(self.directory / name / "zarr.json", document)

    def commit(
        self,
        items: RangeSet,
        resolved_params: dict[str, dict[str, Any]],
        source_checksums: Iterable[SourceChecksum] = (),
        merged_items: RangeSet | None = None,
    ) -> None:
        """Publish items by rewriting the commit record.

        Args:
            items: The indices of the items. Their chunks must be durable already.
            resolved_params: By stage, the parameters that were chosen from the hardware. Recorded ones take precedence.
            source_checksums: The checksums that replace those in the record.
            merged_items: If given, they replace those in the record.
        """
        record = self.record
        self._write_coordinates(items, record.committed_items)
        self.record = replace(
            record,
            committed_items=record.committed_items | items,
            resolved_params=resolved_params | record.resolved_params,
            source_checksums=tuple(source_checksums),
            merged_items=record.merged_items if merged_items is None else merged_items,
        )
        self._write_record()

    def remove(self) -> None:
        """Remove the record and the arrays. Files that a user has put in the directory stay."""
        self._remove_arrays()
        (self.directory / "zarr.json").remove()
        if not self.directory.list_directory():
            self.directory.remove()

    def iterate_coordinate_chunks(
        self, items: RangeSet, written_items: RangeSet | None = None
    ) -> Iterator[tuple[Location, np.ndarray]]:
        """Yield the file and values of each coordinate chunk with any of `items`, but none of `written_items`."""
        readouts, rate = self.record.series.readouts, self.record.rate
        if items and not written_items:
            for name, pixels in zarr_metadata.get_stored_pixel_coordinates(self.record.series).items():
                yield self.directory / name / "c.0", np.array(pixels, np.int64)
        chunk_length = self.record.coordinate_chunk_length
        for index in items.get_chunk_indices(chunk_length) - (written_items or RangeSet()).get_chunk_indices(
            chunk_length
        ):
            values = readouts.start + readouts.step * np.arange(
                index * chunk_length, (index + 1) * chunk_length, dtype=np.int64
            )
            yield self.directory / "readout" / f"c.{index}", values
            if rate:
                yield self.directory / "time" / f"c.{index}", values / rate

    def _write_coordinates(self, items: RangeSet, written_items: RangeSet | None = None) -> None:
        for file, values in self.iterate_coordinate_chunks(items, written_items):
            write_with_checksum(file, values, compress=True)

    def _write_record(self) -> None:
        user_attributes = {key: value for key, value in self._user_attributes.items() if key != "ome"}
        (self.directory / "zarr.json").write(
            zarr_metadata.encode_metadata(zarr_metadata.build_output_metadata(self.record, user_attributes))
        )

    def _remove_arrays(self) -> None:
        for entry in self.directory.list_directory():
            if entry.is_directory and (entry.name in ARRAY_NAMES or self._is_pixel_coordinate(entry.name)):
                (self.directory / entry.name).remove()

    def _is_pixel_coordinate(self, name: str) -> bool:
        """In an output without a crop, an array named `x` or `y` belongs to the user."""
        attributes = zarr_metadata.read_attributes(self.directory / name / "zarr.json") if name in PIXEL_AXES else {}
        return attributes.items() >= zarr_metadata.PIXEL_COORDINATE_ATTRIBUTES.items()

    @staticmethod
    def _remove_partial_files(directory: Location) -> None:
        if directory.local_path:  # an object store has no partial files, and listing its chunks would be slow
            for path in directory.local_path.glob(f"*{PARTIAL_SUFFIX}"):  # unlike a listing, it reads only names
                (directory / path.name).remove()


def _get_coordinate_format(record: CommitRecord) -> tuple[float | None, int]:
    return record.rate, record.coordinate_chunk_length
