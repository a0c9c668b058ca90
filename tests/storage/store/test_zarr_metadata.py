import json

import pytest
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from spikeline.core.series import KINDS, Series, table
from spikeline.storage.store import zarr_metadata
from spikeline.storage.store.commit_record import CommitRecord


@pytest.mark.parametrize("kind", [*KINDS.values(), table("a", "b", max_rows=3)], ids=str)
@pytest.mark.parametrize("chunks_per_shard", [None, 2])
def test_array_metadata_equals_that_of_zarr(kind, chunks_per_shard):
    series, files = Series(kind, range(20, 200, 20), 5, 11), {}
    record = CommitRecord(series, 20000.0, 4, "", {}, "", {}, 80, "cpu", chunks_per_part=chunks_per_shard)
    actual = zarr_metadata.build_array_metadata(record)[kind.name]
    zarr.create_array(
        files,
        shape=(9, *series.item_shape),
        chunks=(4, *series.item_shape),
        shards=chunks_per_shard and {"shape": (8, *series.item_shape), "index_location": "start"},
        dtype=kind.dtype,
        fill_value=kind.fill,
        dimension_names=actual["dimension_names"],
        compressors=[Crc32cCodec()] if kind.packed else [ZstdCodec(level=1), Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        attributes=actual["attributes"],
    )
    assert actual == json.loads(files["zarr.json"].to_bytes())
