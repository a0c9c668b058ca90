"""The commit record: what an output is, how it was computed, and which part is written. Readers trust only it.

The JSON keys in this module are part of the store's format (docs/format.md). They do not follow renamed attributes.
"""

from __future__ import annotations

import json
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from spikeline.core.hashing import hash_json
from spikeline.core.range_set import RangeSet
from spikeline.core.series import COLOR_IMAGE, KINDS, Series, table
from spikeline.errors import CorruptStoreError, StoreError
from spikeline.storage.filesystem.location import Location, PathNotFoundError
from spikeline.storage.store.source_checksums import SourceChecksum
from spikeline.storage.store.spike_codec import SPIKE_CODECS

FORMAT_VERSION = 2
COORDINATE_CHUNK_LENGTH = 65536
OFFSET_EXTENSION = "origin"  # the column and row of the first pixel of a crop
COMPONENTS_EXTENSION = "components"  # the names along the last axis of an RGB image
CODECS_EXTENSION, MERGING_EXTENSION, RESIDUALS_EXTENSION = "codecs", "merging", "residuals"
GROWING_KEY = "growing"  # in the identity of a recording that is being followed


class ForeignNodeError(StoreError):
    """A Zarr group or array has well-formed metadata without a commit record, as a user's own group does."""


class NewerFormatError(StoreError):
    """A store or an output was written by a later release, with features that this one lacks."""


def extract_origin(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the facts in `recipe` that identify the camera's file and its layout, without the selected read-outs."""
    origin = {key.removeprefix("source."): value for key, value in recipe.items() if key.startswith("source.")}
    if "ingested" in origin:  # the other facts describe the stored spikes
        return {"content": origin["content"]}
    return {key: value for key, value in origin.items() if key not in ("start", "stop")}


def is_plain_decoding(recipe: dict[str, Any]) -> bool:
    """Return whether `recipe` has only the stage `decode`, without a sensor profile or a crop."""
    entries = {key.partition(".")[2]: value for key, value in recipe.items() if not key.startswith("source.")}
    stage_count = sum(key.endswith(".(code)") for key in recipe)
    return stage_count == 1 and entries.keys() == {"(code)", "(version)"} and entries["(code)"] == "Decode"


def check_format_version(version: int, location: Location) -> None:
    """Raise `StoreError` if the format `version` of `location` is newer than this release reads."""
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{location} has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade spikeline"
        )


@dataclass(frozen=True)
class CommitRecord:
    """The commit record of one output.

    Attributes:
        series: The kind, read-outs and frame size.
        rate: Read-outs per second, if known.
        items_per_chunk: The number of items in a Zarr chunk.
        fingerprint: The hash of everything that determines the values.
        recipe: What the fingerprint covers, as "STAGE.PARAMETER" keys, to tell the user what differs.
        source: The path or URL of the recording, without credentials.
        graph: The graph that was run.
        task_readout_count: The number of read-outs in a task. A resumed run reuses it, with `device` and
            `resolved_params`, so that its rounding is identical.
        device: "cpu" or "cuda".
        resolved_params: By stage, the parameters that were chosen from the hardware.
        committed_items: The indices of the items that are durable.
        chunks_per_part: The number of chunks in the file that a task writes, or None for an output of format 1.
        output_id: A random identifier, which changes whenever the output is replaced.
        created: When the output was created, in ISO 8601; empty for format 1.
        source_id: Identifies the recorded data. Outputs with different values are never combined.
        origin: The identity and the layout of the camera's file. An output of ingested spikes inherits it from them.
        source_checksums: The checksums of the raw frames that were read from that file. They are inherited likewise.
        checkpoint_keys: By stateful stage, the key of the checkpoints from which a longer output can continue.
        prefix_fingerprints: The fingerprints of earlier, shorter versions, whose items are all unchanged.
        has_spike_codecs: Whether the chunks are spikes that are compressed along time.
        has_residuals: Whether the output also holds the bytes of the camera's file that are not spikes.
        parts_per_shard: The number of tasks' files that are merged into a shard. If it is 1, each is a shard.
        merged_items: The committed items whose parts have been merged.
        extension_starts: For each extension since merging began, the index of the first item that it did not keep.
    """

    series: Series
    rate: float | None
    items_per_chunk: int
    fingerprint: str
    recipe: dict[str, Any]
    source: str
    graph: dict[str, Any]
    task_readout_count: int
    device: str
    resolved_params: dict[str, dict[str, Any]] = field(default_factory=dict)
    committed_items: RangeSet = field(default_factory=RangeSet)
    chunks_per_part: int | None = 1
    output_id: str = field(default_factory=lambda: secrets.token_hex(16))
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="microseconds"))
    source_id: str = ""
    origin: dict[str, Any] = field(default_factory=dict)
    source_checksums: tuple[SourceChecksum, ...] = ()
    checkpoint_keys: dict[str, str] = field(default_factory=dict)
    prefix_fingerprints: tuple[str, ...] = ()
    has_spike_codecs: bool = False
    has_residuals: bool = False
    parts_per_shard: int = 1
    merged_items: RangeSet = field(default_factory=RangeSet)
    extension_starts: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        # An item that an extension or a repair withdraws is written to a part again.
        object.__setattr__(self, "merged_items", self.merged_items & self.committed_items)

    @property
    def items_per_part(self) -> int:
        return self.items_per_chunk * (self.chunks_per_part or 1)

    @property
    def missing_items(self) -> RangeSet:
        """The indices of the items that are not committed."""
        return RangeSet.from_ranges([range(len(self.series))]) - self.committed_items

    @property
    def is_growing(self) -> bool:
        """Whether the output follows a source that has not ended, so that `series` is only its first part."""
        return f"source.{GROWING_KEY}" in self.recipe

    @property
    def is_finished(self) -> bool:
        return not self.missing_items and not self.is_growing

    @property
    def coordinate_chunk_length(self) -> int:
        """The items in a chunk of a coordinate. It is constant while the output grows."""
        return COORDINATE_CHUNK_LENGTH if self.is_growing else min(COORDINATE_CHUNK_LENGTH, len(self.series))

    @property
    def format(self) -> int:
        return 2 if self.chunks_per_part else 1

    @property
    def is_simulated(self) -> bool:
        """Whether `simulate` wrote the output, as ground truth or as spikes."""
        return "simulation" in self.recipe

    @property
    def source_content(self) -> str | None:
        """The sampled hash of the recording, or for a simulation the hash of its settings."""
        return self.recipe.get("source.content")

    @property
    def simulated_gain(self) -> float:
        """The firing rate of white in a simulated output, in spikes per read-out."""
        return self.recipe["gain"]

    def to_json(self) -> dict[str, Any]:
        """Return the record in its own format, so that a resumed output of format 1 remains one."""
        readouts, kind = self.series.readouts, self.series.kind
        fields = {
            "format": self.format,
            "kind": kind.name,
            "table": {"columns": list(kind.components), "max_rows": kind.max_rows} if kind.max_rows else None,
            "size": [self.series.width, self.series.height],
            "clock": {"first": readouts.start, "stride": readouts.step, "length": len(readouts)},
            "rate": self.rate,
            "rows": self.items_per_chunk,
            "committed": _format_ranges(self.committed_items),
            "fingerprint": self.fingerprint,
            "recipe": self.recipe,
            "source": self.source,
            "graph": self.graph,
            "chunk": self.task_readout_count,
            "device": self.device,
            "choices": self.resolved_params,
        }
        if self.format == 2:
            fields |= {
                "chunks_per_shard": self.chunks_per_part,
                "output_id": self.output_id,
                "created": self.created,
                "source_id": self.source_id,
                "origin": self.origin,
                "source_checksums": [
                    [checksum.start, checksum.stop, checksum.crc32] for checksum in self.source_checksums
                ],
                "extensions": self._build_extensions(),
                "checkpoints": self.checkpoint_keys,
                "prefixes": list(self.prefix_fingerprints),
            }
        return fields | {"checksum": hash_json(fields)}

    def _build_extensions(self) -> dict[str, Any]:
        merging = {
            "parts_per_shard": self.parts_per_shard,
            "merged": _format_ranges(self.merged_items),
            "extension_starts": list(self.extension_starts),
        }
        extensions = {
            OFFSET_EXTENSION: list(self.series.offset or ()),
            COMPONENTS_EXTENSION: self.series.kind == COLOR_IMAGE and list(COLOR_IMAGE.components),
            CODECS_EXTENSION: self.has_spike_codecs and SPIKE_CODECS,
            RESIDUALS_EXTENSION: self.has_residuals,
            MERGING_EXTENSION: self.parts_per_shard > 1 and merging,
        }
        return {name: value for name, value in extensions.items() if value}

    @staticmethod
    def from_group_metadata(text: bytes, location: Location) -> CommitRecord:
        """Parse the record in `text`, the `zarr.json` of an output's group, which was read from `location`."""
        try:
            attributes = json.loads(text).get("attributes", {})
            if "spikeline" not in attributes:
                raise ForeignNodeError(f"{location.parent} is Zarr data that spikeline did not write")
            fields = dict(attributes["spikeline"])
            is_intact = fields.pop("checksum") == hash_json(fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            is_intact = False
        if not is_intact:
            raise CorruptStoreError(f"{location} is not an intact commit record")
        check_format_version(fields["format"], location)
        extensions = dict(fields.get("extensions", {}))
        offset = extensions.pop(OFFSET_EXTENSION, None)
        if is_color := extensions.get(COMPONENTS_EXTENSION) == list(COLOR_IMAGE.components):
            del extensions[COMPONENTS_EXTENSION]
        has_residuals = extensions.pop(RESIDUALS_EXTENSION, False)
        merging = extensions.pop(MERGING_EXTENSION, {"parts_per_shard": 1, "merged": []})
        if has_spike_codecs := extensions.get(CODECS_EXTENSION) == SPIKE_CODECS:
            del extensions[CODECS_EXTENSION]
        if extensions:
            raise NewerFormatError(f"{location} needs the format extension {min(extensions)!r}; upgrade spikeline")
        if fields["format"] == 1:
            fields |= _get_format_1_defaults(fields)
        clock, (width, height), table_fields = fields["clock"], fields["size"], fields["table"]
        readouts = range(clock["first"], clock["first"] + clock["length"] * clock["stride"], clock["stride"])
        kind = (
            table(*table_fields["columns"], max_rows=table_fields["max_rows"])
            if table_fields
            else (COLOR_IMAGE if is_color else KINDS[fields["kind"]])
        )
        return CommitRecord(
            series=Series(kind, readouts, height, width, offset and (offset[0], offset[1])),
            rate=fields["rate"],
            items_per_chunk=fields["rows"],
            fingerprint=fields["fingerprint"],
            recipe=fields["recipe"],
            source=fields["source"],
            graph=fields["graph"],
            task_readout_count=fields["chunk"],
            device=fields["device"],
            resolved_params=fields["choices"],
            committed_items=_parse_ranges(fields["committed"]),
            chunks_per_part=fields["chunks_per_shard"],
            output_id=fields["output_id"],
            created=fields["created"],
            source_id=fields["source_id"],
            origin=fields["origin"],
            source_checksums=tuple(SourceChecksum(*checksum) for checksum in fields["source_checksums"]),
            checkpoint_keys=fields.get("checkpoints", {}),
            prefix_fingerprints=tuple(fields.get("prefixes", ())),
            has_spike_codecs=has_spike_codecs,
            has_residuals=has_residuals,
            parts_per_shard=merging["parts_per_shard"],
            merged_items=_parse_ranges(merging["merged"]),
            extension_starts=tuple(merging.get("extension_starts", ())),
        )


def read_record(directory: Location) -> CommitRecord | None:
    """Return the commit record of the output in `directory`, or None if there is no output."""
    file = directory / "zarr.json"
    try:
        return CommitRecord.from_group_metadata(file.read(), file)
    except PathNotFoundError:
        return None


def _format_ranges(items: RangeSet) -> list[list[int]]:
    return [[item_range.start, item_range.stop] for item_range in items.ranges]


def _parse_ranges(bounds: list[list[int]]) -> RangeSet:
    return RangeSet.from_ranges(range(start, stop) for start, stop in bounds)


def _get_format_1_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "chunks_per_shard": None,
        "output_id": hash_json([fields["fingerprint"], fields["rows"]]),
        "created": "",
        "source_id": fields["recipe"].get("source.content", ""),
        "origin": extract_origin(fields["recipe"]),
        "source_checksums": [],
    }
