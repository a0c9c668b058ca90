"""Zarr, xarray and OME-NGFF metadata, so that other tools open an output without spikeline."""

from __future__ import annotations

import json
import math
from typing import Any

from spikeline.core.series import Series
from spikeline.storage.filesystem.location import Location, PathNotFoundError
from spikeline.storage.store.codecs import ZSTD_LEVEL
from spikeline.storage.store.commit_record import CommitRecord
from spikeline.storage.store.spike_codec import SPIKE_CODECS

PIXEL_COORDINATE_ATTRIBUTES = {"long_name": "position in the sensor's frame", "units": "pixels"}

type Document = dict[str, Any]


def encode_metadata(document: Document) -> bytes:
    return json.dumps(document, indent=1).encode()


def build_group_metadata(attributes: dict[str, Any]) -> Document:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def read_attributes(file: Location) -> dict[str, Any]:
    """Return the attributes in the metadata document `file`, or none if it is missing or corrupt."""
    try:
        return dict(json.loads(file.read())["attributes"])
    except (PathNotFoundError, ValueError, KeyError, TypeError):
        return {}


def write_document(file: Location, document: Document) -> None:
    """Write the metadata `document` to `file`, and keep the attributes that users have added to it."""
    file.write(encode_metadata(document | {"attributes": read_attributes(file) | document["attributes"]}))


def build_output_metadata(record: CommitRecord, user_attributes: dict[str, Any]) -> Document:
    """Return the document of an output's group: `record`, `user_attributes`, OME-NGFF and consolidated metadata."""
    series = record.series
    attributes = user_attributes | {"spikeline": record.to_json()}
    if not series.kind.packed and not series.kind.components:  # OME-NGFF wants y and x last, one element per pixel
        attributes["ome"] = _build_ome_metadata(series, record.rate)
    consolidated_metadata = {"kind": "inline", "must_understand": False, "metadata": build_array_metadata(record)}
    return build_group_metadata(attributes) | {"consolidated_metadata": consolidated_metadata}


def build_array_metadata(record: CommitRecord) -> dict[str, Document]:
    """Return the documents of the arrays that `record` describes, by name: the data array and its coordinates."""
    series, kind, rate = record.series, record.series.kind, record.rate
    attributes: dict[str, Any] = {"units": kind.units}
    if not kind.packed and "int" in kind.dtype:
        attributes["_FillValue"] = kind.fill
    if kind.full_scale:
        attributes["scale_factor"] = 1 / kind.full_scale
    if kind.components:
        attributes["components"] = list(kind.components)
    length, coordinate_chunk_length = _get_visible_length(record), record.coordinate_chunk_length
    coordinates = {
        "readout": _build_array_document((length,), coordinate_chunk_length, "int64", -1, ("readout",), True, {})
    }
    if rate:
        coordinates["time"] = _build_array_document(
            (length,), coordinate_chunk_length, "float64", "NaN", ("readout",), True, {"units": "s"}
        )
        attributes["coordinates"] = "time"
    for name, pixels in get_stored_pixel_coordinates(series).items():
        coordinates[name] = _build_array_document(
            (len(pixels),), len(pixels), "int64", -1, (name,), True, PIXEL_COORDINATE_ATTRIBUTES
        )
    dimension_names = ("readout", "y", "byte") if kind.packed else series.dimensions
    shape = (length, *series.item_shape)
    data = _build_array_document(
        shape, record.items_per_chunk, kind.dtype, kind.fill, dimension_names, kind.compressed, attributes
    )
    if record.has_spike_codecs:
        data["codecs"] = [*SPIKE_CODECS, {"name": "crc32c"}]
    if record.chunks_per_part:
        data = _add_sharding(data, record.chunks_per_part * record.parts_per_shard)
    if record.parts_per_shard > 1:  # the default keys are those of the parts
        data["chunk_key_encoding"] = {"name": "v2", "configuration": {"separator": "."}}
    return coordinates | {kind.name: data}


def get_stored_pixel_coordinates(series: Series) -> dict[str, range]:
    """Return the coordinates of a crop that are stored as arrays. Packed spikes have no dimension `x`."""
    return {name: pixels for name, pixels in series.pixel_coordinates.items() if name == "y" or not series.kind.packed}


def _get_visible_length(record: CommitRecord) -> int:
    """Other Zarr readers do not find parts, so for them an output ends before its first unmerged item.

    An output of known length with missing items has its final shape, which its last commit leaves unchanged.
    """
    if record.parts_per_shard == 1 or (record.missing_items and not record.is_growing):
        return len(record.series)
    return next((items.stop for items in record.merged_items.ranges if items.start == 0), 0)


def _add_sharding(array: Document, chunks_per_shard: int) -> Document:
    chunk_shape = array["chunk_grid"]["configuration"]["chunk_shape"]
    sharding = {
        "chunk_shape": chunk_shape,
        "codecs": array["codecs"],
        "index_codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        "index_location": "start",
    }
    shard_shape = [chunks_per_shard * chunk_shape[0], *chunk_shape[1:]]
    return array | {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }


def _build_array_document(
    shape: tuple[int, ...],
    chunk_length: int,
    dtype: str,
    fill: float | str,
    dimension_names: tuple[str, ...],
    compress: bool,
    attributes: dict[str, Any],
) -> Document:
    """Build the document without zarr, whose import would slow a short run. A test compares it with zarr's."""
    little_endian = {} if dtype == "uint8" else {"configuration": {"endian": "little"}}
    zstd = [{"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}] if compress else []
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_length, *shape[1:]]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},  # one directory
        "fill_value": "NaN" if math.isnan(float(fill)) else fill,
        "codecs": [{"name": "bytes"} | little_endian, *zstd, {"name": "crc32c"}],
        "dimension_names": list(dimension_names),
        "attributes": attributes,
        "storage_transformers": [],
    }


def _build_ome_metadata(series: Series, rate: float | None) -> Document:
    time_axis = {"name": "readout", "type": "time"} | ({"unit": "second"} if rate else {})
    region = series.region
    transformations = [
        {"type": "scale", "scale": [series.readouts.step / (rate or 1), 1.0, 1.0]},
        {
            "type": "translation",
            "translation": [series.readouts.start / (rate or 1), float(region.top), float(region.left)],
        },
    ]
    multiscale = {
        "name": series.kind.name,
        "axes": [time_axis, {"name": "y", "type": "space"}, {"name": "x", "type": "space"}],
        "datasets": [{"path": series.kind.name, "coordinateTransformations": transformations}],
    }
    return {"version": "0.5", "multiscales": [multiscale]}
