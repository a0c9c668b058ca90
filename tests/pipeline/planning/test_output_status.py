"""Which directories are reused, repaired, replaced or left alone."""

from dataclasses import replace

import pytest

from spikeline.core.range_set import RangeSet
from spikeline.core.series import IMAGE, SPIKES, Series
from spikeline.pipeline.planning.output_status import ExpectedOutput, OutputState, get_output_status
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.commit_record import CommitRecord
from spikeline.storage.store.output import Output

DECODED = {"spikes.(code)": "Decode"}
CROPPED = DECODED | {"part.(code)": "Crop"}
EXPECTED = ExpectedOutput("fingerprint", CROPPED, "source", verifier=None)


def get_state(directory):
    return get_output_status(Location.from_path(directory), EXPECTED, verify=False).state


@pytest.mark.parametrize(
    ("kind", "fingerprint", "source_id", "recipe", "committed_count", "expected"),
    [
        (IMAGE, "fingerprint", "source", CROPPED, 0, OutputState.CURRENT),
        (SPIKES, "fingerprint", "source", DECODED, 4, OutputState.CURRENT),
        (IMAGE, "other", "source", CROPPED, 4, OutputState.STALE),
        (IMAGE, "fingerprint", "other", CROPPED, 4, OutputState.STALE),
        (SPIKES, "other", "source", CROPPED, 4, OutputState.STALE),
        (SPIKES, "other", "other", DECODED, 0, OutputState.STALE),
        (SPIKES, "other", "other", CROPPED, 4, OutputState.PROTECTED),
        (SPIKES, "other", "source", DECODED, 2, OutputState.PROTECTED),
        (IMAGE, "other", "source", {"simulation": {}}, 4, OutputState.PROTECTED),
    ],
)
def test_output_with_a_record(tmp_path, kind, fingerprint, source_id, recipe, committed_count, expected):
    record = CommitRecord(Series(kind, range(4), 8, 8), None, 2, fingerprint, recipe, "", {}, 2, "cpu")
    record = replace(record, source_id=source_id, committed_items=RangeSet.from_ranges([range(committed_count)]))
    Output(Location.from_path(tmp_path), record).prepare_directory()
    assert get_state(tmp_path) is expected


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("image", [], OutputState.MISSING),
        ("image", [".1234.partial"], OutputState.MISSING),
        ("image", ["zarr.json", "image/c.0.0.0"], OutputState.CORRUPT),
        ("image", ["image/c.0.0.0"], OutputState.CORRUPT),
        ("image", ["notes.txt"], OutputState.PROTECTED),
        ("spikes", ["zarr.json", "spikes/c.0.0.0"], OutputState.PROTECTED),
        ("true_image", ["image/c.0.0.0"], OutputState.PROTECTED),
    ],
)
def test_directory_without_a_readable_record(tmp_path, name, files, expected):
    for file in files:
        (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name / file).write_text("not JSON")
    assert get_state(tmp_path / name) is expected
