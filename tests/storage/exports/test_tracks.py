import csv
from dataclasses import replace

import numpy as np
import pytest

from spikeline import SpikelineError, export
from spikeline.core.series import IMAGE, Series
from spikeline.core.tracks import TRACK_COLUMNS, TRACKS
from spikeline.storage.exports.tracks import TRACK_COLORS, read_track_boxes
from spikeline.storage.store.output_reader import OutputReader
from tests.storage.exports.test_export import export_frames
from tests.support.stores import commit_items, create_output

SERIES = Series(IMAGE, range(20, 60, 20), 80, 160)


def write_tracks(root, series=SERIES, *, with_image=True, rate=None):
    rows = np.full((2, *replace(series, kind=TRACKS).item_shape), np.nan)
    rows[1, 0] = [1, 30, 40, 20, 10, 40, 45, 0.3, -0.4, np.nan, 0.9]
    rows[1, 1] = [2, 130, 0, 30, 30, 145, 15, 0.1, 0, np.nan, 0.2]
    output = create_output(root, "tracks", replace(series, kind=TRACKS), rate=rate)
    commit_items(output, rows, range(2))
    if with_image:
        commit_items(create_output(root, "image", series, rate=rate), np.full((2, *series.item_shape), 0.2), range(2))
    return OutputReader(output)


def test_labels_have_identity_and_speed(tmp_path):
    tracks = write_tracks(tmp_path / "s")
    assert [box.label for box in read_track_boxes(tracks, 40)] == ["#1: 0.500 px/read-out", "#2: occluded"]
    assert read_track_boxes(tracks, 40, 20_000)[0].label == "#1: 10,000 px/s"
    assert read_track_boxes(write_tracks(tmp_path / "t", rate=100), 40)[0].label == "#1: 50 px/s"


def test_boxes_are_drawn_over_the_image(tmp_path):
    write_tracks(tmp_path / "s")
    empty, frame = export_frames(tmp_path / "s", "tracks", tmp_path / "frames", gain=1)
    assert (empty == 51).all()
    rows, columns = np.nonzero((frame[40:] == TRACK_COLORS[0]).all(axis=2))
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (0, 9, 30, 49)
    assert (frame[41:49, 31:49] == 51).all()
    assert frame[27:40, 30:100].max(axis=2).min() < 50  # the label's text


def test_boxes_of_a_crop_keep_their_position_in_a_comparison(tmp_path):
    write_tracks(tmp_path / "a", replace(SERIES, offset=(100, 50)))
    write_tracks(tmp_path / "b", replace(SERIES, offset=(110, 55)))
    frame = export_frames(tmp_path / "a", f"tracks,{tmp_path}/b:image", tmp_path / "frames")[1, -75:]
    rows, columns = np.nonzero((frame[35:] == TRACK_COLORS[0]).all(axis=2))
    assert (rows.max(), columns.min(), columns.max()) == (9, 20, 39)


def test_tracks_without_image_export_only_as_values(tmp_path):
    write_tracks(tmp_path / "s", with_image=False)
    with pytest.raises(SpikelineError, match="tracks is drawn over an image"):
        export(tmp_path / "s", "tracks", tmp_path / "a.mp4")
    export(tmp_path / "s", "tracks", tmp_path / "a.csv", rate="20kHz")
    row = next(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert (row["track_id"], float(row["speed"])) == ("1", pytest.approx(10_000))


def test_csv_export_without_rate_warns_that_speed_is_nan(tmp_path):
    write_tracks(tmp_path / "s")
    with pytest.warns(UserWarning, match="speed is NaN.*give `rate`"):
        export(tmp_path / "s", "tracks", tmp_path / "a.csv")


def test_npy_export_has_the_speeds_of_the_rate(tmp_path):
    write_tracks(tmp_path / "given")
    write_tracks(tmp_path / "stored", rate=20_000)
    export(tmp_path / "given", "tracks", tmp_path / "given.npy", rate="20kHz")
    export(tmp_path / "stored", "tracks", tmp_path / "stored.npy")
    for name in ("given.npy", "stored.npy"):
        assert np.load(tmp_path / name)[1, 0, TRACK_COLUMNS.index("speed")] == pytest.approx(10_000)


def test_tracks_are_not_drawn_over_an_image_of_an_earlier_readout(tmp_path):
    write_tracks(tmp_path / "s", with_image=False)
    series = replace(SERIES, readouts=range(20, 21, 100))
    commit_items(create_output(tmp_path / "s", "image", series), np.zeros((1, *series.item_shape)), range(1))
    with pytest.raises(SpikelineError, match="has none with these frames"):
        export(tmp_path / "s", "tracks", tmp_path / "frames")
    assert list(export(tmp_path / "s", "tracks", tmp_path / "frames", stop=21).readouts) == [20]
